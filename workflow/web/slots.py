"""Places on a page that other apps fill, so that `workflow` need not import them."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar
from uuid import UUID

from django.http import HttpRequest
from django.template.loader import render_to_string

from workflow.web.content_access import may_read_content

if TYPE_CHECKING:
    from workflow.models import Step, Thread

T = TypeVar("T")
Filler = Callable[[HttpRequest, T], Mapping[str, Any] | None]


class Slot(Generic[T]):
    def __init__(self) -> None:
        self._fillers: dict[str, tuple[int, Filler[T]]] = {}

    def add(self, template: str, context: Filler[T], *, order: int = 50, content_free: bool = False) -> None:
        """Show `template` here whenever `context` returns one. Checking the visitor's role is up to `context`.

        Someone who may not read content gets it only if it is `content_free` for them.
        """

        def guarded(request: HttpRequest, subject: T) -> Mapping[str, Any] | None:
            return context(request, subject) if content_free or may_read_content(request) else None

        self._fillers[template] = (order, guarded)

    def render(self, request: HttpRequest, subject: T) -> list[str]:
        ordered = sorted(self._fillers.items(), key=lambda item: item[1][0])
        contexts = ((template, filler(request, subject)) for template, (_, filler) in ordered)
        return [render_to_string(template, context, request) for template, context in contexts if context is not None]


# These are redrawn while a thread moves, so an action that needs typing should link to a page of its own.
thread_actions: "Slot[Thread]" = Slot()  # buttons beside the title
thread_panels: "Slot[Thread]" = Slot()  # cards above the steps
thread_tabs: "Slot[Thread]" = Slot()  # links to other pages about the thread
gone_threads: "Slot[UUID]" = Slot()  # a whole page, in place of a 404
step_panels: "Slot[Step]" = Slot()
