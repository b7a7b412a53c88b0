"""The apps inside someone else's site, run with that site's own manage.py and Celery worker."""

import re
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.servers import Redis, accepts_connections, free_port, wait_until
from tests.workflow.web.people import PASSWORD
from workflow.web.permissions import ROLES

PREFIX = "/back-office/flows/"
ADA = "ada@shop.example"


@pytest.fixture
def shop(installation):
    shutil.copytree(Path(__file__).parent / "site", installation.directory, dirs_exist_ok=True)
    installation.command = [sys.executable, "manage.py"]
    del installation.environment["VIDIMA_HOME"]
    with ExitStack() as stack:
        redis = installation.redis or stack.enter_context(Redis(installation.directory))
        installation.environment["CELERY_BROKER_URL"] = redis.url
        yield installation


@pytest.mark.redis
@pytest.mark.browser
def test_a_thread_is_started_approved_and_paid_inside_a_host_site(shop, page):
    shop.run("makemigrations", "shop")
    shop.run("migrate")
    roles = [option for role in ROLES for option in ("--role", role)]
    shop.run("vidima", "user", "add", ADA, *roles, "--password-stdin", input=PASSWORD)
    token = shop.run("vidima", "token", "add", ADA).stdout.strip()
    assert (shop.directory / "vidima-home" / "keys" / "signing.pem").exists()

    port = free_port()
    site = f"http://localhost:{port}"
    shop.spawn("runserver", "--noreload", port)
    shop.command = [sys.executable, "-m"]
    # No sweeper runs, so the thread moves only if messages go through the shop's own Celery app.
    shop.spawn("celery", "-A", "shop", "worker", "--concurrency", 1, "--queues", "celery,vidima,vidima.bulk")
    wait_until(lambda: accepts_connections(port), "the shop")

    page.goto(f"{site}{PREFIX}review/")
    page.get_by_label("Email").fill(ADA)
    page.get_by_label("Password").fill(PASSWORD)
    page.get_by_role("button", name="Come in").click()
    expect(page.get_by_role("heading", name="Review", exact=True)).to_be_visible()

    def read(thread_id):
        return page.request.get(
            f"{site}{PREFIX}api/v1/threads/{thread_id}", headers={"Authorization": f"Bearer {token}"}
        )

    rolled_back = page.request.get(f"{site}/send-back/99/?think-again").text()
    thread_id = page.request.get(f"{site}/send-back/35/").text()
    wait_until(lambda: read(thread_id).json()["status"] == "waiting_for_human_review", "the gate to open", every=0.3)
    assert read(rolled_back).status == 404

    page.reload()
    page.locator("a.cover").click()
    page.get_by_role("button", name="Approve").click()
    wait_until(lambda: read(thread_id).json()["status"] == "completed", "the refund", every=0.3)
    assert read(f"{thread_id}/bundle").headers["content-type"] == "application/zip"
    _walk_every_page(page, site)

    shop.command = [sys.executable, "manage.py"]
    orders = shop.run("shell", "-v0", "-c", "print(list(Order.objects.values_list('total', 'refunded')))").stdout
    assert orders.strip() == "[(35, 35)]"
    shop.run("vidima", "verify")


BEFORE_THE_UPGRADE = """
from django.contrib.auth.models import Group
from workflow.store.transaction import installation_chain
from workflow.machine.enums import PROGRAM

admin, reviewer = Group.objects.create(name="admin"), Group.objects.create(name="reviewer")
for name, groups, recorded in [("ada", [admin], ["admin", "reviewer"]), ("hal", [admin], []), ("rita", [reviewer], [])]:
    member = Member.objects.create(email=f"{name}@shop.example")
    member.groups.set(groups)
    if recorded:
        with installation_chain() as chain:
            chain.append("account.added", PROGRAM, {"account": f"user:{member.pk}", "roles": recorded})
"""


@pytest.mark.sqlite
def test_an_upgrade_keeps_the_roles_on_record_and_says_how_to_keep_the_others(installation):
    shutil.copytree(Path(__file__).parent / "site", installation.directory, dirs_exist_ok=True)
    shop = installation
    shop.command = [sys.executable, "manage.py"]
    shop.run("makemigrations", "shop")
    steps = [("auth",), ("shop",), ("vidima_workflow",), ("vidima_review", "0002")]
    migrate = f"from django.core.management import call_command\nfor step in {steps}: call_command('migrate', *step)"
    shop.run("shell", "-c", migrate + BEFORE_THE_UPGRADE)

    said = shop.run("migrate").stderr
    assert re.findall(r"role: (\d+)\. .* user adopt (\w+)", said) == [("1", "admin"), ("1", "reviewer")]
    assert shop.run("vidima", "user", "adopt", "reviewer").stdout.split() == ["rita@shop.example"]
    roles = [line.split("\t")[2] for line in shop.run("vidima", "user", "list").stdout.splitlines()]
    assert roles == ["admin", "", "reviewer"]


def _walk_every_page(page, site):
    """One page of each kind that links lead to. None may break, or lead out of the prefix."""
    waiting, seen = [PREFIX], set()
    while waiting:
        path = waiting.pop()
        if (kind := re.sub(r"[0-9a-f-]{36}|\d+", "", path)) in seen:
            continue
        seen.add(kind)
        response = page.request.get(site + path)
        assert response.ok, path
        if "html" in response.headers["content-type"]:
            links = re.findall(r'(?:href|src|hx-get)="(/[^"?#]*)', response.text())
            assert [link for link in links if not link.startswith((PREFIX, "/assets/"))] == [], path
            waiting += links
    assert {f"{PREFIX}{kind}" for kind in ("threads//", "audit/", "webhooks/", "tokens/")} <= seen
