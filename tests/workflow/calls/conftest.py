from tests.workflow.calls.server import model, provider, server  # noqa: F401
