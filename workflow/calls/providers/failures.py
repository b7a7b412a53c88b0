"""What a failed request means: whether to try again, and whether it may have been billed."""

from pydantic_ai import exceptions as ai

from workflow.calls.errors import ModelRefused, ModelUnavailable
from workflow.calls.models import Model
from workflow.calls.outgoing import CallFailed
from workflow.calls.providers.clients import key_source
from workflow.calls.secrets import scrub
from workflow.rules.spending import Reply
from workflow.rules.words import CallStatus

MAX_DETAIL_LENGTH = 2000
WORTH_REPEATING = (408, 409, 425, 429)  # and every 5xx
GATEWAY_GAVE_UP = (504, 524)  # the model behind it may have gone on to finish


def failure_of(error: Exception, model: Model) -> CallFailed:
    if isinstance(error, ModelRefused | ai.UserError):
        return _failed("could not be made", ModelRefused(_detail(error)))
    if isinstance(error, ai.ModelHTTPError):
        return _by_status(error, model)
    if isinstance(error, ai.ModelConnectionError) and error.phase in ("pool", "connect"):
        where = model.base_url or "its provider"
        unreachable = ModelUnavailable(scrub(f"{model.name} could not be reached at {where}"), seconds=0)
        return _failed("did not reach its server", unreachable)
    what = "was sent, and no readable reply came"
    silence = ModelUnavailable(f"the request to {model.name} {what}: {_detail(error)}", seconds=0)
    return _failed(what, silence, CallStatus.LOST)


def _by_status(error: ai.ModelHTTPError, model: Model) -> CallFailed:
    status = error.status_code
    reason, answered = f"was answered with HTTP {status}", f"{model.name} answered HTTP {status}"
    if status < 400:
        return _failed(reason, ModelRefused(f"{answered}; check the server's URL"))
    if (status >= 500 or status in WORTH_REPEATING) and not isinstance(error, ai.ModelQuotaExceededError):
        busy = ModelUnavailable(f"{answered}: {_detail(error.body)}", seconds=error.retry_after or 0)
        return _failed(reason, busy, CallStatus.LOST if status in GATEWAY_GAVE_UP else CallStatus.FAILED)
    return _failed(reason, ModelRefused(f"{answered}; {_advice(error, model)}. It said: {_detail(error.body)}"))


def _advice(error: ai.ModelHTTPError, model: Model) -> str:
    if isinstance(error, ai.ModelQuotaExceededError) or error.status_code == 402:
        return "the account is out of credit or quota, so see to its billing"
    if isinstance(error, ai.ModelAuthenticationError) or error.status_code in (401, 403):
        return f"check the API key in {key_source(model)}, and that it may use this model"
    if isinstance(error, ai.ModelContextWindowExceededError) or error.status_code == 413:
        return "shorten the prompt, or lower `max_tokens`"
    if error.status_code == 404:
        return "check the model's name" + (", and the server's URL, which often ends in /v1" if model.base_url else "")
    return "check the model's settings, the output type and any attachments"


def _failed(reason: str, error: Exception, status: CallStatus = CallStatus.FAILED) -> CallFailed:
    return CallFailed(Reply(status=status, reason=reason, error=str(error)), error)


def _detail(said: object) -> str:
    return scrub(str(said) or type(said).__name__)[:MAX_DETAIL_LENGTH]
