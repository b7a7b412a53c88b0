"""Version 2 also checks that the goods were delivered. Load it, then run `vidima move payables --from 1`."""

from vidima import Budget, Context, Flow, Patch, tool

from . import ledger
from .flow import Payable, declare, problems, verdict

flow = Flow("payables", Payable, version=2, budget=Budget(usd="2"), facts=[Payable.vendor, Payable.paid_usd])
match, review = declare(flow)


@tool(version="1")
def find_shortfalls(vendor: str, order: str) -> list[str]:
    return list(ledger.request("shortfalls", vendor=vendor, order=order))


@flow.recorded(writes=[Payable.policy], limits=ledger.LIMITS)
def check_delivery(p: Payable, ctx: Context) -> Patch:
    found = [*problems(p), *ctx.call(find_shortfalls, p.vendor, p.invoice.order)]
    return Payable.policy.set(verdict(found, "Each line is within its order, and was delivered."))


flow.chain(match, check_delivery, review)
flow.migrate(from_version=1, nodes={"review": "check_delivery"})  # invoices that wait get the new check too
