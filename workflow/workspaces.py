"""A thread's files, kept in a bare git repository.

Each attempt gets its own checkout, so a worker that lost its lease cannot change the files of the next attempt.
"""

from __future__ import annotations

import errno
import logging
import os
import re
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import quote, unquote_to_bytes
from uuid import UUID
from weakref import WeakKeyDictionary

from pydantic_core import from_json, to_json

from workflow.calls.tools import Tool, ToolUse
from workflow.config import config
from workflow.coroutines import in_loop
from workflow.errors import Fatal, LeaseRevoked
from workflow.machine.budgets import CallResult
from workflow.runtime.context import Context

# Author and time are fixed, so that the same work makes the same commit, in a new attempt or in a replay.
IDENTITY = {"NAME": "Vidima", "EMAIL": "workspace@vidima.invalid", "DATE": "@0 +0000"}
ENVIRONMENT = {
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_ATTR_NOSYSTEM": "1",
    "LC_ALL": "C",
    **{f"GIT_{who}_{part}": value for who in ("AUTHOR", "COMMITTER") for part, value in IDENTITY.items()},
}
SETTINGS = (f"core.hooksPath={os.devnull}", "core.fsmonitor=false", "core.fsync=loose-object", "core.quotePath=false")
# These override a .gitattributes among the files, which could otherwise alter their bytes or hide them from a diff.
ATTRIBUTES = "* -text -filter -ident -working-tree-encoding !diff\n"

_OBJECT_ID = re.compile(r"[0-9a-f]{40}")

IN_USE = "in-use"
REPLY_FORMAT = 1

T = TypeVar("T")

logger = logging.getLogger("vidima.workspaces")

_opened_by: WeakKeyDictionary[Context, list[Checkout]] = WeakKeyDictionary()  # oldest first
_own: ContextVar[tuple[Checkout, ...]] = ContextVar("own_checkouts", default=())
_inner_turns: ContextVar[dict[Checkout, threading.Lock]] = ContextVar("inner_turns")


class Workspace:
    """The thread's files as they were at the commit `at`, in a new folder that lasts for the `with` block.

    Keep the commit in the state, so that it is recorded with its step:

        with Workspace(ctx, at=job.commit) as workspace:
            (workspace.path / "notes.txt").write_text("Hello")
            return Job.commit.set(workspace.commit("Add notes"))
    """

    path: Path

    def __init__(self, ctx: Context, *, at: str = "") -> None:
        """With no `at` the folder starts empty."""
        self._ctx, self._head = ctx, at
        self._repository = Repository(ctx.thread_id)

    def __enter__(self) -> Self:
        if self._repository.create() and self._ctx._is_erased():  # a node goes on after its thread is cancelled
            self._repository.remove()
            raise LeaseRevoked
        with ExitStack() as stack:
            self._checkout = Checkout(self._repository, self._ctx.key, self._ctx.attempt)
            stack.callback(self._checkout.remove)
            self._checkout.restore(self._head)
            stack.enter_context(_recording(self._ctx, self._checkout))
            self._open = stack.pop_all()
        self.path = self._checkout.files
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()

    def commit(self, message: str) -> str:
        """Commit the files as they are, and return the commit. Where nothing has changed, it is the last one."""
        git = self._repository.git
        tree = self._checkout.tracked(self._head)
        if not self._head or tree != self._repository.tree_of(self._head):
            parent = ("-p", self._head) if self._head else ()
            self._head = git("commit-tree", *parent, tree, input=f"{message}\n").strip()
            # A new ref each time, so a lock left by a killed worker cannot block it.
            git("update-ref", f"refs/attempts/{self._checkout.folder.name}", self._head)
        return self._head

    def diff(self, *, since: str = "") -> str:
        """From the commit `since`, or from no files at all, to the files as they are, as a unified diff."""
        before = self._repository.tree_of(since)
        after = self._checkout.tracked(self._head)
        return self._repository.git("diff-tree", "-r", "--patch", "--no-ext-diff", "--no-textconv", before, after)


