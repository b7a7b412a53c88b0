"""Run `support` on each row of a CSV file, replay every thread, change one policy rule, and replay them again.

    python -m benchmarks.replay tickets.csv    # it needs a column called "text"

The model is a chat-completions server on loopback that answers by the stand-in's rules and counts its requests.
"""

import csv
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

LONG = 150
STRICTER = f"from vidima.examples.support import flow, policy\npolicy.MAX_MESSAGE_CHARS = {LONG}\n"
ANSWERS = (["approved"], ["changes", "approved"], ["edited", "approved"], ["rejected"], [])
requests = Counter()


class ModelHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        from vidima.examples.support.stand_in import respond

        prompt = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][-1]["content"]
        text = respond("classify" if prompt.lstrip().startswith("You sort") else "draft", prompt)
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": text}}
        usage = {"prompt_tokens": len(prompt) // 4, "completion_tokens": len(text) // 4, "total_tokens": 0}
        answer = {"id": "1", "object": "chat.completion", "created": 1, "model": "local", "choices": [choice]}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer | {"usage": usage}).encode())

    def log_message(self, *_):
        pass


def serve(server, name):
    def count(*_):
        requests[name] += 1
        return True

    server.verify_request = count
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"


def run_threads(texts):
    from tests.harness import run
    from vidima.examples.support import flow

    threads, reviewed = {}, 0
    for text in texts:
        thread = run(flow, text=text)
        threads[str(thread.id)] = text
        if thread.requests():
            reviewed += 1
            for answer in ANSWERS[reviewed % len(ANSWERS)]:
                edit = {**thread.state["reply"], "text": "Hello, a colleague will call you today."}
                thread.decide(answer, comment="Make it shorter.", edit=edit)
    return threads, reviewed


def replay(flows):
    command = [sys.executable, "-m", "vidima", "replay", "--flow", "support", "--json"]
    before, began = requests.copy(), time.monotonic()
    done = subprocess.run(command, env=os.environ | {"VIDIMA_FLOWS": flows}, capture_output=True, check=False)
    results = json.loads(done.stdout)
    print(f"  {time.monotonic() - began:.1f} s, exit {done.returncode}, {(requests - before).total()} requests")
    print(f"  {dict(Counter((each['result'], each['at']) for each in results))}")
    return {each["thread"] for each in results if each["result"] != "same"}


def main(path, home):
    os.environ |= {"VIDIMA_HOME": str(home), "VIDIMA_MODEL": "local", "VIDIMA_MODEL_PRICE": "1,4"}
    os.environ["VIDIMA_MODEL_URL"] = serve(ThreadingHTTPServer(("127.0.0.1", 0), ModelHandler), "model") + "/v1"
    from vidima.examples.services.server import listen
    from vidima.installation import open_site

    open_site()
    os.environ["VIDIMA_EXAMPLE_SERVICES_URL"] = serve(listen(home / "service"), "ledger")
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        texts = [row["text"] for row in csv.DictReader(file)]
    began = time.monotonic()
    threads, reviewed = run_threads(texts)
    print(f"Ran {len(threads)} threads, {reviewed} to review, in {time.monotonic() - began:.1f} s: {dict(requests)}")
    print("Unchanged code:")
    unchanged = replay("vidima.examples.support")
    (stricter := home / "stricter.py").write_text(STRICTER)
    affected = {id for id, text in threads.items() if len(text) > LONG}
    print(f"With a message of over {LONG} characters going to a person, which {len(affected)} have:")
    return bool(unchanged) or replay(str(stricter)) != affected


if __name__ == "__main__":
    for name in ("DATABASE_URL", "CELERY_BROKER_URL"):  # an installation of its own
        os.environ.pop(name, None)
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(sys.argv[1], Path(folder)))
