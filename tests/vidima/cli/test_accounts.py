import getpass

import pytest
from django.contrib.auth.models import User
from django.core.management import CommandError, call_command

from vidima.examples.demo import demo_accounts
from workflow.models import Event
from workflow.signing.keys import keyring
from workflow.web.permissions import roles_of

PASSWORD = " a long passphrase "


def add(vidima, name, *roles, password=PASSWORD):
    return vidima(
        "user", "add", name, *(f"--role={role}" for role in roles), "--password-stdin", input=password + "\r\n"
    )


def test_an_account_gets_its_roles_and_password_and_is_on_record(vidima):
    result = add(vidima, "ada", "Reviewer", "treasurer")
    ada, event = User.objects.get(), Event.objects.get()
    assert roles_of(ada) == {"reviewer", "treasurer"}
    assert ada.check_password(PASSWORD)
    assert "treasurer is none of" in result.stderr
    assert (event.kind, event.actor_name, event.data["account"]) == (
        "account.added",
        getpass.getuser(),
        f"user:{ada.pk}",
    )


@pytest.mark.parametrize(
    ("name", "role", "password", "message"),
    [
        ("ADA", "admin", PASSWORD, "already an account"),
        ("ben", "admin", "", "too short"),
        ("ben smith", "admin", PASSWORD, "valid username"),
        ("ben", "", PASSWORD, "blank"),
    ],
)
def test_a_bad_account_is_refused(vidima, name, role, password, message):
    add(vidima, "ada", "reviewer")
    result = add(vidima, name, role, password=password)
    assert (result.exit_code, User.objects.count()) == (1, 1)
    assert message in result.stderr


def test_the_demo_renews_its_own_passwords_and_nobody_elses(vidima):
    add(vidima, "admin", "admin")
    first, second = demo_accounts(), demo_accounts()
    names = ["operator", "reviewer", "auditor", "demo_admin", "engineering", "facilities"]
    assert [account.username for account in second] == names
    assert not {account.password for account in first} & {account.password for account in second}
    assert all(User.objects.get(username=name).check_password(password) for _, name, password in second)
    assert User.objects.get(username="admin").check_password(PASSWORD)


def test_commands_run_through_django_too(vidima, capsys):
    call_command("vidima", "key", "show")
    assert capsys.readouterr().out == keyring().public_pem()
    with pytest.raises(CommandError, match="no flow called"):
        call_command("vidima", "start", "nothing", "--input", "{}")
