"""Start and send keys get a keyed hash, and threads get their outcome. A keyed hash cannot be undone."""

import hashlib
import hmac
from collections.abc import Iterator
from typing import Any

from django.db import migrations, models

import workflow.models.fields
from workflow.signing.keys import hashing_secret

ROWS_AT_ONCE = 500
HELD_VERSION = 2


def keyed_hash(secret: bytes, text: str) -> str:
    return hmac.digest(secret, text.encode(), "sha256").hex()


def hash_keys(apps: Any, schema_editor: Any) -> None:
    def rows(name: str) -> Any:
        return apps.get_model("vidima_workflow", name).objects.using(schema_editor.connection.alias)

    columns = {"Thread": "key_digest", "Delivery": "key_digest", "Batch": "digest", "BatchRow": "held"}
    keyed = {name: rows(name).filter(**{f"{column}__isnull": False}) for name, column in columns.items()}
    if not any(each.exists() for each in keyed.values()):
        return  # as in a new installation, which has no secret yet
    secret = hashing_secret()
    rows("KeyCheck").create(value=keyed_hash(secret, "check"))
    for name, column in columns.items():
        for pk, old in _each(keyed[name], column):
            new = _held(old, secret) if column == "held" else keyed_hash(secret, old)
            rows(name).filter(pk=pk).update(**{column: new})


def _held(old: dict[str, Any], secret: bytes) -> dict[str, Any]:
    keys = [keyed_hash(secret, hashlib.sha256(old["key"].encode()).hexdigest())] if old["key"] else []
    return {"format": HELD_VERSION, "keys": keys, "values": old["values"]}


def _each(rows: Any, column: str) -> Iterator[tuple[Any, Any]]:
    """In pages, since SQLite does not say what an open cursor sees of changes to its table."""
    remaining = rows = rows.order_by("pk").values_list("pk", column)
    while page := list(remaining[:ROWS_AT_ONCE]):
        yield from page
        remaining = rows.filter(pk__gt=page[-1][0])


def fill_in_outcomes(apps: Any, schema_editor: Any) -> None:
    database = schema_editor.connection.alias
    threads = apps.get_model("vidima_workflow", "Thread").objects.using(database)
    events = apps.get_model("vidima_workflow", "Event").objects.using(database)
    of_gates = events.filter(kind__in=["gate.opened", "gate.decided"])
    later = of_gates.filter(chain=models.OuterRef("chain"), seq__gt=models.OuterRef("seq"))
    last = of_gates.filter(~models.Exists(later), kind="gate.decided")
    for chain, data in last.values_list("chain", "data").iterator():
        if data["outcome"] in ("approved", "rejected", "expired"):
            threads.filter(id=chain).update(outcome=data["outcome"])


class Migration(migrations.Migration):
    dependencies = [
        ("vidima_workflow", "0002_definition_layouts"),
    ]

    operations = [
        migrations.CreateModel(
            name="KeyCheck",
            fields=[
                ("id", models.IntegerField(default=1, primary_key=True, serialize=False)),
                ("value", models.CharField(max_length=64)),
            ],
        ),
        migrations.RemoveConstraint(model_name="thread", name="vidima_one_thread_per_key"),
        migrations.AddField(model_name="thread", name="key_rank", field=models.IntegerField(default=0)),
        migrations.AddField(
            model_name="thread", name="input_digests", field=workflow.models.fields.JSONText(null=True)
        ),
        migrations.AddField(model_name="thread", name="outcome", field=models.TextField(null=True)),
        migrations.AddField(
            model_name="delivery", name="value_digests", field=workflow.models.fields.JSONText(null=True)
        ),
        migrations.AddConstraint(
            model_name="thread",
            constraint=models.UniqueConstraint(
                condition=models.Q(("key_digest__isnull", False)),
                fields=("flow", "key_digest", "key_rank"),
                name="vidima_one_thread_per_key",
            ),
        ),
        migrations.RunPython(hash_keys),
        migrations.RunPython(fill_in_outcomes),
    ]
