import asyncio

from pydantic_ai.direct import model_request
from pydantic_ai.messages import ModelResponse

from workflow.calls.errors import ModelRefused
from workflow.calls.messages import Completion, Conversation
from workflow.calls.models import Model
from workflow.calls.providers.clients import client_for, settings_for
from workflow.calls.providers.connections import connections, received
from workflow.calls.providers.failures import failure_of
from workflow.calls.providers.inbound import completion_of
from workflow.calls.providers.outbound import history_of, parameters_for


def complete(model: Model, conversation: Conversation) -> Completion:
    """Sends one request, once."""
    shared = connections()
    try:
        client = client_for(model, shared.http)
        history = history_of(conversation.messages)
        parameters = parameters_for(conversation, client)
    except Exception as error:
        raise failure_of(ModelRefused(str(error)), model) from None

    body: list[bytes] = []

    async def request() -> ModelResponse:
        received.set(body)
        async with asyncio.timeout(model.timeout.total_seconds()):
            return await model_request(
                client,
                history,
                model_settings=settings_for(model),
                model_request_parameters=parameters,
                instrument=False,
            )

    try:
        return completion_of(shared.wait_for(request()), conversation, b"".join(body))
    except Exception as error:
        raise failure_of(error, model) from None
