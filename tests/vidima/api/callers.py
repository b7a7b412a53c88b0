"""A program with a token."""

import json

from django.test import Client

from vidima.tokens import make_token
from workflow.machine.enums import PROGRAM


class Caller:
    def __init__(self, user, **options):
        self.user = user
        self.token, self.secret = make_token(user, by=PROGRAM, **options)

    def call(self, method, path, body=None, key=None):
        headers = {"Authorization": f"Bearer {self.secret}", **({} if key is None else {"Idempotency-Key": key})}
        data = b"" if body is None else body if isinstance(body, bytes) else json.dumps(body)
        url = path if path.startswith(("http", "/")) else f"/api/v1/{path}"
        return Client(enforce_csrf_checks=True).generic(method, url, data, "application/json", headers=headers)

    def get(self, path):
        return self.call("GET", path)

    def post(self, path, body=None, key=None):
        return self.call("POST", path, body, key)

    def pages(self, path):
        while path:
            page = self.get(path).json()
            yield page["items"]
            path = page["next"]


def problem(response, status):
    """The detail of a problem document, once its form is checked."""
    assert (response.status_code, response["Content-Type"]) == (status, "application/problem+json"), response.content
    assert response.json()["status"] == status
    return response.json()["detail"]
