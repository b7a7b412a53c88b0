"""A host site's own groups give no role, and Vidima's roles leave those groups alone."""

import pytest

from review.accounts import actions
from tests.vidima.api.callers import Caller
from tests.workflow.web.people import PASSWORD
from workflow.errors import Refused
from workflow.machine.enums import PROGRAM
from workflow.web.permissions import ROLES, roles_of


@pytest.fixture(autouse=True)
def _as_in_a_host_site(settings):
    del settings.VIDIMA_GROUP_PREFIX


def groups_of(user):
    return set(user.groups.values_list("name", flat=True))


def test_a_sites_own_groups_open_no_page_no_call_and_no_gate(transactional_db, person, client_of):
    hal, ada = person("hal", *ROLES, "finance"), person("ada", "vidima:admin", "vidima:finance")
    assert (roles_of(hal), roles_of(ada)) == (set(), {"admin", "finance"})
    assert [client_of(user).get("/webhooks/").status_code for user in (hal, ada)] == [403, 200]
    assert [Caller(user).get("threads").status_code for user in (hal, ada)] == [403, 200]
    assert list(actions.holding("finance")) == [ada]


def test_giving_and_taking_roles_changes_none_of_the_sites_own_groups(person):
    hal = person("hal", "admin", "staff", "vidima:operator")
    actions.set_roles(hal, ["reviewer"], by=PROGRAM)
    assert groups_of(hal) == {"admin", "staff", "vidima:reviewer"}
    assert groups_of(actions.add_account("ada", PASSWORD, ["admin"], by=PROGRAM)) == {"vidima:admin"}


def test_adopting_a_group_takes_in_its_present_members_alone(person):
    rita = person("rita", "finance", "vidima:auditor")
    actions.adopt_group("finance", by=PROGRAM)
    assert (roles_of(rita), roles_of(person("later", "finance"))) == ({"finance", "auditor"}, set())
    with pytest.raises(Refused, match="no group named finanse"):
        actions.adopt_group("finanse", by=PROGRAM)
