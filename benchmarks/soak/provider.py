"""The soak's model: a chat-completions server that calls one tool, then answers. It is busy while a file exists."""

import json
import sys
import time
from http.server import ThreadingHTTPServer
from pathlib import Path

from benchmarks.soak.ledger import BUSY_SECONDS
from tests.workflow.calls.server import Handler, Refuse
from tests.workflow.calls.wire import Say


class Provider(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, port, busy):
        super().__init__(("127.0.0.1", port), Handler)
        self._busy = busy

    def reply_to(self, request):
        if self._busy.exists():
            return Refuse(503)
        time.sleep(BUSY_SECONDS)
        last = json.loads(request.text)["messages"][-1]
        if last["role"] == "tool":
            return Say("Done.")
        return Say("", calls=[("pay_back", {"cents": int(last["content"].split()[-1])})])


if __name__ == "__main__":
    Provider(int(sys.argv[1]), Path(sys.argv[2])).serve_forever()
