"""People make and revoke their own tokens. Admins see everyone's, and can revoke them."""

from datetime import timedelta
from uuid import UUID

from django import forms
from django.contrib import messages
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_http_methods, require_POST

from review.access import named_by_a_gate
from vidima.api.tokens import MAX_LABEL_LENGTH, make_token, revoke_token
from vidima.models import Token
from workflow.engine import clock
from workflow.errors import Refused
from workflow.rules.actors import Actor
from workflow.web.paging import paginate
from workflow.web.roles import ADMIN, ROLES, has_role, person_in, requires

requires_any_role = requires(*ROLES, also=named_by_a_gate)


class TokenForm(forms.Form):
    label = forms.CharField(max_length=MAX_LABEL_LENGTH, help_text="What will use it.")
    lifetime = forms.TypedChoiceField(
        label="Expires",
        choices=[(7, "In 7 days"), (30, "In 30 days"), (90, "In 90 days"), (365, "In a year"), (0, "Never")],
        coerce=lambda days: timedelta(days=int(days)),
        initial=90,
    )


@requires_any_role
@require_http_methods(["GET", "HEAD", "POST"])
def tokens(request: HttpRequest) -> HttpResponse:
    form = TokenForm(request.POST if request.method == "POST" else None)
    made = None
    if form.is_valid():
        label = form.cleaned_data["label"]
        lifetime = form.cleaned_data["lifetime"] or None
        try:
            # Shown in this answer and not after a redirect, which would put the secret in a session or a cookie.
            made = make_token(request.user, by=Actor.of(request.user), label=label, lifetime=lifetime)
            form = TokenForm()
        except Refused as refusal:
            form.add_error("label", str(refusal))
    page = paginate(request, _visible_to(request), ["-created_at", "-id"])
    now = clock.now()
    context = {"form": form, "made": made, "page": page, "rows": [(row, row.standing(now)) for row in page.rows]}
    return render(request, "vidima/api/tokens.html", context, status=422 if form.errors else 200)


@requires_any_role
@require_POST
def revoke(request: HttpRequest, token_id: UUID) -> HttpResponse:
    try:
        revoke_token(get_object_or_404(_visible_to(request), id=token_id), by=Actor.of(request.user))
    except Refused as refusal:
        messages.warning(request, str(refusal))
    else:
        messages.success(request, "The token is revoked.")
    return redirect("vidima:tokens")


def _visible_to(request: HttpRequest) -> QuerySet[Token]:
    everyones = Token.objects.select_related("user")
    return everyones if has_role(request, ADMIN) else everyones.filter(user__pk=person_in(request).pk)
