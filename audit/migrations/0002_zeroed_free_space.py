from typing import Any

from django.db import migrations


def rewrite_file(_: Any, editor: Any) -> None:
    """Erasure relies on `secure_delete`, which may have been off when rows were changed or deleted until now."""
    if editor.connection.vendor == "sqlite":
        editor.execute("VACUUM")


class Migration(migrations.Migration):
    atomic = False  # VACUUM runs in no transaction
    dependencies = [("vidima_audit", "0001_initial")]
    operations = [migrations.RunPython(rewrite_file, migrations.RunPython.noop)]
