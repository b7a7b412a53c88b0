from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Self

from workflow.running.context import Context
from workflow.workspaces.checkout import Checkout
from workflow.workspaces.repository import Repository
from workflow.workspaces.tool_use import WorkspaceToolUse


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
        self._repository.create()
        with ExitStack() as stack:
            self._checkout = Checkout(self._repository, self._ctx.key, self._ctx.attempt)
            stack.callback(self._checkout.remove)
            self._checkout.restore(self._head)
            stack.enter_context(self._ctx._using_tools_by(partial(WorkspaceToolUse, self._checkout)))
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
            # A name of its own, so no lock that a killed worker left can be in the way.
            git("update-ref", f"refs/attempts/{self._checkout.folder.name}", self._head)
        return self._head

    def diff(self, *, since: str = "") -> str:
        """From the commit `since`, or from no files at all, to the files as they are, as a unified diff."""
        before = self._repository.tree_of(since)
        after = self._checkout.tracked(self._head)
        return self._repository.git("diff-tree", "-r", "--patch", "--no-ext-diff", "--no-textconv", before, after)
