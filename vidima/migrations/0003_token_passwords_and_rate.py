import hashlib
from typing import Any

import django.db.models.deletion
from django.conf import settings
from django.contrib.auth.hashers import is_password_usable
from django.db import migrations, models


def tie_tokens_to_passwords(apps: Any, schema_editor: Any) -> None:
    """A token that is older than a recorded reset of its account's password is revoked."""

    def rows(model: str) -> Any:
        return apps.get_model(model)._base_manager.using(schema_editor.connection.alias)

    resets = rows("vidima_workflow.Event").filter(kind="account.password_set").order_by("seq").values_list("data", "at")
    reset_at = {data["account"]: at for data, at in resets}
    for token in rows("vidima.Token").filter(revoked_at=None).select_related("user"):
        stored = token.user.password
        token.password_fingerprint = hashlib.sha256(stored.encode() if is_password_usable(stored) else b"").hexdigest()
        if (at := reset_at.get(f"user:{token.user_id}")) and token.created_at < at:
            token.revoked_at = at
        token.save(update_fields=["password_fingerprint", "revoked_at"])


class Migration(migrations.Migration):
    dependencies = [("vidima", "0002_start_keys"), ("vidima_workflow", "0001_initial")]

    operations = [
        migrations.CreateModel(
            name="RateBucket",
            fields=[
                (
                    "user",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="+",
                        serialize=False,
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
                ("full_at_nanos", models.BigIntegerField(default=0)),
            ],
        ),
        migrations.AddField(
            model_name="token",
            name="password_fingerprint",
            field=models.CharField(default="", max_length=64),
            preserve_default=False,
        ),
        migrations.RunPython(tie_tokens_to_passwords, migrations.RunPython.noop),
    ]
