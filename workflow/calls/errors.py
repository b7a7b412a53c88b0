"""Why a model gave no answer."""

from workflow.errors import Fatal, TryLater


class ModelUnavailable(TryLater):
    """Its server was busy, broken or out of reach."""


class ModelRefused(Fatal):
    """The request, the key or the model's name is at fault."""
