"""A tool call made while a workspace is open. Its record names the files before and after, so reuse keeps its edits."""

from dataclasses import replace
from typing import Any, TypeVar

from pydantic_core import from_json, to_json

from workflow.calls.tools import Tool, ToolUse
from workflow.rules.spending import Reply
from workflow.workspaces.checkout import Checkout

T = TypeVar("T")

REPLY_FORMAT = 1


class WorkspaceToolUse(ToolUse[T]):
    def __init__(self, checkout: Checkout, tool: Tool[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__(tool, args, kwargs)
        self._checkout, self._was_sent = checkout, False
        # Each attempt has a folder of its own, and an argument that names it is still the same argument.
        asked = from_json(self.request.body.replace(to_json(checkout.files)[1:-1], b"<workspace>"))
        self.request = replace(self.request, body=to_json({**asked, "workspace_tree": checkout.everything()}))

    def send(self) -> Reply:
        reply = super().send()
        self._was_sent = True
        result = from_json(reply.body or b"null")
        tree = self._checkout.everything()
        return replace(reply, body=to_json({"format": REPLY_FORMAT, "result": result, "workspace_tree": tree}))

    def read(self, body: bytes) -> T:
        reply = from_json(body)
        if not self._was_sent:
            self._checkout.restore(reply["workspace_tree"])
        return super().read(to_json(reply["result"]))
