"""The API's keys, which each account had for itself, join those of their threads' flows."""

import hmac
from typing import Any

from django.db import migrations

from workflow.errors import Refused
from workflow.signing.keys import hashing_secret, key_folder


def keyed_hash(secret: bytes, text: str) -> str:
    return hmac.digest(secret, text.encode(), "sha256").hex()


def move_keys(apps: Any, schema_editor: Any) -> None:
    database = schema_editor.connection.alias
    keys = apps.get_model("vidima", "StartKey").objects.using(database)
    threads = apps.get_model("vidima_workflow", "Thread").objects.using(database)
    if not keys.exists():
        return
    secret = hashing_secret()
    check = keyed_hash(secret, "check")
    checks = apps.get_model("vidima_workflow", "KeyCheck").objects.using(database)
    if checks.get_or_create(id=1, defaults={"value": check})[0].value != check:
        raise Refused(f"The keys in {key_folder()} are not those with which this upgrade began.")
    oldest_first = keys.order_by("thread__created_at").values_list("thread", "thread__flow", "key_digest")
    for thread_id, flow, old in oldest_first.iterator():
        digest = keyed_hash(secret, old)
        rank = threads.filter(flow=flow, key_digest=digest).count()
        threads.filter(id=thread_id).update(key_digest=digest, key_rank=rank)


class Migration(migrations.Migration):
    dependencies = [
        ("vidima", "0001_initial"),
        ("vidima_workflow", "0003_keys_and_outcome"),
    ]

    operations = [
        migrations.RunPython(move_keys, migrations.RunPython.noop),
        migrations.DeleteModel(name="StartKey"),
    ]
