"""The rows of requests and decisions, against the events of gates."""

from audit.integrity.agreement import agree_all
from audit.integrity.tables import Tables
from audit.verifier.gates import Gates
from review.models import OPEN, WITHDRAWN, Decision, Request
from workflow.rules.words import Kind

_FROM_THE_MANIFEST = ("step", "place", "flow", "gate", "role", "against_policy", "spot_check")


def check_reviews(tables: Tables, gates: Gates) -> None:
    requests = list(tables.take(Request))
    expected_requests = {
        seq: {
            **{name: getattr(opening.manifest, name) for name in _FROM_THE_MANIFEST},
            "manifest_data": opening.event.data["manifest"],
            "manifest_digest": opening.event.data["digest"],
            "status": (opening.outcome or WITHDRAWN) if opening.closing else OPEN,
            "opened_at": opening.event.at,
            "closed_at": opening.closing.at if opening.closing else None,
        }
        for seq, opening in gates.openings.items()
    }
    agree_all("the request of event", requests, expected_requests)
    ids = {row["seq"]: row["id"] for row in requests}
    expected_decisions = {
        event.seq: {
            "request_id": ids[opened],
            "outcome": event.data["outcome"],
            "final": event.kind == Kind.GATE_DECIDED,
            "actor": event.actor,
            "actor_name": event.actor_name,
            "authenticated": statement["authenticated"] if statement else "",
            "signed_in": statement.get("signed_in", statement["authenticated"]) if statement else "",
            "comment_ref": event.data["comment_ref"],
            "decided_at": event.at,
        }
        for opened, opening in gates.openings.items()
        for event, statement in opening.answers
    }
    agree_all("the decision of event", tables.take(Decision), expected_decisions)
