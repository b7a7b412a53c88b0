"""An admin raises a budget, from the thread's page or the command line."""

import pytest
from click.testing import CliRunner

from tests.harness import work
from tests.workflow.calls.flows import ask
from vidima import Budget
from vidima.cli import main
from workflow.signing.envelopes import verified_statement
from workflow.signing.keys import keyring

pytestmark = pytest.mark.django_db


@pytest.fixture
def stopped(server):
    return ask(budget=Budget(usd="0.0001"))


def test_an_admin_raises_it_on_the_page(stopped, person, client_of):
    page, admin = f"/threads/{stopped.id}/", client_of(person("ada", "admin"))
    assert "Raise budget" not in client_of(person("oli", "operator")).get(page).text
    assert "Raise budget" in admin.get(page).text
    assert [each.name for each in admin.get(f"{page}budget/").context["form"].visible_fields()] == ["usd", "reason"]
    assert admin.post(f"{page}budget/", {"usd": "0.50", "reason": "A <b>big</b> customer."}).url == page
    work()
    statement = verified_statement(stopped.events("budget.raised")[0].data["envelope"], keyring().trusted)
    assert (stopped.status, statement["actor_name"], statement["budget"]["nanos"]) == ("completed", "ada", 5 * 10**8)
    shown = admin.get(page).text
    assert "Raised from $0.0001 to $0.5" in shown
    assert "A &lt;b&gt;big&lt;/b&gt; customer." in shown


@pytest.mark.parametrize("usd", ["0.00001", "lots", "NaN", "1e30", ""])
def test_a_bad_amount_is_refused_and_the_reason_is_kept(stopped, person, client_of, usd):
    answer = client_of(person("ada", "admin")).post(f"/threads/{stopped.id}/budget/", {"usd": usd, "reason": "Mine"})
    assert (answer.status_code, "Mine" in answer.text, stopped.status) == (422, True, "failed")


def test_the_command_raises_it(stopped):
    def budget(*options):
        return CliRunner().invoke(main, ["budget", str(stopped.id), "--reason", "Why not", *options])

    assert "not an amount of dollars" in budget("--usd", "lots").stderr
    assert budget("--usd", "1").stdout == "running\n"
    work()
    assert stopped.status == "completed"