class Checkout:
    def __init__(self, repository: Repository, key: str, attempt: int) -> None:
        # Inside the bare repository, so that a `git` which a node runs cannot find an enclosing checkout.
        checkouts = repository.path / "checkouts"
        for other in checkouts.glob(f"{key}-*"):
            if int(other.name.split("-")[1]) < attempt:
                _remove_checkout(other)
        self.folder = Path(tempfile.mkdtemp(prefix=f"{key}-{attempt}-", dir=checkouts))
        self.files = self.folder / "files"
        self.files.mkdir()
        (self.folder / IN_USE).touch()
        self._repository = repository
        self._lock = threading.RLock()  # a node may make calls from several threads
        self.turns = threading.Lock()  # held for the whole of a tool call

    def remove(self) -> None:
        _remove_checkout(self.folder)

    def all_files(self) -> str:
        """The tree of all the files, ignored ones too."""
        with self._lock:
            self._stage_all()
            return self._git("all", "write-tree")

    def tracked(self, since: str) -> str:
        """The tree of the files, without new ones that a .gitignore names."""
        with self._lock:
            self._git("tracked", "read-tree", self._repository.tree_of(since))
            self._stage("tracked")
            return self._git("tracked", "write-tree")

    def restore(self, object_id: str) -> None:
        """Make the files exactly those of a commit or a tree."""
        with self._lock:
            self._stage_all()  # git deletes only what its index knows
            self._git("all", "read-tree", "--reset", "-u", self._repository.tree_of(object_id))

    def empty_folders(self) -> set[str]:
        """A tree leaves these out. Their names are percent-encoded, since they need not be UTF-8."""
        empty = (Path(folder) for folder, folders, files in os.walk(self.files) if not (folders or files))
        return {quote(bytes(folder.relative_to(self.files))) for folder in empty if folder != self.files}

    def set_empty_folders(self, wanted: set[str]) -> None:
        while extra := self.empty_folders() - wanted:
            for name in extra:
                self._folder_named(name).rmdir()
        for name in wanted:
            self._folder_named(name).mkdir(parents=True, exist_ok=True)

    def _folder_named(self, name: str) -> Path:
        if not (folder := (self.files / os.fsdecode(unquote_to_bytes(name))).resolve()).is_relative_to(self.files):
            raise Fatal("a recorded call names a folder outside its workspace")
        return folder

    def _stage_all(self) -> None:
        # Git compares times in whole seconds. In the second of its index, it misses an edit that keeps a file's size
        # and sets its date back, as copying or unpacking can. Without the index it reads every file.
        index = self.folder / "all.index"
        with suppress(FileNotFoundError):  # there is no index yet, or another thread has just removed a file
            second = int(index.stat().st_mtime)
            if any(stat.st_mtime < second == int(stat.st_ctime) for stat in map(os.lstat, self.files.rglob("*"))):
                index.unlink()
        self._stage("all", "--force")

    def _stage(self, index: str, *options: str) -> None:
        # Git would keep a link to it in place of its files, and would read its configuration.
        if nested := next(self.files.rglob(".git"), None):
            raise Fatal(f"a workspace cannot hold another repository; remove {nested.relative_to(self.files)}")
        self._git(index, "add", "--all", *options)
        # A late call is still recorded and may be reused, so what is left of a cleared folder must not count as files.
        if not (self.folder / IN_USE).exists():
            raise LeaseRevoked

    def _git(self, index: str, *arguments: str) -> str:
        return self._repository.git(*arguments, files=self.files, index=self.folder / f"{index}.index").strip()


@contextmanager
def _recording(ctx: Context, checkout: Checkout) -> Iterator[None]:
    """A call belongs to the newest workspace that its own thread or task has open, or else to the node's newest."""
    opened = _opened_by.setdefault(ctx, [])

    def own() -> list[Checkout]:
        return [each for each in _own.get() if each in opened]

    def tool_use(*call: Any) -> ToolUse[Any]:
        checkouts = own() or [*opened]
        return WorkspaceToolUse(checkouts[-1], *call) if checkouts else ToolUse(*call)

    ctx._tool_use = tool_use
    _own.set((*own(), checkout))
    opened.append(checkout)
    try:
        yield
    finally:
        opened.remove(checkout)


