"""Handing mail to the mail server, again and again until it takes it."""

import logging
from datetime import timedelta
from smtplib import SMTPRecipientsRefused

from django.core.mail import EmailMessage

from review.models import Mail
from review.notices.gathering import gather
from workflow.engine import clock

FIRST_PAUSE = timedelta(minutes=1)  # longer than one attempt can take
LONGEST_PAUSE = timedelta(minutes=15)
GIVE_UP_AFTER = timedelta(days=3)
_AT_ONCE = 200

logger = logging.getLogger("vidima.review")


def send_notices() -> None:
    gather()
    for mail in Mail.objects.filter(due_at__lte=clock.now()).order_by("due_at")[:_AT_ONCE]:
        # The next attempt is booked before this one, which keeps other sweepers off it and outlasts a crash.
        again_at = clock.now() + min(FIRST_PAUSE * (mail.attempts + 1), LONGEST_PAUSE)
        if Mail.objects.filter(id=mail.id, attempts=mail.attempts).update(attempts=mail.attempts + 1, due_at=again_at):
            _send(mail)


def _send(mail: Mail) -> None:
    headers = {"Message-ID": f"<{mail.id}@vidima>", "Auto-Submitted": "auto-generated"}
    try:
        EmailMessage(mail.subject, mail.body, to=[mail.address], headers=headers).send()
    except (OSError, ValueError) as error:
        final = _is_refused_for_good(error) or clock.now() - mail.created_at > GIVE_UP_AFTER
        then = "It is dropped" if final else "It will be tried again"
        logger.warning("Mail %s was not sent (%s). %s.", mail.id, type(error).__name__, then)
        if not final:
            return
    mail.delete()


def _is_refused_for_good(error: Exception) -> bool:
    return isinstance(error, SMTPRecipientsRefused) and all(code >= 500 for code, _ in error.recipients.values())
