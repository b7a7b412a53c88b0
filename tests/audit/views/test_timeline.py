import pytest
from django.db import connection
from pytest_django.asserts import assertContains, assertNotContains

from audit.views.timeline import AttemptEntry, BranchEntry, EventEntry
from tests.harness import ADA
from tests.review.software_passkey import SoftwarePasskey
from tests.tampering import tampering
from workflow.models import Blob, Event
from workflow.signing import passkeys
from workflow.store.transaction import installation_chain


def told(page):
    def line(entry):
        match entry:
            case AttemptEntry():
                return f"{entry.step.node} {entry.step.status}"
            case BranchEntry():
                return f"took {entry.event.data['label']}"
        return entry.wording.look.word

    return [line(entry) for entry in page.context["entries"]]


def signature(client, thread):
    entries = client.get(f"/audit/threads/{thread.id}/").context["entries"]
    return next(entry.signature for entry in entries if isinstance(entry, EventEntry) and entry.signature)


def test_the_timeline_tells_attempts_branches_and_decisions_in_order(letters, auditor):
    thread = letters.run(rounds=2, bad_replies=1, needs_signing=True)
    thread.decide(comment="Fine <i>by me</i>")

    page = auditor.get(f"/audit/threads/{thread.id}/")
    assert told(page) == [
        *("Started", "draft failed", "draft completed", "took again", "draft failed", "draft completed", "took review"),
        *("sign completed", "Approved", "took approved", "send completed", "Completed"),
    ]
    for text in ("draft 1 about a late parcel is weak", "not again or done", "Useless: Dear reader", "Valid"):
        assertContains(page, text)
    assertContains(page, "By password, in the role reviewer")
    assertContains(page, "Fine &lt;i&gt;by me", count=1)
    picture = page.context["picture"]
    assert f"${thread.cost_usd:f} · 2 retries" in picture
    assert "\N{MULTIPLICATION SIGN}2" in picture
    assert 'class="edge dimmed" data-edge="draft done END"' in picture
    assert told(auditor.get(f"/audit/threads/{thread.id}/?node=sign")) == [
        "sign completed",
        "Approved",
        "took approved",
    ]


def test_a_long_timeline_tells_everything_once_across_its_pages(letters, auditor):
    thread = letters.run(rounds=60)
    first = auditor.get(f"/audit/threads/{thread.id}/")
    second = auditor.get(first.context["page"].next)
    rounds = ["draft completed", "took again"] * 59
    assert told(first) + told(second) == ["Started", *rounds, "draft completed", "took done", "Completed"]


def test_a_branch_shows_the_state_it_was_chosen_from_and_the_model_behind_it(letters, auditor):
    thread = letters.run(rounds=3, needs_signing=True)
    thread.decide()
    _, first, _, _, approved, _ = thread.moves

    page = auditor.get(f"/audit/threads/{thread.id}/branches/{first.seq}/")
    assert page.context["state"].raw["drafts"] == 1
    for text in (first.because, "small", "draft v3", "max_tokens"):
        assertContains(page, text)
    later = auditor.get(f"/audit/threads/{thread.id}/branches/{approved.seq}/")
    assert [(call.step, fields) for call, _, fields in later.context["behind"]] == [(3, ["body", "drafts"])]
    assert auditor.get(f"/audit/threads/{thread.id}/branches/1/").status_code == 404


def test_a_step_opens_to_its_exact_input(letters, auditor):
    thread = letters.run(rounds=2, needs_signing=True)
    thread.decide()
    given = [auditor.get(f"/threads/{thread.id}/steps/{step}/").context["input"].raw for step in (1, 2, 4)]
    assert [values.get("drafts") for values in given] == [None, 1, 2]
    assert given[2] == thread.state


@pytest.mark.parametrize(
    ("kind", "change", "fault"),
    [
        ("gate.decided", lambda event: {"actor_name": "eve"}, "another `actor_name`"),
        ("gate.decided", lambda event: {"data": event.data | {"outcome": "rejected"}}, "another `outcome`"),
        ("gate.decided", lambda event: {"data": event.data | {"envelope": None}}, "no signature"),
        (
            "gate.decided",
            lambda event: {"data": event.data | {"envelope": event.data["envelope"] | {"payload": "e30="}}},
            "signature does not match",
        ),
        (
            "gate.opened",
            lambda event: {"data": event.data | {"manifest": event.data["manifest"] | {"evidence": []}}},
            "request on record is not",
        ),
    ],
)
def test_a_signature_is_checked_each_time_it_is_shown(letters, auditor, kind, change, fault):
    thread = letters.run(needs_signing=True)
    thread.decide()
    assert signature(auditor, thread).statement["actor"] == ADA.id

    (event,) = thread.events(kind)
    with tampering(connection):
        Event.objects.filter(chain=thread.id, seq=event.seq).update(**change(event))
    assert fault in signature(auditor, thread).fault
    assertContains(auditor.get(f"/audit/threads/{thread.id}/"), "Invalid signature")


@pytest.mark.parametrize("enrolled_for", [ADA.id, "user:1"])
def test_a_passkey_counts_only_if_its_signer_enrolled_it(letters, auditor, enrolled_for):
    thread = letters.run(needs_signing=True)
    claims = SoftwarePasskey().claims(thread.requests()[0], ADA)
    key = passkeys.Assertion.model_validate(claims["passkey"]).key
    with installation_chain() as chain:
        claims["passkey"]["enrolled"] = chain.append(passkeys.ENROLLED, ADA, {"account": enrolled_for, "key": key}).seq
    thread.decide(authenticated="passkey", claims=claims)

    checked = signature(auditor, thread)
    assert (checked.by_passkey, bool(checked.fault)) == ((True, False) if enrolled_for == ADA.id else (False, True))


def test_an_altered_blob_is_named_and_hides_no_other(letters, auditor):
    thread = letters.run(rounds=2)
    with tampering(connection):
        refs = [thread.events("moved")[1].data["because_ref"], thread.input_ref]
        Blob.objects.filter(digest__in=refs).update(body=b"forged")
    timeline = f"/audit/threads/{thread.id}/"
    assertContains(auditor.get(timeline), "a late parcel is covered")
    for url in (timeline, f"{timeline}branches/{thread.events('moved')[-1].seq}/"):
        assertContains(auditor.get(url), "has been altered")
        assertNotContains(auditor.get(url), "forged")
    assertContains(auditor.get("/audit/compare/", {"thread": [thread.id] * 2}), "cannot be compared")


def test_two_threads_are_compared_by_their_moves_and_states(letters, auditor):
    short, long = letters.run(), letters.run(rounds=2)
    page = auditor.get("/audit/compare/", {"thread": [short.id, f" {str(long.id)[:8].upper()}"]})
    labels = [(same, [move and move.event.data["label"] for move in row]) for same, row in page.context["moves"]]
    assert labels == [(True, ["next", "next"]), (False, [None, "again"]), (True, ["done", "done"])]
    assert {name for name, _ in page.context["differing"]} == {"rounds", "drafts"}

    assertContains(auditor.get("/audit/compare/", {"thread": short.id}), "Choose two threads")
    for typed, message in [(["nope", "x"], "first 8"), (["0" * 8], "No thread has"), ([short.id] * 3, "not 3")]:
        assertContains(auditor.get("/audit/compare/", {"thread": typed}), message, status_code=400)
