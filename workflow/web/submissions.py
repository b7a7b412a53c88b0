"""The guard against sending a form twice, which `requires` puts around every page.

Django masks the CSRF token anew for each page that it draws, so equal posts come from one drawing of one form. The
first is run. If it acts, the others get its redirect and its messages. `vidima.js` holds back most repeats.
"""

import json
import time
from base64 import urlsafe_b64encode
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from cryptography.fernet import Fernet
from django.contrib import messages
from django.http import HttpRequest, HttpResponse, HttpResponseBase, HttpResponseRedirect
from django.middleware.csrf import CSRF_TOKEN_LENGTH
from django.shortcuts import render
from django.utils.crypto import salted_hmac
from django_htmx.middleware import HtmxDetails

from workflow.models.operations import Submission
from workflow.store import clock

KEPT_FOR = timedelta(hours=1)
WAIT_SECONDS = 30
_POLL_SECONDS = 0.1


def once(request: HttpRequest, view: Callable[[], HttpResponseBase]) -> HttpResponseBase:
    """A view that has acted must redirect, or use `shown_once`. After any other response the form can be sent again."""
    is_form = request.method == "POST" and len(request.POST.get("csrfmiddlewaretoken", "")) == CSRF_TOKEN_LENGTH
    if not is_form or HtmxDetails(request):  # htmx sends one form many times on purpose
        return view()
    digest = _hash(request, "digest").hex()
    # A redirect or a message may hold content. Only someone who has the form can read the stored copy.
    cipher = Fernet(urlsafe_b64encode(_hash(request, "key")))
    deadline = time.monotonic() + WAIT_SECONDS
    while True:
        submission, is_first = Submission.objects.get_or_create(digest=digest, defaults={"sent_at": clock.now()})
        if is_first:
            return _run(request, view, submission, cipher)
        if submission.answer:
            return _repeat(request, **json.loads(cipher.decrypt(submission.answer)))
        if time.monotonic() > deadline:
            return render(request, "vidima/sent_already.html", status=409)
        time.sleep(_POLL_SECONDS)


def shown_once(response: HttpResponse, *, then: str) -> HttpResponse:
    """Mark a page that shows a new secret. A repeat of its form makes no other, and leads to the URL `then`."""
    vars(response)["vidima_then"] = then
    return response


def _hash(request: HttpRequest, purpose: str) -> bytes:
    files = [(name, file.name, file.size) for name, chosen in request.FILES.lists() for file in chosen]
    form = json.dumps([str(request.user.pk), request.get_full_path(), list(request.POST.lists()), files])
    return salted_hmac(f"{__name__}.{purpose}", form, algorithm="sha256").digest()


def _run(
    request: HttpRequest, view: Callable[[], HttpResponseBase], submission: Submission, cipher: Fernet
) -> HttpResponseBase:
    answer = None
    try:
        response = view()
        answer = _answer(request, response)
    finally:
        row = Submission.objects.filter(pk=submission.pk)
        if answer:
            row.update(answer=cipher.encrypt(json.dumps(answer).encode()).decode())
            Submission.objects.filter(sent_at__lt=clock.now() - KEPT_FOR).delete()
        else:
            row.delete()
    return response


def _answer(request: HttpRequest, response: HttpResponseBase) -> dict[str, Any] | None:
    if then := vars(response).get("vidima_then"):
        notice = "That form had already been sent, and its secret is shown only once. If you missed it, replace it."
        return {"url": then, "notices": [(messages.WARNING, notice)]}
    if not isinstance(response, HttpResponseRedirect):
        return None
    return {"url": response.url, "notices": _notices(request)}


def _notices(request: HttpRequest) -> list[tuple[int, str]]:
    storage: Any = messages.get_messages(request)
    notices = [(each.level, str(each)) for each in storage]
    storage.used = False  # or reading them would remove them
    return notices


def _repeat(request: HttpRequest, url: str, notices: list[tuple[int, str]]) -> HttpResponse:
    """A browser that sends a form again drops the first response, with the cookie that holds its messages."""
    waiting = _notices(request)
    for level, text in notices:
        if (level, text) not in waiting:
            messages.add_message(request, level, text)
    return HttpResponseRedirect(url)
