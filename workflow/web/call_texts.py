"""A call's request, reply and error, as pages show them."""

from pydantic_core import from_json

from workflow.models import Call


def refs_of(call: Call) -> dict[str, str | None]:
    return {"Raw request": call.request_ref, "Reply": call.reply_ref, "Error": call.error_ref}


def sections_of(call: Call, texts: dict[str | None, str]) -> list[tuple[str, str]]:
    """A model's prompt as it read it, then everything exactly as it is stored."""
    stored = [(name, texts[ref]) for name, ref in refs_of(call).items() if ref]
    try:
        messages = from_json(texts[call.request_ref])["messages"] if call.kind == "model" else []
    except ValueError:  # the request is erased or damaged, as its own section says
        messages = []
    return [*((f"Prompt ({message['role']})", message["text"]) for message in messages), *stored]
