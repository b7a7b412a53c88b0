"""The site in production mode, behind a real nginx with the configuration that the docs give."""

import json
import re
import subprocess
from contextlib import contextmanager
from urllib.parse import urlencode

import pytest
import trustme
import urllib3

from tests.docs.pages import Page
from tests.servers import accepts_connections, free_port, wait_until
from tests.services import NGINX
from tests.vidima.production.proxy import HOST, Web
from tests.workflow.web.people import PASSWORD

pytestmark = pytest.mark.nginx

CONFIG = """daemon off; master_process off; pid nginx.pid;
events {{}}
http {{
    access_log off;
    {temporary_folders}
    server {{
        listen 127.0.0.1:{port} ssl;
        ssl_certificate server.pem; ssl_certificate_key server.pem;
        {location}
    }}
}}
"""


@contextmanager
def nginx(folder, web):
    authority, port = trustme.CA(), free_port()
    authority.cert_pem.write_to_path(folder / "authority.pem")
    authority.issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    (location,) = (block.code for block in Page("production").blocks if block.language == "nginx")
    temporary = " ".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    config = CONFIG.format(temporary_folders=temporary, port=port, location=location.replace("8000", web.port))
    (folder / "nginx.conf").write_text(config)
    with subprocess.Popen([NGINX, "-p", folder, "-e", "stderr", "-c", folder / "nginx.conf"]) as process:
        try:
            wait_until(lambda: accepts_connections(port) and accepts_connections(int(web.port)), "the servers")
            tls = {"server_hostname": HOST, "ca_certs": str(folder / "authority.pem")}
            yield urllib3.HTTPSConnectionPool("127.0.0.1", port, timeout=60, retries=False, **tls)
        finally:
            process.kill()


def test_a_sign_in_a_large_body_and_a_stream_pass_through_it(production, journal):
    production.migrate()
    production.run("user", "add", "otto", "--role", "operator", "--password-stdin", input=PASSWORD)
    bearer = {"Authorization": f"Bearer {production.run('token', 'add', 'otto').stdout.strip()}"}

    with nginx(production.directory, Web(production)) as site:

        def send(method, path, body=None, **headers):
            return site.urlopen(method, path, body, {"Host": HOST, **headers}, preload_content=False)

        form = send("GET", "/accounts/login/")
        token = re.search(r'name="csrfmiddlewaretoken" value="(\w+)"', form.data.decode())[1]
        fields = urlencode({"login": "otto", "password": PASSWORD, "csrfmiddlewaretoken": token})
        headers = {"Cookie": form.headers["Set-Cookie"].partition(";")[0], "Origin": f"https://{HOST}"}
        headers["Content-Type"] = "application/x-www-form-urlencoded"
        signed_in = send("POST", "/accounts/login/", fields, **headers)
        assert (signed_in.status, signed_in.headers["Location"]) == (302, "/")

        body = json.dumps({"flow": "payout", "input": {"name": "a"}}) + " " * 2_000_000  # over nginx's default
        started = send("POST", "/api/v1/threads", body, **bearer)
        assert started.status == 201

        stream = send("GET", f"/api/v1/threads/{started.json()['id']}/events", **bearer)
        assert b"event: thread.started\n" in stream  # no worker runs, so the stream stays open
