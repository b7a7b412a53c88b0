"""`{% load vidima %}`: the tags and filters that Vidima's pages share."""

from collections.abc import Mapping
from datetime import UTC, datetime
from itertools import islice

from django import template
from django.utils.html import format_html
from django.utils.safestring import SafeString

from workflow.machine.wording import sentence
from workflow.models import Thread
from workflow.text import dollars, duration, fact_values, label
from workflow.web import formatting, registry
from workflow.web.permissions import grants_in

_FACTS_LISTED = 4

register = template.Library()

register.filter("label", label)
register.filter("sentence", sentence)
register.filter("dollars", dollars)
register.filter("look", formatting.look_of)
register.filter("drawn", formatting.draw)
register.filter("key_label", formatting.key_label)
register.filter("raw_json", formatting.raw)


@register.filter
def marked(value: object) -> SafeString:
    """For any text that a person or a model may have written."""
    return format_html("<bdi>{}</bdi>", formatting.marked(str(value)))


@register.filter
def listed_facts(facts: Mapping[str, object]) -> list[tuple[str, str]]:
    return list(islice(fact_values(facts), _FACTS_LISTED))


@register.filter
def short_id(value: object) -> str:
    return str(value)[:8]


@register.filter
def grouped(number: int) -> str:
    return f"{number:,}"


@register.filter
def until(start: datetime | None, end: datetime | None) -> str:
    return duration(end - start) if start and end else ""


@register.simple_tag
def icon(name: str) -> SafeString:
    return format_html('<svg class="icon" aria-hidden="true"><use href="#icon-{}"/></svg>', name)


@register.simple_tag
def badge(status: str) -> SafeString:
    return _badge(formatting.look_of(status))


@register.simple_tag
def thread_badge(thread: Thread) -> SafeString:
    """Its status, and its outcome if it has ended with one."""
    look = formatting.look_of_thread(thread.status, thread.outcome)
    if not (thread.has_ended and thread.outcome) or look == formatting.look_of(thread.outcome):
        return _badge(look)
    return format_html('{} <span class="muted small">{}</span>', _badge(look), thread.outcome)


def _badge(look: formatting.Look) -> SafeString:
    return format_html('<span class="badge {}">{}{}</span>', look.tone, icon(look.icon), look.word)


@register.simple_tag
def when(moment: datetime | None, style: str = "local") -> str:
    """A time in UTC, which the browser rewrites in its own zone: in full, or as an age ("ago", "age", "for")."""
    if moment is None:
        return ""
    utc = moment.astimezone(UTC)
    stamp = utc.isoformat(timespec="seconds")
    return format_html('<time datetime="{}" data-style="{}">{}</time>', stamp, style, f"{utc:%d %b %Y, %H:%M} UTC")


@register.simple_tag(takes_context=True)
def navigation_links(context: template.RequestContext) -> list[registry.Link]:
    return registry.links_for(context.request)


@register.simple_tag(takes_context=True)
def search_box(context: template.RequestContext) -> registry.Search | None:
    return registry.search_for(context.request)


@register.simple_tag(takes_context=True)
def held_roles(context: template.RequestContext) -> list[str]:
    return sorted(grants_in(context.request).held)
