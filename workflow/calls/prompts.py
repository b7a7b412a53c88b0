from collections.abc import Mapping

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from workflow.errors import Fatal, FlowError
from workflow.signing.canonical import sha256

_JINJA = ImmutableSandboxedEnvironment(undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True)


class Prompt:
    """A Jinja template. Its digest is recorded beside `version`, so an edit without a new version shows."""

    def __init__(self, name: str, template: str, *, version: str) -> None:
        self.name, self.template, self.version = name, template, str(version)
        self.digest = sha256(template.encode())[:32]
        try:
            self._compiled = _JINJA.from_string(template)
        except jinja2.TemplateSyntaxError as error:
            raise FlowError(f"Prompt {name}, line {error.lineno}: {error.message}") from None

    def render(self, values: Mapping[str, object]) -> str:
        try:
            return self._compiled.render(values)
        except jinja2.TemplateError as error:
            raise Fatal(f"the prompt {self.name} could not be rendered: {error}") from None
