import shutil
import threading

import pytest
import uvicorn

from vidima.examples import payables
from vidima.examples.payables import erp as erp_server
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


@pytest.fixture
def erp(tmp_path):
    """The payables example's ERP on a loopback port. Its ledger has no rate, since the test kit applies no limit."""
    shutil.rmtree(payables.folder(), ignore_errors=True)
    ledger = erp_server.Ledger(tmp_path / "books.json")
    ledger.window_seconds = ledger.work_seconds = 0
    server = uvicorn.Server(uvicorn.Config(erp_server.application(ledger), log_config=None))
    serving = threading.Thread(target=server.run, args=[[erp_server.listen()]])
    serving.start()
    yield ledger
    server.should_exit = True
    serving.join()
