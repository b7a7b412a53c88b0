"""A bank's support desk: answer a ticket from the help centre, and stop for a person before any money moves."""

from .graph import flow

__all__ = ["flow"]
