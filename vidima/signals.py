"""Django signals for code of your own."""

from workflow.signals import thread_erased

__all__ = ["thread_erased"]
