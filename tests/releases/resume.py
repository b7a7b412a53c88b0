"""Upgrade a release's installation and finish its threads. It runs by itself, since a process has one database."""

import json
import sys
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory

from tests.releases.acts import approve, command, let_run_again


def holds(now, then):
    """A later release may add keys, and change none."""
    if isinstance(then, dict):
        return all(key in now and holds(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


def missing_columns():
    from django.apps import apps
    from django.db import connection

    with connection.cursor() as cursor:
        for model in apps.get_models():
            table = model._meta.db_table
            there = {column.name for column in connection.introspection.get_table_description(cursor, table)}
            yield from (
                f"{table}.{field.column}" for field in model._meta.local_concrete_fields if field.column not in there
            )


def resume(folder):
    def verifies(*arguments):
        return "verifies" in command("verify", *arguments, "--key", folder / "public.pem")

    def show(thread):
        return json.loads(command("show", thread["id"], "--json"))

    checkpoint = ["--checkpoint", folder / "log.checkpoint"]
    threads = json.loads((folder / "threads.json").read_text())
    assert verifies(folder / "bundle.zip")

    command("migrate")
    assert not (missing := list(missing_columns())), f"No migration adds {missing}."
    assert verifies(*checkpoint)
    for status, thread in threads.items():
        assert thread["status"] == status and holds(show(thread), thread), show(thread)

    if (folder / "orders.json").exists():
        from tests.releases import order_threads

        orders = json.loads((folder / "orders.json").read_text())
        assert verifies(folder / "orders.zip")
        for thread in orders["threads"].values():
            assert holds(show(thread), thread), show(thread)
        with TemporaryDirectory() as scratch:
            order_threads.check_stored(orders, Path(scratch))
        order_threads.finish(orders)

    approve(threads["waiting_for_human_review"]["id"])
    let_run_again(threads["waiting_for_reconciliation"]["id"])
    for thread in threads.values():
        now = show(thread)
        assert now["status"] == "completed" and now["state"]["receipt"].startswith("45.50 for reviewer"), now
        assert [step["node"] for step in now["steps"]].count("propose") == 1, now
        command("replay", thread["id"])

    command("checkpoint")
    assert verifies(*checkpoint)

    command("key", "rotate")
    with NamedTemporaryFile("w") as keys:
        print(command("key", "show"), file=keys, flush=True)
        assert "verifies" in command("verify", "--key", keys.name, *checkpoint)
        bundle = command("verify", folder / "bundle.zip", "--key", keys.name)
        assert "verifies" in bundle and ("but not report.html" in bundle) == (folder.name == "0.1")


if __name__ == "__main__":
    resume(Path(sys.argv[1]))
