import pytest

import vidima
from tests.harness import run
from tests.servers import wait_until
from tests.vidima.callers.conftest import _no_kept_connection  # noqa: F401
from tests.vidima.callers.letters import letters, replies, told
from tests.workflow.calls.server import MODELS, Refuse
from tests.workflow.calls.streams import TOKENS, Stream
from vidima import Model
from workflow.models import TextChunk

pytestmark = [pytest.mark.django_db(transaction=True), pytest.mark.sqlite]


def stored(count):
    def wait():
        wait_until(lambda: TextChunk.objects.count() >= count, "the text to be stored", every=0.01)

    return wait


@pytest.mark.parametrize("name", [*MODELS.values(), "openai:gpt-5.4", None])
def test_text_arrives_as_it_is_written_and_a_stream_that_stops_early_is_no_reply(server, name):
    server.will(Stream("Dear", stored(1), cut=True), Stream("Dear ", stored(2), "<think>Ada"))
    thread = run(letters(Model(name, max_tokens=100)))
    assert told(vidima.events(thread.id)) == ["Dear", "RESET", "Dear ", "<think>Ada"]
    assert thread.state["text"] == "Dear <think>Ada"
    cut, whole = thread.calls()
    assert cut.status != "completed" and cut.estimated and cut.cost_nanos > 0
    assert (whole.status, whole.input_tokens, whole.output_tokens, whole.estimated) == ("completed", *TOKENS, False)


def test_reasoning_that_opens_a_reply_is_not_streamed(server):
    server.will(Stream(" <thi", "nk>They owe > $5.</th", "ink>", "\n", "Dear ", stored(1), "Ada"))
    thread = run(letters(Model()))
    assert (told(vidima.events(thread.id)), thread.state["text"]) == (["Dear ", "Ada"], "Dear Ada")


def test_counts_that_come_with_each_piece_are_not_added_up(server):
    so_far = {"prompt_tokens": TOKENS[0], "completion_tokens": 1, "total_tokens": TOKENS[0] + 1}
    server.will(Stream("Dear ", "Ada", usage=so_far))
    (call,) = run(letters(Model())).calls()
    assert (call.input_tokens, call.output_tokens) == TOKENS


def test_a_busy_model_gives_way_and_only_the_next_one_is_heard(server):
    server.will(Refuse(503), Stream("Hello."))
    thread = run(letters([Model(MODELS["anthropic"]), Model()]))
    assert replies(vidima.events(thread.id)) == [thread.state["text"]] == ["Hello."]
