"""The reference pages list what the code has: no more, and no less."""

import inspect
import re
from importlib import import_module

import pytest

import vidima
from tests import harness
from tests.docs.pages import NAMES, Page
from tests.installation import CHECKOUT
from tests.releases import surface
from workflow.config import Config
from workflow.machine.enums import Status
from workflow.serializers import details, summary

REFERENCE = Page("reference")


def spans(text):
    return re.findall(r"`([^`]+)`", text)


def first_column(page, heading):
    return [span for row in page.rows(heading) for span in spans(row[0])]


def name_in(call):
    return call.partition("(")[0]


def test_every_public_name_is_listed():
    public = [name for names in surface.public_names().values() for name in names]
    assert sorted(map(name_in, first_column(REFERENCE, "Name"))) == sorted(public)


def test_every_method_of_a_flow_is_listed():
    listed = {name_in(call) for call in first_column(REFERENCE, "Method of a flow")}
    assert listed == {f"flow.{name}" for name in surface.flow_methods()}


def test_the_parameters_shown_are_real():
    public = {name: getattr(import_module(at), name) for at, names in surface.public_names().items() for name in names}
    public |= {f"flow.{name}": getattr(vidima.Flow, name) for name in surface.flow_methods()}
    for call in first_column(REFERENCE, "(?:Name|Method of a flow)"):
        if shown := re.findall(r"[(,] ?\**(\w+)", call):
            assert set(shown) <= set(inspect.signature(public[name_in(call)]).parameters), call


def test_the_members_of_a_context_are_real():
    real = {f"ctx.{name}" for name in (*vars(vidima.Context), *vidima.Context.__annotations__)}
    assert set(map(name_in, first_column(REFERENCE, "Member"))) <= real


def test_every_status_is_listed():
    assert set(first_column(REFERENCE, "Status")) == set(Status)


def test_every_file_that_declares_a_format_is_listed_with_its_version():
    declaration = re.compile(r'(?:^[A-Z]+_FORMAT = |^ +format: Literal\[|"format": )(\d+)', re.MULTILINE)
    sources = (
        file for app in surface.APPS for file in (CHECKOUT / app).rglob("*.py") if "migrations" not in file.parts
    )
    declared = {
        (str(file.relative_to(CHECKOUT)), version)
        for file in sources
        for version in declaration.findall(re.sub("#.*", "", file.read_text()))
    }
    listed = {(spans(row[3])[0], row[1].partition(",")[0]) for row in REFERENCE.rows("Format")}
    assert declared and declared - listed == set()


def test_every_command_is_listed_with_its_options():
    rows = Page("commands").rows("Command")
    listed = {re.match(r"`([a-z ]+)", row[0])[1].strip(): set(spans(row[1])) for row in rows}
    assert listed == surface.commands()


@pytest.mark.parametrize("name", NAMES)
def test_the_commands_that_a_page_shows_are_real(name):
    page, commands = Page(name), surface.commands()
    shown = [*page.spans, *(block.code for block in page.blocks if block.language in ("sh", "console"))]
    for line in re.findall(r"(?<![\w/.-])vidima [a-z][^#|\n]*", "\n".join(shown)):
        if any(words.startswith(f"{line.strip()} ") for words in commands):
            continue  # a group, by itself
        words = next((words for words in commands if f"{line} ".startswith(f"{words} ")), None)
        assert words and set(re.findall(r"--[a-z-]+", line)) <= {"--help", *commands[words]}, line


def test_every_setting_is_listed_and_explained():
    page = Page("settings")
    assert sorted(first_column(page, "Variable")) == sorted(surface.settings())
    assert [row[0] for row in page.rows("Variable") if not (row[1] and row[2])] == []


def test_the_numbers_shown_as_defaults_are_the_engines():
    defaults = {f"`VIDIMA_{name.upper()}`": field.default for name, field in Config.model_fields.items()}
    numbers = {name: f"{value:,}" for name, value in defaults.items() if type(value) in (int, float)}
    assert {row[0]: row[1] for row in Page("settings").rows("Variable") if row[0] in numbers} == numbers
    assert {row[2]: row[1] for row in Page("guarantees").rows("Limit")}.items() <= numbers.items()


def test_the_keys_of_a_thread_are_listed(db):
    class Idle(vidima.State):
        reply: vidima.Append[str]

    flow = vidima.Flow("idle", Idle)
    reply = flow.wait("reply", into=Idle.reply)

    @flow.pure()
    def idle(state, ctx):
        return vidima.Patch()

    flow.chain(vidima.START, idle, reply, vidima.END)
    row = harness.run(flow).row
    real = {"summary": summary(row), "step": details(row)["steps"][0], "cost": summary(row)["cost"]}
    second = harness.start(flow)
    for value in ("taken", "left over"):
        vidima.send(str(second.id), "reply", value)
    harness.work()
    real["unread value"] = details(second.row)["unread"][0]
    assert {name: set(spans(keys)) for name, keys in REFERENCE.rows("Object")} == {n: set(real[n]) for n in real}
