from typing import Any

import django.db.models.deletion
from django.conf import settings
from django.db import migrations, models


def end_earlier_sign_ins(apps: Any, schema_editor: Any) -> None:
    """Of accounts that were closed before this table existed, whether or not they have been reopened."""

    def rows(model: str) -> Any:
        return apps.get_model(model)._base_manager.using(schema_editor.connection.alias)

    closings = rows("vidima_workflow.Event").filter(kind="account.closed").order_by("seq").values_list("data", "at")
    closed_at = {data["account"].removeprefix("user:"): at for data, at in closings}
    for user in rows(settings.AUTH_USER_MODEL).filter(pk__in=closed_at):
        at = closed_at[str(user.pk)]
        rows("vidima_review.Closure").create(user=user, is_closed=not user.is_active, ended_at=at)
        rows("vidima.Token").filter(user=user, created_at__lte=at, revoked_at=None).update(revoked_at=at)


class Migration(migrations.Migration):
    dependencies = [
        ("vidima", "0001_initial"),
        ("vidima_review", "0001_initial"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name="Closure",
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
                ("is_closed", models.BooleanField()),
                ("ended_at", models.DateTimeField()),
            ],
        ),
        migrations.RunPython(end_earlier_sign_ins, migrations.RunPython.noop),
    ]
