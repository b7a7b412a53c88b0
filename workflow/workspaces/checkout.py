"""A folder of files that belongs to one attempt, so a worker that was replaced cannot disturb its successor."""

import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from workflow.errors import Fatal, TakenAway
from workflow.workspaces.repository import Repository, remove_folder

IN_USE = "in-use"


class Checkout:
    def __init__(self, repository: Repository, key: str, attempt: int) -> None:
        # Inside the bare repository, where a `git` that a node runs stops its search short of anyone's own checkout.
        checkouts = repository.path / "checkouts"
        for other in checkouts.glob(f"{key}-*"):
            if int(other.name.split("-")[1]) < attempt:
                with suppress(OSError):  # its worker may still be writing there
                    (other / IN_USE).unlink(missing_ok=True)
                    remove_folder(other)
        self.folder = Path(tempfile.mkdtemp(prefix=f"{key}-{attempt}-", dir=checkouts))
        self.files = self.folder / "files"
        self.files.mkdir()
        (self.folder / IN_USE).touch()
        self._repository = repository
        self._lock = threading.RLock()  # a node may make calls from several threads

    def remove(self) -> None:
        with suppress(OSError):
            remove_folder(self.folder)

    def everything(self) -> str:
        """The tree of all the files, ignored ones too."""
        with self._lock:
            self._stage("all", "--force")
            return self._git("all", "write-tree")

    def tracked(self, since: str) -> str:
        """The tree of the files, less new ones that a .gitignore names."""
        with self._lock:
            self._git("tracked", "read-tree", self._repository.tree_of(since))
            self._stage("tracked")
            return self._git("tracked", "write-tree")

    def restore(self, object_id: str) -> None:
        """Make the files exactly those of a commit or a tree."""
        with self._lock:
            self._stage("all", "--force")  # git deletes only what its index knows
            self._git("all", "read-tree", "--reset", "-u", self._repository.tree_of(object_id))

    def _stage(self, index: str, *options: str) -> None:
        # Git would keep a link to it in place of its files, and would read its configuration.
        if nested := next(self.files.rglob(".git"), None):
            raise Fatal(f"a workspace cannot hold another repository; remove {nested.relative_to(self.files)}")
        self._git(index, "add", "--all", *options)
        # A late call is still recorded and may be reused, so what is left of a cleared folder must not count as files.
        if not (self.folder / IN_USE).exists():
            raise TakenAway

    def _git(self, index: str, *arguments: str) -> str:
        return self._repository.git(*arguments, files=self.files, index=self.folder / f"{index}.index").strip()
