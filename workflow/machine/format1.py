"""Reads the sentences that format 1 stored in steps, calls and branches, as codes with figures.

Hashed history holds these sentences, so they must never change. To reword a message, edit `wording.py`.
"""

import re
from functools import cache
from string import Formatter
from typing import Any

# Sentences that contain another come first.
SENTENCES = {
    "after_attempt": "attempt {0:d} {1:reason}",
    "held_out_of_steps": "{0:reason}, and the thread is out of steps",
    "held_key_expired": "{0:reason}, and its service no longer remembers the key",
    "held_thread_ending": "{0:reason}, and its thread is ending",
    "held_after_giving_up": "was given up before its thread was retried",
    "held_restored": "may have run after the backup that this database was restored from",
    "raised": "raised {0}",
    "over_budget": "was over budget",
    "misused_state": "misused the state",
    "bad_reply": "got an unusable reply",
    "model_unavailable": "got no answer from its model",
    "model_refused": "could not use its model",
    "timed_out": "timed out after {0:g} s",
    "lost_worker": "lost its worker",
    "lease_revoked": "stopped, since its attempt had been taken away",
    "did_not_run": "did not run",
    "approved": "approved",
    "rejected": "rejected",
    "changes": "changes were requested",
    "expired": "expired",
    "edited": "edited",
    "deadline": "its time came",
    "value_arrived": "a value arrived",
    "thread_cancelled": "its thread was cancelled",
    "thread_ending": "its thread was ending",
    "probe_found": "its probe found the effect",
    "happened": "an admin found that it happened",
    "did_not_happen": "an admin found that it did not happen",
    "given_up": "an admin gave it up",
    "run_again": "an admin said to run it again",
    "thread_retried": "the thread was retried",
    "once": "never repeated, timeout {0:g} s",
    "retry": "attempts {0:d}, back-off {1:g} to {2:g} s, timeout {3:g} s",
    "retry_with_key": "attempts {0:d}, back-off {1:g} to {2:g} s, timeout {3:g} s, key kept {4:g} s",
    "no_price": "{0} has no known price, which a dollar budget needs; give it `price=` or set VIDIMA_MODEL_PRICE",
    "over_dollars": "{0} may cost ${1}, and the budget has ${2} left",
    "over_dollars_today": "{0} may cost ${1}, and the flow's budget for today has ${2} left",
    "over_tokens": "{0} may use {1:,} tokens, and the budget has {2:,} left",
    "over_tool_calls": "the budget has no tool call left for {0}",
    "repeats_failed": "repeats call {0:d}, which failed",
    "repeats_lost": "repeats call {0:d}, which was lost",
    "repeats_rejected": "repeats call {0:d}, which had a reply that its node could not use",
    "repeats_for_admin": "repeats call {0:d}, which an admin said to run again",
    "request_differs": "its request differs from that of call {0:d}",
    "reused": "an earlier attempt had the reply",
    "attempt_ended": "its attempt ended before a reply was recorded",
    "no_usage": "its server gave no usable token counts",
    "not_sent": "could not be made",
    "unreachable": "did not reach its server",
    "no_reply": "was sent, and no readable reply came",
    "http_status": "was answered with HTTP {0:d}",
    "reply_unused": "its node could not use the reply",
    "reply_too_large": "the reply was over the limit of {0:,} bytes",
    "reply_cut_off": "the reply was cut off at the token limit",
    "reply_filtered": "the reply was filtered",
    "reply_refusal": "the reply was a refusal",
    "reply_error": "the reply ended in an error",
    "reply_asks_for_tool": "the reply asked for a tool, and none was offered",
    "reply_empty": "the reply was empty",
    "reply_wrong_shape": "the reply had the wrong shape",
    "started_thread": "started this thread",
    "edited_subject": "edited this subject",
}
_LONGEST = 2_000  # characters; this also limits how deeply sentences can be nested
_BETWEEN_PARTS = re.compile("; (?!give it `price=`)")
_FIGURES = {
    "": r"(\S+)",
    "d": r"([1-9][0-9]*)",
    ",": r"(0|[1-9][0-9]{0,2}(?:,[0-9]{3})*)",
    "g": r"([0-9]+(?:\.[0-9]+)?(?:e[+-][0-9]{2})?)",
    "reason": r"(.+)",
}


def read(sentence: str) -> list[Any]:
    """The code and figures of a sentence. One that is not known has the code "text"."""
    if len(sentence) > _LONGEST:
        return ["text", sentence]
    parts = [_read_part(part) for part in _BETWEEN_PARTS.split(sentence)]
    return parts[0] if len(parts) == 1 else ["all", *parts]


def _read_part(sentence: str) -> list[Any]:
    for code, pattern, kinds in _patterns():
        if found := pattern.fullmatch(sentence):
            return [code, *map(_figure, kinds, found.groups())]
    return ["text", sentence]


def _figure(kind: str, text: str) -> Any:
    if kind == "reason":
        return _read_part(text)
    if kind == "g":
        return int(text) if text.isdigit() else float(text)
    return int(text.replace(",", "")) if kind else text


@cache
def _patterns() -> list[tuple[str, re.Pattern[str], list[str]]]:
    patterns = []
    for code, sentence in SENTENCES.items():
        pieces = [(words, kind) for words, _, kind, _ in Formatter().parse(sentence)]
        pattern = "".join(re.escape(words) + ("" if kind is None else _FIGURES[kind]) for words, kind in pieces)
        patterns.append((code, re.compile(pattern), [kind for _, kind in pieces if kind is not None]))
    return patterns
