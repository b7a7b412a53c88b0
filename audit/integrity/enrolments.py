from audit.verifier.gates import Gates
from workflow.errors import Unverified
from workflow.models import Event
from workflow.rules.chain import INSTALLATION
from workflow.signing.passkeys import ENROLLED, PASSKEY, Assertion


def check_enrolments(gates: Gates) -> None:
    """A passkey that signed a decision must be one that was enrolled for whoever decided."""
    for event, statement in (answer for opening in gates.openings.values() for answer in opening.answers):
        if statement and PASSKEY in statement:
            assertion = Assertion.model_validate(statement[PASSKEY])
            if not was_enrolled(assertion, event.actor):
                raise Unverified(f"event {event.seq} is signed with a passkey that was not enrolled for its actor")


def was_enrolled(assertion: Assertion, actor_id: str) -> bool:
    enrolment = Event.objects.filter(chain=INSTALLATION, seq=assertion.enrolled, kind=ENROLLED).first()
    return enrolment is not None and (enrolment.data["account"], enrolment.data["key"]) == (actor_id, assertion.key)
