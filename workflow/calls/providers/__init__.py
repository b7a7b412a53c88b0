"""Requests to OpenAI, Anthropic, Google and chat-completions servers, through pydantic-ai. Slow to import."""
