import pytest
from django.urls import reverse
from playwright.sync_api import expect

from audit.models import EvalCase, EvalRun
from tests.audit.evals.test_checks import REFUND
from tests.browser import sign_in
from tests.harness import run
from tests.workflow.web.people import PASSWORD
from vidima.examples import demo
from vidima.examples.demo import TICKETS
from vidima.examples.support import flow as support
from workflow.models import Event

SCRIPT = "<script>alert(1)</script>"


def url(name, *args):
    return reverse(f"vidima_evals:{name}", args=args)


def test_the_button_makes_a_case_once(desk, person, client_of):
    thread, operator = run(desk.flow, text="Hello"), client_of(person("otto", "operator"))
    page = reverse("vidima_workflow:thread", args=[thread.id])
    assert "Save as eval case" in operator.get(page).text
    assert "Save as eval case" not in client_of(person("aud", "auditor")).get(page).text
    assert operator.post(url("add", thread.id)).url == url("case", EvalCase.objects.get().id)
    assert "already has a case" in operator.post(url("add", thread.id), follow=True).text
    assert Event.objects.get(kind="eval.cases_added").actor_name == "otto"
    assert "No cases yet" in operator.post(url("remove", EvalCase.objects.get().id), follow=True).text


def test_every_page_shows_content_as_text_and_opens_after_erasure(desk, vidima, person, client_of):
    desk.reply = REFUND | {"text": f"See {SCRIPT}", "citations": [SCRIPT]}
    thread, auditor = run(desk.flow, text=SCRIPT), client_of(person("aud", "auditor"))
    thread.decide("rejected", comment=SCRIPT)
    assert "&lt;script&gt;" in auditor.get(url("offers")).text
    vidima("case", "add", thread.id, "--correction", "--name", SCRIPT)
    for _ in range(2):
        vidima("eval", "desk", "--label", SCRIPT)
    before, after = EvalRun.objects.order_by("id").values_list("id", flat=True)
    reports = [url("runs"), url("run", after), f"{url('compare')}?before={before}&after={after}"]
    for page in (*reports, url("cases"), url("case", EvalCase.objects.get().id)):
        text = auditor.get(page).text
        assert (SCRIPT in text, "&lt;script&gt;" in text) == (False, True), page
    assert Event.objects.filter(kind="content.read").count() == 5
    vidima("erase", thread.id, "--reason", "asked to")
    for page in reports[1:]:
        assert "Its thread was erased" in auditor.get(page).text


@pytest.mark.parametrize("query", ["", "?before=x&after=1", "?before=1&after=" + "9" * 30])
def test_a_comparison_of_runs_that_do_not_exist_is_not_found(person, client_of, query):
    assert client_of(person("otto", "operator")).get(url("compare") + query).status_code == 404


@pytest.mark.browser
@pytest.mark.sqlite
def test_the_demos_two_runs_differ_and_the_comparison_shows_how(live_server, service, person, page):
    for sample in TICKETS:
        thread = run(support, **sample.values)
        if sample.outcome:
            thread.decide(sample.outcome, comment=sample.comment)
    demo.seed_evals()
    person("otto", "operator")
    sign_in(page, live_server.url, "otto", PASSWORD)
    page.get_by_role("link", name="Evals").click()
    page.get_by_role("link", name="Compare").click()

    runs, cases = page.get_by_label("The two runs"), page.get_by_role("region", name="Cases")
    expect(runs.get_by_role("row").filter(has_text="Prompt draft")).to_contain_text("2 (")
    expect(runs).not_to_contain_text("Prompt classify")
    broken = cases.locator("details").filter(has_text="The bakery on Mill Lane")
    expect(broken.locator("summary")).to_contain_text("Broke")
    expect(broken.get_by_label("After")).to_contain_text('reply.refund_usd is "0.00" instead of "18.40"')
    expect(broken.get_by_label("Before")).to_contain_text("Send approved")
    expect(broken.get_by_label("After")).to_contain_text("the recorded decision was for another draft")
    page.get_by_role("link", name="Fixed").click()
    expect(cases.locator("summary")).to_have_count(1)
    expect(cases).to_contain_text("A hotel charged me twice")
