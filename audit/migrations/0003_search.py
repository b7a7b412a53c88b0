from typing import Any

from django.db import migrations, models

import workflow.models.fields

ENTRIES, TERMS = "vidima_audit_searchentry", "vidima_audit_searchterms"
ADD = f"INSERT INTO {TERMS} (rowid, tokens) VALUES (new.id, new.tokens);"
REMOVE = f"INSERT INTO {TERMS} ({TERMS}, rowid, tokens) VALUES ('delete', old.id, old.tokens);"
INDEX = {
    "postgresql": [f"CREATE INDEX vidima_search_tokens ON {ENTRIES} USING gin (tokens)"],
    "sqlite": [
        f"CREATE VIRTUAL TABLE {TERMS} USING fts5"
        f"(tokens, content={ENTRIES}, content_rowid=id, tokenize=ascii, detail=none, columnsize=0)",
        f"CREATE TRIGGER vidima_search_insert AFTER INSERT ON {ENTRIES} BEGIN {ADD} END",
        f"CREATE TRIGGER vidima_search_update AFTER UPDATE ON {ENTRIES} BEGIN {REMOVE} {ADD} END",
        f"CREATE TRIGGER vidima_search_delete AFTER DELETE ON {ENTRIES} BEGIN {REMOVE} END",
    ],
}


def create_index(_: Any, editor: Any) -> None:
    for statement in INDEX[editor.connection.vendor]:
        editor.execute(statement)


def drop_index(_: Any, editor: Any) -> None:
    editor.execute(f"DROP TABLE IF EXISTS {TERMS}")


class Migration(migrations.Migration):
    dependencies = [("vidima_audit", "0002_zeroed_free_space")]
    operations = [
        migrations.CreateModel(
            name="SearchEntry",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("thread_id", models.UUIDField(db_index=True)),
                ("seq", models.IntegerField()),
                ("tokens", workflow.models.fields.Tokens()),
            ],
        ),
        migrations.CreateModel(
            name="SearchProgress",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("leaves", models.BigIntegerField(default=0)),
                ("key_check", models.TextField()),
            ],
        ),
        migrations.RunPython(create_index, drop_index),
    ]
