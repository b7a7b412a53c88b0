import getpass
from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True, slots=True)
class Actor:
    """Who caused an event. `id` is what rules compare; `name` is what they were called at the time."""

    id: str
    name: str = ""

    @classmethod
    def of(cls, user: Any) -> Self:
        return cls(f"user:{user.pk}", user.get_username())

    @classmethod
    def command(cls) -> Self:
        """Whoever runs this process, for a command given without an account."""
        return cls("command", getpass.getuser())

    @property
    def is_person(self) -> bool:
        return self.id.startswith("user:")

    def __str__(self) -> str:
        return self.name or self.id


WORKER = Actor("worker")
SWEEPER = Actor("sweeper")
POLICY = Actor("policy")
PROGRAM = Actor("program")
