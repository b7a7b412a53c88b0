"""What the pages about the record add to the sidebar and to a thread's page."""

from audit.records import panels
from workflow.web import navigation, slots


def install() -> None:
    navigation.add(navigation.Entry("Retention", "vidima_audit:retention", "clock", order=45))
    slots.thread_actions.add("vidima/audit/records/button.html", panels.button, order=80, content_free=True)
    slots.thread_panels.add("vidima/audit/records/notices.html", panels.notices, order=1, content_free=True)
    slots.gone_threads.add("vidima/audit/records/expired.html", panels.tombstone, content_free=True)
