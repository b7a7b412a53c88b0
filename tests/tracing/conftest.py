from tests.calls.server import model, provider, server  # noqa: F401
