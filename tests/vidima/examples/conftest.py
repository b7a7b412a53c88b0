import threading

import pytest

from vidima.examples.services.server import listen


@pytest.fixture
def service(tmp_path, monkeypatch):
    """The payments and mail service on a loopback port, with the client pointed at it."""
    with listen(tmp_path / "service") as server:
        monkeypatch.setenv("VIDIMA_EXAMPLE_SERVICES_URL", server.url)
        serving = threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01})
        serving.start()
        yield server
        server.shutdown()
        serving.join()
