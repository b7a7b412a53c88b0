from dataclasses import dataclass
from typing import Any

from audit.replay.differences import Difference, first_difference
from audit.replay.playback import NoRecording, Playback
from audit.replay.reading import damaged
from audit.replay.timeline import Timeline
from workflow.definition.encoding import encode_inputs
from workflow.definition.flow import Flow
from workflow.errors import InvalidInput, Unverified
from workflow.rules.actors import Actor
from workflow.rules.patches import Change
from workflow.simulation.simulation import new_store
from workflow.simulation.transcript import Transcript
from workflow.simulation.workspaces import scratch_workspace


@dataclass(frozen=True)
class Replay:
    difference: Difference | None
    lacks_recording: bool = False


def replay(original: Transcript, flow: Flow[Any]) -> Replay:
    """Under the thread's own id and time of starting, so that `ctx.key` and whatever is drawn from it agree."""
    thread = original.thread
    try:
        timeline = Timeline(Playback(flow, new_store(flow, id=thread.id, now=thread.created_at), original))
        by = Actor(thread.started_by, thread.started_by_name)
        timeline.start(_inputs(original, flow), by=by, budget=original.starting_budget())
        missing = {}
        try:
            with scratch_workspace(thread.id):
                timeline.play()
        except NoRecording as lack:
            missing = {lack.place: str(lack)}
        difference = first_difference(original, timeline.transcript, timeline.refusals | missing)
    except Unverified as fault:
        raise damaged(thread.id, fault) from None
    except InvalidInput as error:
        return Replay(Difference(None, "the thread's input", 1, [str(error)]))
    return Replay(difference, lacks_recording=difference is not None and difference.how == list(missing.values()))


def _inputs(original: Transcript, flow: Flow[Any]) -> list[Change]:
    """As they were, with today's defaults for the fields that the thread did not start with."""
    recorded = original.inputs()
    known = {change.field for change in recorded}
    return [*recorded, *encode_inputs({name: each for name, each in flow.fields.items() if name not in known}, {})]
