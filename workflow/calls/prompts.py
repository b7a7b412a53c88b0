from collections.abc import Mapping

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment
from pydantic_core import to_json

from workflow.calls.messages import Message
from workflow.errors import Fatal, FlowError
from workflow.signing.canonical import sha256

_JINJA = ImmutableSandboxedEnvironment(undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True)


class Prompt:
    """A Jinja template, with another for any system instructions.

    Their digest is recorded beside `version`, so an edit without a new version shows.
    """

    def __init__(self, name: str, template: str, *, version: str, system: str | None = None) -> None:
        self.name = name
        self.template = template
        self.system = system
        self.version = str(version)
        self.digest = sha256(template.encode() if system is None else to_json([system, template]))[:32]
        try:
            self._compiled = _JINJA.from_string(template)
            self._compiled_system = _JINJA.from_string(system) if system else None
        except jinja2.TemplateSyntaxError as error:
            raise FlowError(f"Prompt {name}, line {error.lineno}: {error.message}") from None

    def render(self, values: Mapping[str, object]) -> str:
        return self._rendered(self._compiled, values)

    def instructions(self, values: Mapping[str, object]) -> tuple[Message, ...]:
        """The system message, if there is one."""
        text = self._rendered(self._compiled_system, values) if self._compiled_system else ""
        return (Message(role="system", text=text),) if text else ()

    def _rendered(self, template: jinja2.Template, values: Mapping[str, object]) -> str:
        try:
            return template.render(values).encode().decode()
        except (jinja2.TemplateError, UnicodeError) as error:
            raise Fatal(f"the prompt {self.name} could not be rendered: {error}") from None
