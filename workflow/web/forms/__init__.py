"""Django forms made from Python types."""

from workflow.web.forms.edits import RevisingForm
from workflow.web.forms.typed import Entry, TypedForm

__all__ = ["Entry", "RevisingForm", "TypedForm"]
