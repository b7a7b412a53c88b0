"""Code for `installation.run_python`."""

APPROVE_ALL = """
from django.contrib.auth.models import Group, User
from review.actions import decide
from review.models import ReviewRequest

rita = User.objects.get_or_create(username="rita")[0]
rita.groups.add(Group.objects.get_or_create(name="reviewer")[0])
for request in ReviewRequest.objects.waiting():
    decide(request, by=rita, outcome="approved", manifest_digest=request.manifest_digest, authenticated="password")
"""

RUN_ALL_AGAIN = """
from django.contrib.auth.models import Group, User
from review.reconcile.actions import settle
from review.models import UnknownOutcome

ada = User.objects.get_or_create(username="ada")[0]
ada.groups.add(Group.objects.get_or_create(name="admin")[0])
for unknown in UnknownOutcome.objects.waiting():
    settle(unknown, by=ada, authenticated="password", answer="run_again", reason="Not in the ledger", acknowledged=True)
"""
