"""`/people/`: admins add accounts, give roles and reset second factors. A host site uses its own pages instead."""

from collections.abc import Mapping
from typing import Any

from django import forms
from django.contrib import messages
from django.contrib.auth import update_session_auth_hash
from django.contrib.auth.models import Group
from django.db import transaction
from django.db.models import Q
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import path
from django.views.decorators.http import require_http_methods, require_safe

from review.accounts import actions
from review.models import ReviewRequest
from review.permissions import gates_by_name
from workflow.errors import Refused
from workflow.machine.enums import Actor, one_line
from workflow.teams import EVERY_TEAM, NO_TEAM, grant, role_and_team
from workflow.web import registry
from workflow.web.forms.typed import SettingsForm
from workflow.web.pagination import paginate
from workflow.web.permissions import ADMIN, ROLES, grants_in, requires

_ROLE_DESCRIPTIONS = {
    "operator": "starts, cancels, retries and pauses threads",
    "reviewer": "decides requests",
    "auditor": "reads and verifies the record",
    "metadata_auditor": "reads and verifies the record, without its content",
    "admin": "reconciles, erases, raises budgets and manages people",
}
_WITHIN_A_TEAM = {"admin": "reconciles, erases and raises budgets"}


class PersonForm(SettingsForm):
    username = forms.CharField(max_length=150, widget=forms.TextInput({"autocomplete": "off"}))
    email = forms.EmailField(required=False, help_text="Where notices go. Without it they get none.")
    password = forms.CharField(strip=False, widget=forms.PasswordInput({"autocomplete": "new-password"}))
    roles = forms.MultipleChoiceField(required=False, widget=forms.CheckboxSelectMultiple)

    def __init__(self, request: HttpRequest, person: Any = None) -> None:
        held = [group.name for group in person.groups.all()] if person else []
        initial = {"email": actions.email_of(person), "roles": held} if person else {}
        super().__init__(request.POST if "save" in request.POST else None, initial=initial, label_suffix="")
        roles: Any = self.fields["roles"]
        roles.choices = _role_choices(grants_in(request).flow_teams)
        if person:
            del self.fields["username"]
            password = self.fields["password"]
            password.label, password.required = "New password", False
            password.help_text = "It signs them out, and revokes their API tokens."


def _role_choices(flow_teams: Mapping[str, str]) -> list[Any]:
    """On a site with teams, one group of choices for each team."""
    named = set(map(role_and_team, Group.objects.values_list("name", flat=True)))
    named |= {(gate.role, flow_teams[name.rpartition("/")[0]]) for name, gate in gates_by_name().items() if gate.role}
    computed = ReviewRequest.objects.waiting().values_list("role", "flow").distinct()
    named |= {(role, flow_teams.get(flow, NO_TEAM)) for role, flow in computed}

    def choices(team: str) -> list[tuple[str, str]]:
        own = {role for role, where in named if team in (where, EVERY_TEAM)}
        described = _ROLE_DESCRIPTIONS if team in (NO_TEAM, EVERY_TEAM) else _ROLE_DESCRIPTIONS | _WITHIN_A_TEAM
        names = {role: grant(role, team) for role in (*ROLES, *sorted(own - set(ROLES)))}
        return [
            (name, f"{name}: {described.get(role, 'decides at the gates that name it')}")
            for role, name in names.items()
        ]

    if not (teams := {*flow_teams.values(), *(team for _, team in named)} - {NO_TEAM}):
        return choices(NO_TEAM)
    each_team = [(f"In the team {team}", choices(team)) for team in sorted(teams - {EVERY_TEAM})]
    return [("For flows that have no team", choices(NO_TEAM)), *each_team, ("In every team", choices(EVERY_TEAM))]


@requires(ADMIN, site_wide=True)
@require_safe
def people(request: HttpRequest) -> HttpResponse:
    rows = actions.everyone().prefetch_related("groups", "authenticator_set")
    if query := one_line(request.GET.get("q", "")):
        found = Q(username__icontains=query) | Q(email__icontains=query) | Q(groups__name=query)
        in_team = Q(groups__name__startswith=f"{query}@") | Q(groups__name__endswith=f"@{query}")
        rows = rows.filter(found | in_team).distinct()
    return render(request, "vidima/people/list.html", {"page": paginate(request, rows, ["username", "id"])})


@requires(ADMIN, site_wide=True)
@require_http_methods(["GET", "HEAD", "POST"])
def add(request: HttpRequest) -> HttpResponse:
    form = PersonForm(request)
    if form.is_valid():
        given = form.cleaned_data
        by = Actor.of(request.user)
        try:
            actions.add_account(given["username"], given["password"], given["roles"], email=given["email"], by=by)
        except Refused as refusal:
            form.add_error(None, str(refusal))
        else:
            messages.success(request, f"Added {given['username']}.")
            return redirect("vidima_people:list")
    return render(request, "vidima/people/add.html", {"form": form}, status=422 if form.errors else 200)


@requires(ADMIN, site_wide=True)
@require_http_methods(["GET", "HEAD", "POST"])
def person(request: HttpRequest, key: int) -> HttpResponse:
    user = get_object_or_404(actions.everyone(), pk=key)
    refusal = ""
    form = PersonForm(request, user)
    if request.method == "POST" and not form.errors:
        try:
            messages.success(request, _change(request, user, form))
            return redirect("vidima_people:list")
        except Refused as refused:
            refusal = str(refused)
    kinds = [each.type for each in actions.authenticators_of(user)]
    context = {
        "person": user,
        "form": form,
        "refusal": refusal,
        "passkeys": kinds.count(actions.WEBAUTHN),
        "totp": actions.TOTP in kinds,
    }
    return render(request, "vidima/people/person.html", context, status=422 if refusal or form.errors else 200)


def _change(request: HttpRequest, user: Any, form: PersonForm) -> str:
    by = Actor.of(request.user)
    name = user.get_username()
    if "reset" in request.POST:
        actions.remove_authenticators(user, by=by)
        return f"{name} now has no passkey and no authenticator app."
    if "active" in request.POST:
        active = request.POST["active"] == "yes"
        actions.set_active(user, active, by=by)
        return f"The account of {name} is {'open' if active else 'closed'}."
    if not form.is_bound or not user.has_usable_password():
        raise Refused("Nothing was changed. With single sign-on, roles and address come from the provider.")
    with transaction.atomic():
        actions.change_roles(user, give=form.ticked("roles"), take=form.unticked("roles"), by=by)
        if "email" in form.changes:
            actions.set_email(user, form.changes["email"], by=by)
        if password := form.cleaned_data["password"]:
            actions.set_password(user, password, by=by)
    if password and user == request.user:
        update_session_auth_hash(request, user)
    return f"Saved {name}."


app_name = "vidima_people"

urlpatterns = [
    path("", people, name="list"),
    path("add/", add, name="add"),
    path("<int:key>/", person, name="person"),
]

registry.add(registry.Entry("People", "vidima_people:list", "person", order=70))
