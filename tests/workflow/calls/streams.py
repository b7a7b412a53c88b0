"""A reply as server-sent events, in the format of each provider's streaming API."""

import json
import threading

TOKENS = (12, 3)


class Stream:
    """A string is sent, an event is waited for, and a function is called. With `cut`, the stream just stops there."""

    def __init__(self, *parts, cut=False, **in_each_piece):
        self._parts, self._cut, self._in_each_piece = parts, cut, in_each_piece

    def send_to(self, handler):
        handler.send_response(200)
        handler.send_header("Content-Type", "text/event-stream")
        handler.send_header("Connection", "close")
        handler.end_headers()
        formats = {"/chat/completions": _chat, "/responses": _responses, "/v1/messages": _anthropic}
        format = next((each for path, each in formats.items() if path in handler.path), _google)
        opening, piece, closing = format("".join(part for part in self._parts if isinstance(part, str)))

        def send(*events):
            for event in events:
                name = f"event: {event['type']}\n" if "type" in event else ""
                handler.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())

        send(*opening)
        for part in self._parts:
            if isinstance(part, str):
                send(piece(part) | self._in_each_piece)
            else:
                part.wait(120) if isinstance(part, threading.Event) else part()
        if not self._cut:
            send(*closing)
            handler.wfile.write(b"data: [DONE]\n\n" if format is _chat else b"")


def _chat(whole):
    def chunk(*choices, **more):
        return {"id": "c1", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": choices, **more}

    usage = {"prompt_tokens": TOKENS[0], "completion_tokens": TOKENS[1], "total_tokens": sum(TOKENS)}
    return (
        [chunk({"index": 0, "delta": {"role": "assistant", "content": ""}})],
        lambda text: chunk({"index": 0, "delta": {"content": text}}),
        [chunk({"index": 0, "delta": {}, "finish_reason": "stop"}), chunk(usage=usage)],
    )


def _responses(whole):
    response = {"id": "resp_1", "object": "response", "created_at": 1, "model": "m", "output": []}
    item = {"id": "msg_1", "type": "message", "role": "assistant", "status": "in_progress", "content": []}
    done = {**item, "status": "completed", "content": [{"type": "output_text", "text": whole, "annotations": []}]}
    at = {"item_id": "msg_1", "output_index": 0, "content_index": 0, "logprobs": []}
    usage = {"input_tokens": TOKENS[0], "output_tokens": TOKENS[1], "total_tokens": sum(TOKENS)}
    completed = {**response, "status": "completed", "output": [done], "usage": usage}
    return (
        [
            {"type": "response.created", "response": {**response, "status": "in_progress"}},
            {"type": "response.output_item.added", "output_index": 0, "item": item},
        ],
        lambda text: {"type": "response.output_text.delta", "delta": text, **at},
        [
            {"type": "response.output_text.done", "text": whole, **at},
            {"type": "response.output_item.done", "output_index": 0, "item": done},
            {"type": "response.completed", "response": completed},
        ],
    )


def _anthropic(whole):
    usage = {"input_tokens": TOKENS[0], "output_tokens": 1}
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "m", "content": [], "usage": usage}
    return (
        [
            {"type": "message_start", "message": message},
            {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        ],
        lambda text: {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}},
        [
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": TOKENS[1]}},
            {"type": "message_stop"},
        ],
    )


def _google(whole):
    def chunk(text, **more):
        return {"candidates": [{"content": {"role": "model", "parts": [{"text": text}]}, **more}], "modelVersion": "m"}

    usage = {"promptTokenCount": TOKENS[0], "candidatesTokenCount": TOKENS[1]}
    return [], chunk, [{**chunk("", finishReason="STOP"), "usageMetadata": usage}]
