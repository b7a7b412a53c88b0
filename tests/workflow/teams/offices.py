"""A team with one of everything that a page can show. Each of its names and texts holds its `word`."""

from decimal import Decimal
from io import BytesIO

from django.utils import timezone

from audit.evals.cases import add_thread
from audit.events import SCHEDULE
from audit.models import EvalRun, Verification
from audit.retention import erase_thread, expire_thread, place_hold, set_periods
from review.models import ReviewRequest, UnknownOutcome
from tests.documents import scanned_pdf
from tests.harness import pass_time, run, work
from vidima import END, START, Append, Attachment, Fatal, Flow, Input, Patch, Price, Prompt, Replace, State
from vidima.models import Message
from vidima.tokens import make_token
from vidima.webhooks.views import add_webhook
from workflow.actions import pause_flow, start_thread
from workflow.batches.actions import keep_upload, start_upload
from workflow.batches.readers.table import Conventions
from workflow.batches.rows import check_file
from workflow.calls.models import StandIn
from workflow.machine.enums import Actor, Kind
from workflow.models import Thread
from workflow.runtime.registry import add_flow
from workflow.schedules import Timer
from workflow.store.queries import register
from workflow.web.permissions import ROLES
from workflow.web.views.dashboard import _failure_groups


class Bill(State):
    text: Input[str] = Input("nothing")
    amount_usd: Input[Decimal] = Input(Decimal(5))
    scan: Input[Attachment | None] = Input(None)
    reply: Replace[str]
    receipts: Append[str]


def bills(word, team, *, version=1, **gate_options):
    flow = Flow(f"{word}_bills", Bill, team=team, version=version, facts=[Bill.text])
    prompt = Prompt(f"{word}_prompt", "Answer {{ text }}", version="1")
    model = StandIn(f"{word}_model", lambda *_: f"A reply of {word}", price=Price(input="3", output="9"))

    @flow.recorded(name=f"{word}_draft", writes=[Bill.reply])
    def draft(bill, ctx):
        if "fails" in bill.text:
            raise Fatal(f"An error of {word}")
        return Bill.reply.set(ctx.ask(prompt, {"text": bill.text}, model=model))

    gate = flow.gate(f"{word}_gate", subject=Bill.reply, allow_api=True, **gate_options)

    @flow.non_idempotent(name=f"{word}_pay", approval=gate)
    def pay(bill, ctx, reply):
        return Patch()

    receipt = flow.wait("receipt", into=Bill.receipts)
    flow.chain(START, draft, gate)
    flow.outcomes(gate, approved=pay, rejected=END)
    flow.chain(pay, receipt, END)
    flow.schedule("yearly", "0 0 1 7 *")
    add_flow(flow)
    register(flow)
    return flow


def member(person, name, team):
    return person(name, *(f"{role}@{team}" if team else role for role in ROLES))


def fill(word, team, user):
    """Returns the team's value for each parameter of a URL, and all its ids."""
    flow, by = bills(word, team), Actor.of(user)
    webhook = add_webhook(url=f"https://{word}.example.test/", events=["thread.failed"], flow=f"@{team}", by=by)
    scan = Attachment.of(scanned_pdf(1) + f"%{word}\n".encode(), "application/pdf", name=f"{word}.pdf")
    waiting = run(flow, text=f"{word} bill", scan=scan)
    lost, paid, done, gone = (run(flow, text=f"{word} bill {number}") for number in range(4))
    failed = run(flow, text=f"{word} fails")
    lost.answer("approved", by=by, comment=f"A comment of {word}")
    lost.claim(flow)
    pass_time(minutes=1)
    paid.decide(by=by)
    for each in (done, gone):
        each.decide("rejected", by=by, comment=f"A comment of {word}")
    case = add_thread(done.id, by=by)
    place_hold(done.id, SCHEDULE, reason=f"A hold of {word}")
    erase_thread(gone.id, SCHEDULE, reason=f"An erasure of {word}")
    expire_thread(gone.id, SCHEDULE, days=1)
    set_periods(flow.name, SCHEDULE, content_days=400)

    body = f"text\n{word} row\n".encode()
    first, kept = (keep_upload(flow, BytesIO(body), name=f"{word}.csv", by=by) for _ in range(2))
    batch = start_upload(first, flow, check_file(flow, body, Conventions()), by=by, key=None, choice=None)
    work()
    Timer().tick()
    ready = start_thread(flow, {"text": f"{word} is ready"}, by=by).id
    pause_flow(flow.name, by=by, reason=f"A pause of {word}")
    now = timezone.now()
    evals = EvalRun.objects.create(
        flow=flow.name, label=word, live=False, repeats=1, trials=0, cap_nanos=0, by_name=by.name, started_at=now
    )
    Verification.objects.update(fault=f"thread {waiting.id} of {flow.name} was altered")
    values = {
        "thread_id": waiting.id,
        "request_id": ReviewRequest.objects.get(thread_id=waiting.id).id,
        "effect_id": UnknownOutcome.objects.get(thread_id=lost.id).id,
        "batch_id": batch.id,
        "upload_id": kept.id,
        "webhook_id": webhook.id,
        "message_id": Message.objects.get(thread_id=failed.id).id,
        "token_id": make_token(user, by=by, label=word).token.id,
        "case_id": case.id,
        "run_id": evals.id,
        "name": flow.name,
        "flow": flow.name,
        "key": user.pk,
        "username": user.username,
        "seq": waiting.events(Kind.MOVED)[-1].seq,
        "expired": gone.id,
        "word": word,
        "sha256": scan.sha256,
        "group_id": next(each.id for each in _failure_groups(Thread.objects.filter(flow=flow.name))),
    }
    return values, [ready, *(each.id for each in (waiting, lost, paid, done, gone, failed)), batch.id, webhook.id]
