"""Requests to a chat-completions server, through pydantic-ai."""

import asyncio
from typing import Any

from openai import AsyncOpenAI
from pydantic_ai.direct import model_request
from pydantic_ai.messages import ModelRequest, ModelResponse
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.providers.openai import OpenAIProvider

from workflow.calls.models import Completion, Model


def complete(model: Model, text: str, schema: dict[str, Any] | None) -> Completion:
    response = asyncio.run(_request(model, text, schema))
    usage = response.usage
    return Completion(
        text=response.text or "",
        answered_by=response.model_name or "",
        finish_reason=response.finish_reason or "",
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cached_tokens=usage.cache_read_tokens,
    )


async def _request(model: Model, text: str, schema: dict[str, Any] | None) -> ModelResponse:
    parameters = ModelRequestParameters()
    if schema:
        parameters = ModelRequestParameters(output_mode="native", output_object=OutputObjectDefinition(schema))
    # The engine owns retries. A self-hosted server is never sent the key of OpenAI's own.
    client = AsyncOpenAI(base_url=model.base_url, api_key="unused" if model.base_url else None, max_retries=0)
    async with client:
        return await model_request(
            OpenAIChatModel(model.name.removeprefix("openai:"), provider=OpenAIProvider(openai_client=client)),
            [ModelRequest.user_text_prompt(text)],
            model_settings={"max_tokens": model.max_tokens},
            model_request_parameters=parameters,
        )
