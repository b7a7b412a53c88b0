"""Calls a web process as a TLS proxy on the same machine would."""

import json

import urllib3

HOST = "vidima.example"


class Web:
    def __init__(self, installation, *options):
        self.process = installation.spawn("web", "--port", 0, *options)
        self.port = self.process.wait_for_output(r"port (\d+)")[1]
        self._pool = urllib3.HTTPConnectionPool("127.0.0.1", int(self.port), timeout=60)

    def plain(self, method, path, body=None, headers=None):
        # The port is bound a moment before the server listens on it.
        retries = urllib3.Retry(total=None, connect=20, read=0, other=0, backoff_factor=0.05, backoff_max=1)
        return self._pool.urlopen(method, path, body, headers, retries=retries, redirect=False)

    def secure(self, method, path, body=None, headers=None):
        forwarded = {"Host": HOST, "X-Forwarded-Proto": "https", "X-Forwarded-For": "127.0.0.1"}
        return self.plain(method, path, body, {**forwarded, **(headers or {})})

    def api(self, token, path, body=None, **headers):
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
        response = self.secure(method, f"/api/v1/{path}", data, {"Authorization": f"Bearer {token}", **headers})
        assert response.status < 300, response.data
        return response.json()
