from pydantic_core import to_json
from pytest_django.asserts import assertContains, assertNotContains

from tests.workflow.web.refunds import answer, moved_on
from vidima import END, START, Choice, Fatal, Flow, State, Sum
from vidima.examples.support import flow as support
from workflow.actions import start_thread
from workflow.definition.codec import Codec
from workflow.definition.values import Passage
from workflow.machine.enums import PROGRAM
from workflow.models import Blob, Call, Thread
from workflow.runtime.registry import add_flow
from workflow.web.views.threads import sections_of


class Tally(State):
    count: Sum[int]


def run(flow, **values):
    add_flow(flow)
    thread_id = start_thread(flow, values, by=PROGRAM).id
    moved_on(thread_id)
    return f"/threads/{thread_id}/"


def test_the_page_tells_the_path_with_reasons_and_who_decided(refunds, operator, person, client_of):
    request = refunds.waiting()
    url = f"/threads/{request.thread_id}/"
    assertContains(operator.get(url), "Waiting for a decision at sign_off")

    answer(client_of(person("rita", "reviewer")), request, "approved", "Fine <i>by me</i>")
    moved_on(request.thread_id)
    page = operator.get(url)
    assert [(move.to, move.label, move.reason) for move in page.context["path"]] == [
        ("draft", "", ""),
        ("sign_off", "review", "money would move"),
        ("pay", "approved", "rita approved: Fine <i>by me</i>"),
        ("end", "", ""),
    ]
    assertContains(page, "$20.00")
    assertNotContains(page, "<i>")
    assertNotContains(page, "data-live")
    assertContains(operator.get(f"{url}steps/2/"), "Draft 1 for a double charge")


def test_a_poll_gets_nothing_until_the_thread_moves(refunds, operator):
    thread_id = refunds.start()
    url = f"/threads/{thread_id}/"
    poll = {"HX-Request": "true", "Vidima-Seen": operator.get(url).context["revision"]}
    assert operator.get(url, headers=poll).status_code == 204
    moved_on(thread_id)
    part = operator.get(url, headers=poll)
    assertContains(part, "Needs review")
    assertNotContains(part, "<html")


def test_a_long_thread_is_paged(transactional_db, operator):
    flow = Flow("tally", Tally)

    @flow.pure(writes=[Tally.count], max_visits=100)
    def add(tally, ctx):
        return Tally.count.add(1)

    @flow.route(add, again=add, done=END)
    def enough(tally, ctx):
        return Choice("again" if tally.count < 60 else "done", because=f"at {tally.count}")

    flow.chain(START, add)
    first = operator.get(run(flow))
    second = operator.get(first.context["page"].next)
    assert [step.number for page in (first, second) for step, _ in page.context["steps"]] == list(range(1, 61))
    assert operator.get(first.context["path_page"].last).context["path"][-1].reason == "at 60"
    assert operator.get(f"{first.request['PATH_INFO']}?after={10**30}").status_code == 200


def test_a_failed_step_shows_its_error_as_text(transactional_db, operator):
    flow = Flow("broken", Tally)

    @flow.pure()
    def fail(tally, ctx):
        raise Fatal("no <such> account")

    flow.chain(START, fail, END)
    url = run(flow)
    assertContains(operator.get(url), "no &lt;such&gt; account")
    assertContains(operator.get(f"{url}steps/1/"), "no &lt;such&gt; account")
    assert operator.get(f"{url}steps/2/").status_code == 404


def test_altered_content_is_named_and_not_shown(refunds, operator):
    thread = Thread.objects.get(id=refunds.waiting().thread_id)
    Blob.objects.filter(chain=thread.id).update(body=b"forged")
    for url in (f"/threads/{thread.id}/", f"/threads/{thread.id}/steps/1/", f"/threads/{thread.id}/steps/2/"):
        assertContains(operator.get(url), "has been altered")
        assertNotContains(operator.get(url), "forged")
    assert operator.get("/").status_code == 200


def test_a_stand_in_is_named_with_its_price_wherever_its_work_shows(transactional_db, person, client_of):
    url = run(support, text="I was charged twice, please refund the $40.")
    request = Thread.objects.get().requests.get()
    client = client_of(person("ada", "operator", "reviewer", "auditor"))
    steps = [f"{url}steps/{number}/" for number in (1, request.step)]
    for page in ("/", "/audit/", "/review/", f"/review/{request.id}/", url, *steps):
        assertContains(client.get(page), "not a real model. Its price is nominal")
    draft = Call.objects.filter(kind="model").order_by("number").last()
    assertContains(client.get(f"{url}steps/{draft.step}/"), "Prompt (user)")
    assertContains(client.get(f"/review/{request.id}/"), f"v{draft.version} on <b>{draft.model}</b>")


def test_a_tools_reply_is_shown_without_its_storage_tags():
    reply = to_json(Codec(Passage).encode([Passage(source="faq", text="Hi")])[0]).decode()
    sections = sections_of(Call(kind="tool", request_ref="a", reply_ref="b"), {"a": "{}", "b": reply})
    assert dict(sections)["Reply"] == '{"source":"faq","text":"Hi","score":null,"snapshot":null}'
