"""Django forms made from Python types."""

from workflow.web.forms.entries import Entry
from workflow.web.forms.revising import RevisingForm
from workflow.web.forms.typed import TypedForm

__all__ = ["Entry", "RevisingForm", "TypedForm"]
