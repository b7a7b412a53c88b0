import json
import re
import shutil
import sys
from urllib.parse import urlencode

import pytest

from tests.installation import CHECKOUT
from tests.vidima.production.proxy import HOST, Web
from tests.workflow.web.people import PASSWORD
from vidima.settings import is_production
from workflow import config


def refusal(installation, *command):
    result = installation.run(*command, check=False)
    assert result.returncode == 1 and "Traceback" not in result.stderr, result.stderr
    return result.stderr


@pytest.mark.parametrize(
    ("hosts", "said", "expected"),
    [
        (["localhost", "app.localhost", "[::1]"], {}, False),
        (["localhost", HOST], {}, True),
        (["*"], {}, True),
        ([HOST], {"production": "0"}, False),
        (["localhost"], {"production": "1"}, True),
    ],
)
def test_a_real_name_means_production_unless_a_setting_says_otherwise(hosts, said, expected):
    config.configure(**said)
    assert is_production(hosts) is expected


@pytest.mark.sqlite
def test_djangos_deployment_checks_pass(production):
    production.command = [sys.executable, CHECKOUT / "manage.py"]
    assert "no issues (0 silenced)" in production.run("check", "--deploy", "--fail-level", "WARNING").stdout


@pytest.mark.sqlite
def test_links_in_mail_lead_to_the_sites_own_name(production):
    production.environment["ALLOWED_HOSTS"] = f"localhost,{HOST}"
    assert production.run_python("from workflow.config import config; print(config().url)") == f"https://{HOST}\n"


@pytest.mark.sqlite
def test_nothing_that_is_missing_is_made_up(production):
    secret = production.environment.pop("SECRET_KEY")
    assert "Production needs SECRET_KEY" in refusal(production, "web")
    production.environment["SECRET_KEY"] = secret
    assert "vidima migrate" in refusal(production, "worker")
    assert "does not run in production" in refusal(production, "demo")

    production.run("migrate")
    production.run("user", "add", "ada", "--role", "admin", "--password-stdin", input=PASSWORD)
    shutil.rmtree(production.home / "keys")
    for command in ("sweeper", "migrate"):
        assert "no signing key" in refusal(production, command)
    assert not (production.home / "keys").exists()


@pytest.mark.sqlite
def test_the_site_behind_a_tls_proxy(production):
    production.migrate()
    production.run("user", "add", "ada", "--role", "operator", "--password-stdin", input=PASSWORD)
    web, other = Web(production), Web(production, "--proxy", "127.0.0.2")

    assert web.plain("GET", "/healthz").status == 200
    assert web.plain("GET", "/", headers={"Host": HOST}).headers["Location"] == f"https://{HOST}/"
    assert other.secure("GET", "/accounts/login/").status == 301  # it believes another proxy alone
    assert web.secure("GET", "/static/vidima/vidima.css").status == 200

    form = web.secure("GET", "/accounts/login/")
    assert "max-age=31536000" in form.headers["Strict-Transport-Security"]
    csrf = re.search(r'name="csrfmiddlewaretoken" value="(\w+)"', form.data.decode())[1]
    headers = {
        "Cookie": form.headers["Set-Cookie"].partition(";")[0],
        "Origin": f"https://{HOST}",
        "Content-Type": "application/x-www-form-urlencoded",
    }
    body = urlencode({"login": "ada", "password": PASSWORD, "csrfmiddlewaretoken": csrf})
    signed_in = web.secure("POST", "/accounts/login/", body, headers)
    assert signed_in.status == 302
    assert all("Secure" in cookie for cookie in signed_in.headers.getlist("Set-Cookie"))

    assert web.plain("GET", "/?q=private", headers={"Host": "elsewhere.example"}).status == 400
    (line,) = map(json.loads, web.process.stderr.splitlines())
    assert (line["level"], line["logger"]) == ("ERROR", "django.security.DisallowedHost")
    assert line["time"] and "private" not in str(line)
