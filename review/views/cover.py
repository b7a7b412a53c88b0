"""Being away with a cover, and the admins' list of requests that nobody can approve."""

from datetime import datetime, time
from typing import Any

from django import forms
from django.contrib import messages
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.utils import timezone
from django.views.decorators.http import require_http_methods, require_safe

from review import claims
from review.accounts.actions import colleagues_of, named
from review.approvers import Roster, approvals_needed
from review.models import Absence, ReviewRequest
from review.permissions import requires_reviewer
from workflow.errors import Refused
from workflow.machine.enums import Actor
from workflow.web.pagination import paginate
from workflow.web.permissions import ADMIN, person_in, requires

_PEOPLE_SHOWN = 8


class AbsenceForm(forms.Form):
    back_on = forms.DateField(widget=forms.DateInput({"type": "date"}, format="%Y-%m-%d"))
    cover: Any = forms.ModelChoiceField(
        None,
        required=False,
        empty_label="Nobody",
        help_text="Gets the claimed requests that they can approve in their own name. The rest return to the queue.",
    )

    def __init__(self, person: Any, absence: Absence | None, data: Any) -> None:
        initial = {"back_on": timezone.localdate(absence.until), "cover": absence.cover_id} if absence else {}
        super().__init__(data, initial=initial, label_suffix="")
        cover: Any = self.fields["cover"]
        cover.queryset = colleagues_of(person)
        self.fields["back_on"].help_text = f"It ends when that day starts, in {timezone.get_current_timezone()}."


@requires_reviewer
@require_http_methods(["GET", "HEAD", "POST"])
def away(request: HttpRequest) -> HttpResponse:
    return _absence_page(request, person_in(request))


@requires(ADMIN, site_wide=True)
@require_http_methods(["GET", "HEAD", "POST"])
def away_for(request: HttpRequest, username: str) -> HttpResponse:
    """For someone who could not say so themselves."""
    if (person := named(username)) is None:
        raise Http404
    return _absence_page(request, person)


def _absence_page(request: HttpRequest, person: Any) -> HttpResponse:
    by = Actor.of(request.user)
    if "back" in request.POST:
        claims.come_back(person, by=by)
        messages.success(request, f"{person.get_username()} is back.")
        return redirect(request.path)
    absence = Absence.objects.current().filter(user=person.pk).first()
    form = AbsenceForm(person, absence, request.POST if request.method == "POST" else None)
    if form.is_valid():
        until = datetime.combine(form.cleaned_data["back_on"], time(), timezone.get_current_timezone())
        try:
            claims.go_away(person, until=until, cover=form.cleaned_data["cover"], by=by)
            return redirect(request.path)
        except Refused as refusal:
            form.add_error(None, str(refusal))
    context = {"person": person, "absence": absence, "form": form}
    return render(request, "vidima/review/away.html", context, status=422 if form.errors else 200)


def count_unapprovable(request: HttpRequest) -> int:
    return ReviewRequest.objects.unapprovable().count()


@requires(ADMIN)
@require_safe
def unapprovable(request: HttpRequest) -> HttpResponse:
    found = ReviewRequest.objects.unapprovable().select_related("thread").defer("search_text")
    page, roster = paginate(request, found, ["unapprovable_since", "id"]), Roster()
    rows = []
    for review in page.rows:
        people, obstacle = list(roster.holders(review.role, review.flow).values()), roster.obstacles(review)
        shown = [(person.get_username(), obstacle(person)) for person in people[:_PEOPLE_SHOWN]]
        rows.append((review, approvals_needed(review), shown, len(people) - len(shown)))
    return render(request, "vidima/review/unapprovable.html", {"page": page, "rows": rows})
