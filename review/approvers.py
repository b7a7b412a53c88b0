"""Who can approve a request now: people with its role, whom no rule bars, who have what it takes and are not away.

This decides who may hold a claim, and what admins are shown. A decision itself is checked by the engine.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from django.apps import apps

from review.accounts.actions import WEBAUTHN, holding
from review.models import Absence, ReviewRequest
from workflow.actions import bars_at
from workflow.caching import cached_property
from workflow.machine.enums import Actor
from workflow.signing.canonical import sha256

NO_PASSKEY = "cannot sign without a passkey"
AWAY = "cannot take requests while away"


class Roster:
    """Roles, passkeys and absences, each read once. Make one for each page, action or run of a task."""

    def __init__(self) -> None:
        self._holders: dict[tuple[str, str], dict[Any, Any]] = {}

    def holders(self, role: str, flow: str) -> dict[Any, Any]:
        """The accounts that have the role in the flow's team, by primary key."""
        if (role, flow) not in self._holders:
            self._holders[role, flow] = {person.pk: person for person in holding(role, flow)}
        return self._holders[role, flow]

    @cached_property
    def covers(self) -> dict[Any, Any]:
        """The key of each person who is away, and of their cover or None."""
        return dict(Absence.objects.current().values_list("user", "cover"))

    @cached_property
    def _with_passkey(self) -> set[Any]:
        if not apps.is_installed("allauth.mfa"):
            return set()
        return set(apps.get_model("mfa", "Authenticator").objects.filter(type=WEBAUTHN).values_list("user", flat=True))

    def obstacles(self, request: ReviewRequest) -> Callable[[Any], str | None]:
        """A function that says why a person cannot approve it, in words that follow their name or "You"."""
        holders = self.holders(request.role, request.flow)
        why_barred = bars_at(request.thread, request.gate, request.seq)
        voters = _voters(request)

        def obstacle(person: Any) -> str | None:
            actor = Actor.of(person)
            if person.pk not in holders:
                return f"cannot approve without the role {request.role}"
            if actor.id in voters:
                return "already approved this"
            if why := why_barred(actor):
                return why
            if request.manifest.passkey and person.pk not in self._with_passkey:
                return NO_PASSKEY
            return AWAY if person.pk in self.covers else None

        return obstacle

    def approvers(self, request: ReviewRequest) -> Iterator[Any]:
        obstacle = self.obstacles(request)
        return (person for person in self.holders(request.role, request.flow).values() if not obstacle(person))

    def stand_in(self, request: ReviewRequest, person: Any) -> Any | None:
        """`person` if they can approve it, or else their cover if that one can."""
        obstacle = self.obstacles(request)
        cover = self.holders(request.role, request.flow).get(self.covers.get(person.pk))
        return next((each for each in (person, cover) if each and not obstacle(each)), None)

    def has_enough_approvers(self, request: ReviewRequest) -> bool:
        needed = approvals_needed(request)
        return len(list(islice(self.approvers(request), needed))) == needed

    def digest(self, role: str, flow: str) -> str:
        """Changes whenever something about the role's people changes who can approve."""
        people = [(str(key), key in self._with_passkey, key in self.covers) for key in self.holders(role, flow)]
        return sha256(repr(people).encode())[:16]


def approvals_needed(request: ReviewRequest) -> int:
    return max(request.manifest.quorum - len(_voters(request)), 1)


def _voters(request: ReviewRequest) -> set[str]:
    """Only under a quorum can an open request have votes."""
    return set(request.decisions.values_list("actor", flat=True)) if request.manifest.quorum > 1 else set()
