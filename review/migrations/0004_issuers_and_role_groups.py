import hashlib
import json
import logging
import os
from typing import Any

from django.conf import settings
from django.db import migrations

logger = logging.getLogger("vidima.upgrade")

# A host site may have django-allauth too, with accounts that are not Vidima's.
HAS_SIGN_ON = getattr(settings, "SOCIALACCOUNT_ADAPTER", "") == "review.accounts.adapter.GroupsAsRoles"


def key_accounts_by_issuer(apps: Any, schema_editor: Any) -> None:
    """The issuer is the one in the ID token of each account's last sign-in."""
    if not HAS_SIGN_ON:
        return
    alias = schema_editor.connection.alias
    for account in apps.get_model("socialaccount.SocialAccount").objects.using(alias).filter(provider="sso"):
        issuer = account.extra_data.get("id_token", {}).get("iss") or os.environ.get("VIDIMA_OIDC_URL", "")
        identities = apps.get_model("vidima_review.Identity").objects.using(alias)
        identities.create(user_id=account.user_id, issuer=issuer, subject=account.uid)
        account.uid = hashlib.sha256(json.dumps([issuer.rstrip("/"), account.uid]).encode()).hexdigest()
        account.save(update_fields=["uid"])


def move_roles_to_prefixed_groups(apps: Any, schema_editor: Any) -> None:
    """In a host site, for each role that the record shows was given, and that the person still has."""

    def rows(model: str) -> Any:
        return apps.get_model(model)._base_manager.using(schema_editor.connection.alias)

    prefix = getattr(settings, "VIDIMA_GROUP_PREFIX", "vidima:")
    if not prefix or not rows("vidima_workflow.Event").exists():
        return
    events = rows("vidima_workflow.Event").filter(kind__in=["account.added", "account.roles_changed"]).order_by("seq")
    given = {data["account"].removeprefix("user:"): data["roles"] for data in events.values_list("data", flat=True)}
    for user in rows(settings.AUTH_USER_MODEL).filter(pk__in=given):
        for group in user.groups.filter(name__in=given[str(user.pk)]):
            user.groups.add(rows("auth.Group").get_or_create(name=prefix + group.name)[0])

    gate_roles = rows("vidima_review.Request").values_list("role", flat=True).distinct()
    for role in sorted({"operator", "reviewer", "auditor", "metadata_auditor", "admin", *gate_roles}):
        members = rows(settings.AUTH_USER_MODEL).filter(groups__name=role)
        if left_out := members.exclude(groups__name=prefix + role).count():
            logger.warning(
                "Members of the group %s who no longer have the role: %d. "
                "If they should, run `manage.py vidima user adopt %s`.",
                *(role, left_out, role),
            )


class Migration(migrations.Migration):
    dependencies = [
        ("vidima_review", "0003_identity"),
        ("auth", "0012_alter_user_first_name_max_length"),
        *([("socialaccount", "0006_alter_socialaccount_extra_data")] if HAS_SIGN_ON else []),
    ]

    operations = [migrations.RunPython(key_accounts_by_issuer), migrations.RunPython(move_roles_to_prefixed_groups)]
