"""A thread's bare git repository, used with none of the machine's or the user's git configuration."""

import errno
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from uuid import UUID

from workflow.config import config
from workflow.errors import Fatal

# Author and time are fixed, so that the same work makes the same commit, in a new attempt or in a replay.
IDENTITY = {"NAME": "Vidima", "EMAIL": "workspace@vidima.invalid", "DATE": "@0 +0000"}
ENVIRONMENT = {
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_ATTR_NOSYSTEM": "1",
    "LC_ALL": "C",
    **{f"GIT_{who}_{part}": value for who in ("AUTHOR", "COMMITTER") for part, value in IDENTITY.items()},
}
SETTINGS = (f"core.hooksPath={os.devnull}", "core.fsmonitor=false", "core.fsync=loose-object", "core.quotePath=false")
# These outrank a .gitattributes among the files, which could otherwise alter their bytes or hide them from a diff.
ATTRIBUTES = "* -text -filter -ident -working-tree-encoding !diff\n"

_OBJECT_ID = re.compile(r"[0-9a-f]{40}")


class GitError(Exception):
    pass


def workspace_folder() -> Path:
    return (config().workspaces or config().home / "workspaces").expanduser().resolve()


class Repository:
    def __init__(self, thread_id: UUID | str) -> None:
        self.path = workspace_folder() / str(thread_id)

    def create(self) -> None:
        """Made aside and then renamed, since two branches may get here together and either may be killed."""
        if self.path.exists():
            return
        self.path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.TemporaryDirectory(prefix=".new-", dir=self.path.parent) as aside:
            draft = Path(aside, "repository")
            _git(["init", "--bare", "--template=", str(draft)], Path(aside), {})
            for folder in ("info", "checkouts"):
                (draft / folder).mkdir()
            (draft / "info" / "attributes").write_text(ATTRIBUTES)
            try:
                draft.rename(self.path)
            except OSError:
                if not self.path.exists():
                    raise

    def remove(self) -> None:
        if self.path.exists():
            remove_folder(self.path)

    def git(self, *arguments: str, files: Path | None = None, index: Path | None = None, input: str = "") -> str:
        places = {"GIT_DIR": self.path, "GIT_WORK_TREE": files, "GIT_INDEX_FILE": index}
        return _git(list(arguments), files or self.path, {name: str(at) for name, at in places.items() if at}, input)

    def tree_of(self, object_id: str) -> str:
        """For a commit or a tree; for "", the empty tree."""
        if not object_id:
            return self.git("mktree").strip()
        if not _OBJECT_ID.fullmatch(object_id):
            raise Fatal("a workspace takes a commit as `Workspace.commit` returned it: 40 hexadecimal digits")
        try:
            return self.git("rev-parse", "--verify", f"{object_id}^{{tree}}").strip()
        except GitError as error:
            raise GitError(
                f"{object_id[:12]} is not in {self.path}. Workers on several machines must share VIDIMA_WORKSPACES."
            ) from error


def remove_folder(folder: Path) -> None:
    """Some build tools leave folders read-only, and nothing can be deleted from those."""
    for parent, children, _ in os.walk(folder):
        for child in (Path(parent, name) for name in children):
            if not child.is_symlink():
                child.chmod(0o700)
    shutil.rmtree(folder)


def _git(arguments: list[str], folder: Path, variables: dict[str, str], input: str = "") -> str:
    if (program := shutil.which("git")) is None:
        raise Fatal("workspaces need git on the worker's PATH")
    settings = [word for setting in SETTINGS for word in ("-c", setting)]
    # Without HOME, git finds no user's configuration, ignore list or attributes.
    done = subprocess.run(
        [program, *settings, *arguments],
        cwd=folder,
        env=ENVIRONMENT | variables,
        input=input.encode(),
        capture_output=True,
    )
    if done.returncode and os.strerror(errno.ENOSPC).encode() in done.stderr:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder))
    if done.returncode:
        raise GitError(f"git {arguments[0]} failed: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout.decode(errors="replace")
