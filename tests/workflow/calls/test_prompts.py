"""What a template writes for each kind of value."""

from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from enum import Enum

import pytest
from pydantic import BaseModel, Field

from audit.replay import replay, transcript_of
from tests.harness import run
from tests.workflow.calls.flows import flow_of
from vidima import Fatal, Prompt
from workflow.calls import rendering

pytestmark = pytest.mark.sqlite


class Size(Enum):
    LARGE = "large"


class Line(BaseModel):
    what: str = "bolt"
    usd: Decimal = Decimal("12.50")
    token: str = Field("secret", repr=False)


@dataclass
class Box:
    size: Size
    due: date | None


LINE = '{"what": "bolt", "usd": "12.50"}'


def render(template, value):
    return Prompt("p", template, version="1").render({"x": value})


@pytest.mark.parametrize(
    ("template", "value", "text"),
    [
        ("{{ x.items }} {{ x.values.keys }}", {"items": ["bolt"], "values": {"keys": 2}}, "['bolt'] 2"),
        ("{% for name, n in x.items() %}{{ name }}={{ n }}{% endfor %}", {"items": 1}, "items=1"),
        ("[{{ x }}] [{{ 'a' ~ x }}] [{{ x | upper }}] [{{ [x, 1] | join('-') }}]", None, "[] [a] [] [-1]"),
        ("{{ x }}", Line(), LINE),
        ("{{ x | join('; ') }} {{ x | join(attribute='usd') }}", [Line()], f"{LINE} 12.50"),
        ("{{ x }}", {"total": Decimal("1.10"), "note": None}, '{"total": "1.10", "note": null}'),
        ("{{ x }} {{ x.size }}", Box(Size.LARGE, date(2026, 1, 2)), '{"size": "large", "due": "2026-01-02"} large'),
        ("{{ x | tojson }}", [Line(), Decimal("0.1")], '[{"usd": "12.50", "what": "bolt"}, "0.1"]'),
        ("{{ x | map(attribute='what') }}", [Line()], "['bolt']"),
        ("{{ x }}", {"c", "a", "b"}, '["a", "b", "c"]'),
        (
            "{{ x[0] }} {{ x[1] }} {{ x[2] }} {{ x[3] }}",
            [Decimal("2.50"), date(2026, 1, 2), True, 1.5],
            "2.50 2026-01-02 True 1.5",
        ),
    ],
)
def test_data_is_written_as_text_or_json(template, value, text):
    assert render(template, value) == text


@pytest.mark.parametrize(
    ("template", "value", "fault"),
    [
        ("{{ x.items }}", {}, "function `items`"),
        ("{{ 'Dear ' ~ x.title }}", "uma", "function `title`"),
        ("{{ x.model_dump_json }}", Line(), "function `model_dump_json`"),
        ("{{ x }}", object(), "has no text"),
        ("{{ x | tojson }}", [object()], "has no text"),
        ("{{ x }}", b"%PDF", "attachment"),
        ("{{ [y] }}", 1, "'y' is undefined"),
        ("{{ y | tojson }}", 1, "'y' is undefined"),
    ],
)
def test_pythons_internals_are_refused(template, value, fault):
    with pytest.raises(Fatal, match=fault):
        render(template, value)


def test_a_thread_replays_with_the_text_that_version_0_1_sent(db, server, monkeypatch):
    def asking():
        prompt = Prompt("p", "{{ note }} {{ line }}", version="1")
        return flow_of(lambda ctx: ctx.ask(prompt, {"note": None, "line": Line()}))

    with monkeypatch.context() as then:
        then.setattr(rendering, "compiled", rendering.compiled_as_in_0_1)
        thread = run(asking())
    assert "None what='bolt'" in server.seen[0].text
    assert replay(transcript_of(thread.id), asking()).difference is None
