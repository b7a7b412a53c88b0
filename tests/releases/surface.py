"""What programs and scripts can depend on: Python names, commands and settings."""

import inspect
import re
from importlib import import_module

import click

from tests.installation import CHECKOUT
from vidima.cli import main
from workflow.calls.providers import KEY_VARIABLES, URL_VARIABLES
from workflow.config import Config

MODULES = ("vidima", "vidima.testing", "vidima.evals", "vidima.signals")
APPS = ("vidima", "audit", "review", "workflow")


def public_names():
    return {module: list(import_module(module).__all__) for module in MODULES}


def flow_methods():
    """The parameters of each."""
    methods = inspect.getmembers(import_module("vidima").Flow, inspect.isfunction)
    return {name: list(inspect.signature(method).parameters)[1:] for name, method in methods if name[0] != "_"}


def commands(group=main, words="vidima"):
    """Each command's long options, by its words."""
    found, context = {}, click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        if isinstance(command, click.Group):
            found |= commands(command, f"{words} {name}")
        else:
            shown = (each for each in command.params if not getattr(each, "hidden", False))
            options = (option for each in shown for option in (*each.opts, *each.secondary_opts))
            found[f"{words} {name}"] = {option for option in options if option.startswith("--")}
    return found


def settings():
    """The engine's, the providers', and every other variable that the source reads by name."""
    source = "".join(file.read_text() for app in APPS for file in (CHECKOUT / app).rglob("*.py"))
    return {
        *(f"VIDIMA_{name.upper()}" for name in Config.model_fields),
        *(name for names in KEY_VARIABLES.values() for name in names),
        *URL_VARIABLES.values(),
        *re.findall(r'"((?:VIDIMA|OTEL)_[A-Z_]+)"', source),
        *re.findall(r'environ(?:\.get\(|\.setdefault\(|\[)"([A-Z_]+)"', source),
        *(f"VIDIMA_OIDC_{name}" for name in re.findall(r'\b_oidc_variable\("([A-Z_]+)"', source)),
    } - {"PATH"}


def lines():
    return sorted(
        [
            *(f"{module}.{name}" for module, names in public_names().items() for name in names),
            *(f"vidima.Flow.{method}({name})" for method, names in flow_methods().items() for name in names),
            *(f"{words} {option}".strip() for words, options in commands().items() for option in ("", *options)),
            *settings(),
        ]
    )