class WorkspaceToolUse(ToolUse[T]):
    """A tool call in an open workspace. It records the files before and after, so a reused call keeps its edits."""

    def __init__(self, checkout: Checkout, tool: Tool[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__(tool, args, kwargs)
        self._checkout, self._was_sent = checkout, False

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Calls that overlapped would each record the other's edits. A tool's own calls take turns within its own."""
        checkout, turns = self._checkout, _inner_turns.get({})
        with ExitStack() as stack:
            # The call that has the turn may need this thread's event loop.
            if not (lock := turns.get(checkout, checkout.turns)).acquire(blocking=not in_loop()):
                raise Fatal("`ctx.call` cannot wait for another call in its workspace here; use `ctx.call_async`")
            stack.callback(lock.release)
            stack.callback(_inner_turns.reset, _inner_turns.set(turns | {checkout: threading.Lock()}))
            # Each attempt has a folder of its own, so its path is masked for the request to match across attempts.
            asked = from_json(self.request.body.replace(to_json(checkout.files)[1:-1], b"<workspace>"))
            self.request = replace(self.request, body=to_json({**asked, "workspace_tree": checkout.all_files()}))
            yield

    def send(self) -> CallResult:
        before = self._checkout.empty_folders()
        reply = super().send()
        self._was_sent, after = True, self._checkout.empty_folders()
        body = {
            "format": REPLY_FORMAT,
            "result": from_json(reply.body or b"null"),
            "workspace_tree": self._checkout.all_files(),
            "newly_empty": sorted(after - before),
            "no_longer_empty": sorted(before - after),
        }
        return replace(reply, body=to_json(body))

    def read(self, body: bytes) -> T:
        reply = from_json(body)
        if not self._was_sent:
            empty = self._checkout.empty_folders()
            self._checkout.restore(reply["workspace_tree"])
            if "newly_empty" in reply:  # version 0.1 did not record them
                self._checkout.set_empty_folders(empty.union(reply["newly_empty"]).difference(reply["no_longer_empty"]))
        return super().read(to_json(reply["result"]))


class GitError(Exception):
    pass


def workspace_folder() -> Path:
    return (config().workspaces or config().home / "workspaces").expanduser().resolve()


class Repository:
    """A thread's bare repository. It ignores the machine's and the user's git configuration."""

    def __init__(self, thread_id: UUID | str) -> None:
        self.path = workspace_folder() / str(thread_id)

    def create(self) -> bool:
        """Returns whether it was missing.

        Built in a temporary folder and renamed, since two branches may race and either may be killed.
        """
        if self.path.exists():
            return False
        self.path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.TemporaryDirectory(prefix=".new-", dir=self.path.parent) as temporary:
            draft = Path(temporary, "repository")
            _git(["init", "--bare", "--template=", str(draft)], Path(temporary), {})
            for folder in ("info", "checkouts"):
                (draft / folder).mkdir()
            (draft / "info" / "attributes").write_text(ATTRIBUTES)
            try:
                draft.rename(self.path)
            except OSError:
                if not self.path.exists():
                    raise
        return True

    def copy_to(self, other: Repository) -> None:
        if self.path.exists():
            shutil.copytree(self.path, other.path, ignore=shutil.ignore_patterns("checkouts"))
            (other.path / "checkouts").mkdir()

    def remove(self) -> None:
        if self.path.exists():
            _remove_folder(self.path)

    def git(self, *arguments: str, files: Path | None = None, index: Path | None = None, input: str = "") -> str:
        places = {"GIT_DIR": self.path, "GIT_WORK_TREE": files, "GIT_INDEX_FILE": index}
        return _git(list(arguments), files or self.path, {name: str(at) for name, at in places.items() if at}, input)

    def tree_of(self, object_id: str) -> str:
        """The tree of a commit or a tree. For "", the empty tree."""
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


def _remove_checkout(folder: Path) -> None:
    """A failure is only logged: another worker may still be writing in the folder, or removing it too."""
    try:
        (folder / IN_USE).unlink(missing_ok=True)
        _remove_folder(folder)
    except OSError as error:
        logger.info("A workspace's checkout was not removed (%s).", type(error).__name__)


def _remove_folder(folder: Path) -> None:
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


def copy_workspace(source: UUID, target: UUID) -> None:
    Repository(source).copy_to(Repository(target))


def remove_workspace(thread_id: UUID) -> None:
    """Runs before the erasure commits, so that no crash can leave files behind a thread that says it has none."""
    Repository(thread_id).remove()
