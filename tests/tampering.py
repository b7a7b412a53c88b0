from contextlib import contextmanager

from django.db import transaction

from workflow.machine.chain import event_hash
from workflow.models import Event, Thread


@contextmanager
def tampering(connection):
    """Act as the database's owner, who can step around any trigger that guards a table."""
    with transaction.atomic(), connection.cursor() as cursor:
        if connection.vendor == "postgresql":
            cursor.execute("SET LOCAL session_replication_role = replica")
            yield
            cursor.execute("SET LOCAL session_replication_role = DEFAULT")
            return
        triggers = cursor.execute("SELECT name, sql FROM sqlite_master WHERE type = 'trigger'").fetchall()
        for name, _ in triggers:
            cursor.execute(f'DROP TRIGGER "{name}"')
        yield
        for _, sql in triggers:
            cursor.execute(sql)


def rehash(chain):
    """Make a thread's hashes, and the head on its row, fit its events as they now are. It needs no key."""
    head = ""
    for event in Event.objects.filter(chain=chain).order_by("seq").values():
        del event["hash"]
        head = event_hash(**event, previous=head)
        Event.objects.filter(chain=chain, seq=event["seq"]).update(hash=head)
        Thread.objects.filter(id=chain).update(seq=event["seq"], head=head)
