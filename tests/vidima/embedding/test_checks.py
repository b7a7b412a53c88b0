import pytest
from django.db import connection

from vidima.checks import check_host_site


def ids():
    return [message.id for message in check_host_site()]


def test_the_standalone_site_lacks_nothing():
    assert ids() == []


@pytest.mark.parametrize(
    ("name", "value", "id"), [("USE_TZ", False, "E002"), ("VIDIMA_CELERY_APP", None, "E004"), ("TEMPLATES", [], "E007")]
)
def test_a_setting_that_vidima_needs_is_named(settings, name, value, id):
    setattr(settings, name, value)
    assert ids() == [f"vidima.{id}"]


@pytest.mark.sqlite
def test_sqlite_as_django_sets_it_up_is_refused(monkeypatch):
    monkeypatch.setitem(connection.settings_dict, "OPTIONS", {})
    assert ids() == ["vidima.E006"]
