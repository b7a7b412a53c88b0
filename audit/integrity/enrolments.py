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
            enrolment = Event.objects.filter(chain=INSTALLATION, seq=assertion.enrolled, kind=ENROLLED).first()
            if not enrolment or (enrolment.data["account"], enrolment.data["key"]) != (event.actor, assertion.key):
                raise Unverified(f"event {event.seq} is signed with a passkey that was not enrolled for its actor")
