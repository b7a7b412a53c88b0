"""The web process's peak memory as files of 5 and 50 MiB go in and out, and how soon a larger one is refused.

    python -m benchmarks.files

It runs `vidima up`, on Linux. With `DATABASE_URL` it uses a database of its own on that PostgreSQL, and Redis.
"""

import hashlib
import os
import re
import socket
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import httpx2

from tests.installation import CHECKOUT, Installation
from tests.servers import Redis, postgres_database

MIB = 2**20
PASSWORD = "a long password for otto"


def peak_mib(web):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{web.pid}/status").read_text())[1]) / 1024


def post_form(client, path, fields, **more):
    client.get(path)
    response = client.post(path, data={"csrfmiddlewaretoken": client.cookies["vidima_csrf"], **fields}, **more)
    assert response.status_code == 302, response.text
    return response.headers["Location"]


def round_trip(site, client, size):
    """Yields the name of each thing that it has just done."""
    through_form, through_api = os.urandom(size), os.urandom(size)
    thread_page = post_form(client, "/start/invoices/", {}, files={"scan": ("scan.tiff", through_form)})
    yield "form"
    parts = {"data": {"body": '{"flow": "invoices"}'}, "files": {"scan": ("scan.tiff", through_api)}}
    thread_id = client.post("/api/v1/threads", **parts).raise_for_status().json()["id"]
    yield "API"
    site.wait_until_settled()
    yield None
    [request] = client.get("/api/v1/requests", params={"thread_id": thread_id}).json()["items"]
    for page in (thread_page, f"/review/{request['id']}/"):
        client.get(page).raise_for_status()
    yield "pages"
    assert client.get(f"/files/{hashlib.sha256(through_form).hexdigest()}/").content == through_form
    yield "download"
    assert len(client.get(f"/api/v1/threads/{thread_id}/bundle").raise_for_status().content) > size
    yield "bundle"


def refusal(site, size):
    """Sends the headers alone."""
    head = f"POST /start/invoices/ HTTP/1.1\r\nHost: localhost\r\nContent-Length: {size}\r\n"
    with socket.create_connection(("127.0.0.1", httpx2.URL(site.url).port), timeout=60) as connection:
        began = time.monotonic()
        connection.sendall(f"{head}Content-Type: multipart/form-data; boundary=b\r\n\r\n".encode())
        return f"{connection.recv(12)[-3:].decode()} in {(time.monotonic() - began) * 1e3:.0f} ms"


def main(stack):
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    site = Installation(folder)
    del site.environment["VIDIMA_LEASE_SECONDS"], site.environment["VIDIMA_BACKOFF_SECONDS"]
    site.use_flows(CHECKOUT / "benchmarks/files_flow.py")
    if url := os.environ.get("DATABASE_URL"):
        site.environment["DATABASE_URL"] = stack.enter_context(postgres_database(url))
        site.environment["CELERY_BROKER_URL"] = stack.enter_context(Redis(folder)).url
    stack.callback(site.close)
    up = site.spawn("up", "--port", 0)
    site.url = up.wait_for_output(r"http://localhost:\d+")[0]
    roles = [word for role in ("operator", "reviewer", "auditor") for word in ("--role", role)]
    site.run("user", "add", "otto", *roles, "--password-stdin", input=PASSWORD)
    headers = {"Authorization": f"Bearer {site.run('token', 'add', 'otto').stdout.strip()}"}
    client = stack.enter_context(httpx2.Client(base_url=site.url, headers=headers, timeout=120, trust_env=False))
    post_form(client, client.get("/").headers["Location"].partition("?")[0], {"login": "otto", "password": PASSWORD})
    web = up.child("web")
    list(round_trip(site, client, 1024))  # which loads the code
    for size in (5, 50, 50):
        Path(f"/proc/{web.pid}/clear_refs").write_text("5")  # resets the peak
        before, began, figures = peak_mib(web), time.monotonic(), []
        for done in round_trip(site, client, size * MIB):
            figures += [f"{done} {peak_mib(web) - before:+.1f} MiB, {time.monotonic() - began:.1f} s"] if done else []
            began = time.monotonic()
        print(f"{size} MiB, from {before:.0f} MiB: {'; '.join(figures)}")
    print(f"52 MiB: {refusal(site, 52 * MIB)}")


if __name__ == "__main__":
    with ExitStack() as stack:
        main(stack)
