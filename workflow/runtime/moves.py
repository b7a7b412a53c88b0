"""Plans a thread's move: where each branch goes on, and how the state changes. It refuses a move that is not safe.

A plan needs the stored graph of the old version, and not its code. Refusals quote no content.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from workflow.definition.checks import ApprovalSearch, Held
from workflow.definition.graph import END, START, Change, Graph, NodeKind, NodeSpec, SplitSpec, Verb
from workflow.definition.reach import reach, targets, targets_on_same_branch
from workflow.definition.stored_json import plain
from workflow.errors import Refused
from workflow.machine.enums import Answer, Cause, Kind, Outcome, Phase, Status, StepStatus
from workflow.machine.gates import manifest_of
from workflow.machine.lifecycle import why_no_retry
from workflow.machine.moves import Plan, carried_gates, current_name, has_run, place_of_move
from workflow.machine.patches import (
    INPUTS,
    ROOT,
    Fold,
    StoredPatch,
    fold_before,
    moves_of,
    order,
    parent_path,
    precedes,
    unpack,
)
from workflow.machine.state import BranchRecord, Counters, Edit, ThreadState
from workflow.runtime.approvals import unedited
from workflow.runtime.differences import in_layout
from workflow.runtime.migrations import Migrator


class Stand(NamedTuple):
    """Where a branch is."""

    node: str
    has_run: bool = False
    goes_on: bool = False  # its visit does; otherwise it begins a new one
    gate: str = ""  # that it had passed, and goes back to


def plan_move(migrator: Migrator, state: ThreadState, patches: Sequence[StoredPatch]) -> Plan:
    """`patches` are all of the thread's. Raises `Refused`."""
    _require_rest(state)
    old, new, place = migrator.old, migrator.new, order(place_of_move(state))
    fold = Fold(ROOT, (patch for patch in patches if order(patch.place) <= place))
    in_split = {change.field for patch in patches if order(patch.place) > place for change in unpack(patch.body)}
    given = migrator.given(fold.values)
    changes = [*given, *migrator.implied(fold.values, {change.field for change in given})]
    rewritten = {change.field for change in given} | migrator.retyped
    removed = old.fields.keys() - new.fields.keys()
    _refuse_conflicts(state, rewritten | (removed if migrator.declared.state else set()), in_split)
    if in_split and migrator.declared.state:
        _refuse_use_of_branches(migrator, given, fold, Fold(ROOT, patches))
    _refuse_lost_records(migrator, state)

    changed = sorted(rewritten | removed | migrator.widened | {old.gate(gate).subject for gate in _retooled(migrator)})
    _refuse_lost_undos(migrator, state, rewritten | removed)
    stands = _Positions(migrator, state, carried_gates(old, new, changed)).checked()
    _refuse_second_additions(migrator, state, stands, patches, rewritten)

    def earlier(edit: Edit) -> bytes:
        moves, blob = moves_of(state.thread), state.loader.blob
        values = unedited(edit, old, moves, blob, lambda: fold_before(edit.place, patches).values)
        return migrator.earlier(fold.values, values)

    return Plan(
        graph=new,
        changes=changes,
        changed=changed,
        renamed=migrator.renamed,
        unedited={seq: earlier(edit) for seq, edit in _edits(state).items()},
        stays={path: stand.node for path, stand in stands.items() if stand.goes_on},
        jumps={path: stand.node for path, stand in stands.items() if not stand.goes_on},
        facts=_facts(migrator, state, fold, changes, in_split),
    )


def _edits(state: ThreadState) -> dict[int, Edit]:
    counters = (each for branch in state.all_branches() for each in branch.state.all_counters())
    return {seq: edit for each in counters for seq, edit in each.all_edits().items()}


def _refuse_use_of_branches(migrator: Migrator, given: Sequence[Change], before: Fold, merged: Fold) -> None:
    """`state` is given the values from before the split. A result that differs each time is not compared."""
    again, later = migrator.given(before.values), migrator.given(merged.values)
    unsteady = {change.field for change in given if change not in again}
    if [each for each in given if each.field not in unsteady] != [each for each in later if each.field not in unsteady]:
        raise Refused(f"`state` of {migrator.declaration} uses what its branches have written. Move it after the join.")


def _refuse_second_additions(
    migrator: Migrator,
    state: ThreadState,
    stands: Mapping[str, Stand],
    patches: Sequence[StoredPatch],
    rewritten: Collection[str],
) -> None:
    """A branch that goes back for an approval runs the steps after that gate again."""
    gate_places = {
        branch.path: manifest_of(state, branch.state.counters.gate_results[gate].opened).place
        for branch in state.all_branches()
        if (gate := stands[branch.path].gate)
    }
    for patch in patches if gate_places else ():
        slots = patch.place.split(".")
        paths = (".".join(slots[:depth]) for depth in range(0, len(slots), 2))  # its branch, and those around it
        if not (patch.step and any(path in gate_places and precedes(gate_places[path], patch.place) for path in paths)):
            continue
        for verb, name, value in unpack(patch.body):
            if verb in (Verb.APPEND, Verb.ADD) and value and name not in rewritten:
                node = migrator.same_node(current_name(state.thread, state.step(patch.step).node, patch.step))
                if node and name in migrator.new.nodes[node].writes:
                    raise Refused(
                        f"It would go back for an approval, and {node} would add to `{name}` a second time. "
                        f"Give that field in `state` of {migrator.declaration}, or move it after its effect."
                    )


def describe(plan: Plan, state: ThreadState) -> list[str]:
    """What a plan does, in the same words for each thread that it does the same to."""
    lines, carried = [], carried_gates(state.graph, plan.graph, plan.changed)
    for branch in state.all_branches():
        node = plan.stays.get(branch.path) or plan.jumps[branch.path]
        if branch.path in plan.stays:
            is_open = ", and its request stays open" if branch.phase == Phase.REVIEW else ""
            lines.append(f"Stays at {node}{'' if node == branch.node else f', which was {branch.node}'}{is_open}.")
        elif branch.phase == Phase.REVIEW and node == branch.node:
            lines.append(f"Its request at {node} opens again.")
        else:
            is_withdrawn = ", and its request is withdrawn" if branch.phase == Phase.REVIEW else ""
            lines.append(f"Goes from {branch.node} to {node}{is_withdrawn}.")
        for gate, result in branch.state.counters.gate_results.items():
            is_unused = any(effect.name not in result.used for effect in state.graph.unlocked_by(gate))
            if result.outcome == Outcome.APPROVED and is_unused and gate not in carried:
                lines.append(f"Its approval at {gate} does not carry over.")
    if names := [change.field for change in plan.changes if change.verb != Verb.UNSET]:
        lines.append(f"Sets {', '.join(names)}.")
    if names := [name for name in state.graph.fields if name not in plan.graph.fields]:
        lines.append(f"Removes {', '.join(names)}.")
    return list(dict.fromkeys(lines))


def _require_rest(state: ThreadState) -> None:
    thread = state.thread
    if thread.ending and why_no_retry(thread):
        is_ending = f"It is ending, which needs the code of version {thread.version} if it has effects to undo."
        raise Refused("It has ended." if thread.status == thread.ending else is_ending)
    for branch in state.all_branches():
        visit = branch.state.visit
        if visit.in_doubt or visit.held or visit.stopped_by == Cause.GAVE_UP:
            raise Refused(f"The outcome of {branch.node} is unknown. It can be moved once that is settled.")
        if branch.phase == Phase.RUNNING:
            raise Refused(f"It is running {branch.node}. Move it later, or pause the flow first.")
        if visit.rechecking_for:
            raise Refused(f"It is checking an edit, for {visit.rechecking_for}. Move it later.")


def _refuse_conflicts(state: ThreadState, rewritten: Collection[str], in_split: set[str]) -> None:
    """A move changes the state that all branches share. What they have written is merged after it."""
    splits = (state.node(branch).split for branch in state.in_phase(Phase.SPLIT))
    in_use = in_split | {split.over for split in splits if split and split.over}
    if conflicts := sorted(in_use.intersection(rewritten)):
        raise Refused(f"Its branches are using `{conflicts[0]}`, which the move changes. Move it after their join.")


def _refuse_lost_records(migrator: Migrator, state: ThreadState) -> None:
    """Unread values, and calls that were given up on, are found by the name of their node."""
    old, new = migrator.old, migrator.new
    for name, wait in old.nodes.items():
        is_same = migrator.same_node(name) == name and _is_same_wait(migrator, wait, new.nodes[name])
        if wait.takes_values and not is_same and state.loader.count_kept(name):
            raise Refused(f"It has unread values for {name}, which has changed. Move it once it has taken them.")
    for step in state.loader.given_up() if old.agent_effects else ():
        if old.agent_effects.get(step.node) in new.agent_effects.values() and step.node not in new.agent_effects:
            raise Refused(f"A call of {step.node} was given up on, and that node has another name now.")


def _refuse_lost_undos(migrator: Migrator, state: ThreadState, rewritten: set[str]) -> None:
    """What the thread could undo before the move, it must be able to undo after it."""
    old, new = migrator.old, migrator.new
    if old.has_calls and not new.has_calls and state.loader.last_event(Kind.CHILD_STARTED, before=state.thread.seq + 1):
        raise Refused(f"It has called another flow, and version {new.version} calls none.")
    for event in state.loader.events([Kind.STEP_STARTED]) if old.undo_nodes or new.undo_nodes else ():
        step = state.step(event.data["number"])
        if step.status != StepStatus.COMPLETED:
            continue
        name = current_name(state.thread, step.node, step.number)
        undo = new.undo_nodes.get(migrator.same_node(name) or name)
        if undo is None and name in old.undo_nodes:
            raise Refused(f"It has run {name}, which version {new.version} could no longer undo.")
        reads = new.nodes[undo].reads if undo else ()
        if changed := sorted(rewritten if reads is None else rewritten.intersection(reads)):
            raise Refused(
                f"It has run {name}, and {undo} would read `{changed[0]}` as it was before the move. "
                f"If {undo} does not need that field, give it `reads`."
            )


def _is_same_wait(migrator: Migrator, old: NodeSpec, new: NodeSpec) -> bool:
    return old.writes == new.writes and migrator.retyped.isdisjoint(old.writes)


def _retooled(migrator: Migrator, *, breaking: bool = False) -> set[str]:
    """The gates of the tools whose parameters have changed."""
    found = set()
    for part in (migrator.stored.layouts or {}).keys() - migrator.old.fields.keys():
        gate = part.partition(":")[0]
        differences = in_layout(migrator.stored, migrator.flow, part) if migrator.new.is_tool_gate(gate) else ()
        if any(each.needs_version or not breaking for each in differences):
            found.add(gate)
    return found


def _facts(
    migrator: Migrator, state: ThreadState, fold: Fold, changes: list[Change], in_split: set[str]
) -> dict[str, object]:
    before = state.thread.facts
    if state.thread.status == Status.FAILED:
        return before  # its summary has been hashed
    fold.apply(changes, INPUTS, 0)
    values = {name: plain(fold.values[name]) for name in migrator.flow.facts if fold.values.get(name) is not None}
    return values | {name: before[name] for name in migrator.flow.facts if name in before and name in in_split}


class _Positions:
    """Finds each branch's place in the new graph, and checks what could happen from there."""

    def __init__(self, migrator: Migrator, state: ThreadState, carried: Collection[str]) -> None:
        self.migrator, self.state, self.carried = migrator, state, carried
        self.old, self.new = migrator.old, migrator.new
        self.branches = {branch.path: branch for branch in sorted(state.all_branches(), key=lambda b: order(b.path))}
        self.guarded = [node for node in self.new.nodes.values() if node.approval]
        self.stands: dict[str, Stand] = {}
        self._walk = cache(self._walk_once)  # the items of a map stand at few places

    def checked(self) -> dict[str, Stand]:
        performed = list(self._performed())
        for path, branch in self.branches.items():  # parents first
            self.stands[path] = self._stand(branch)
            if not branch.state.visit.split:
                self.stands[path] = self._with_approvals(branch, self.stands[path])
            self._check_level(branch)
            self._refuse_repeats(branch, performed)
            if not self.stands[path].goes_on:
                self._refuse_unsafe_jump(branch)
        for effect in self.guarded:
            self._held_at_join(self.branches[ROOT], effect)
        return self.stands

    def _stand(self, branch: BranchRecord) -> Stand:
        migrator, node = self.migrator, self.old.nodes[branch.node]
        same = migrator.same_node(node.name)
        if node.split and (progress := branch.state.visit.split):
            names = (name for name in (migrator.declared.nodes.get(node.name), same) if name in self.new.nodes)
            alike = [name for name in names if name and _is_alike(node.split, self.new.nodes[name].split)]
            if not alike or (progress.started < progress.total and not node.split.over):
                raise Refused(f"It is inside the split after {node.name}, which has changed. Move it after the join.")
            return Stand(alike[0], has_run=True, goes_on=True)
        for gate in _retooled(migrator, breaking=True):
            if node.name in (gate, self.old.nodes[gate].edges[Outcome.APPROVED]) or has_run(branch):
                raise Refused(f"It may have a call for {gate}, whose parameters have changed. Move it later.")
        if same and has_run(branch):
            return Stand(same, has_run=True, goes_on=True)
        target = migrator.target(node.name)
        if target != same:
            return Stand(target)
        if branch.phase == Phase.REVIEW:
            return Stand(target, goes_on=node.name in self.carried)
        is_same_wait = node.kind != NodeKind.WAIT or _is_same_wait(migrator, node, self.new.nodes[target])
        return Stand(target, goes_on=is_same_wait)

    def _with_approvals(self, branch: BranchRecord, stand: Stand) -> Stand:
        """A branch that would lack an approval goes back to the latest gate from which it gets all that it needs."""
        if not (lacking := self._unapproved(branch, stand)):
            return stand
        results = sorted(branch.state.counters.gate_results.items(), key=lambda pair: -pair[1].opened)
        for gate in (gate for gate, result in results if result.outcome == Outcome.APPROVED):
            # Like a thread that still waits at the gate, it first takes any step that was inserted before it.
            for back in (self.migrator.declared.nodes.get(gate), self.migrator.same_node(gate)):
                if back and self._leads_to_gate(branch, back, gate) and not self._unapproved(branch, Stand(back)):
                    return Stand(back, gate=gate)
        raise Refused(f"From {stand.node} it would reach {lacking} without approval. Map {branch.node} to its gate.")

    def _leads_to_gate(self, branch: BranchRecord, node: str, gate: str) -> bool:
        ahead, same = _ahead_of(self.new, Stand(node)), self.migrator.same_node(gate)
        return node in self._level(branch) and (same in ahead if same else any(map(self.new.is_gate, ahead)))

    def _unapproved(self, branch: BranchRecord, stand: Stand) -> str | None:
        return next((effect.name for effect in self.guarded if self._ahead(branch, stand, effect) is None), None)

    def _ahead(self, branch: BranchRecord, stand: Stand, effect: NodeSpec) -> set[Held] | None:
        held = self._held(branch.state.counters, effect, branch.place if stand.goes_on else "")
        return self._walk(effect.name, stand.node, stand.has_run, held, self._join(branch))

    def _held_at_join(self, branch: BranchRecord, effect: NodeSpec) -> set[Held]:
        """The approvals that the branch can end with. Refuses if what follows a join would lack one."""
        stand, progress = self.stands[branch.path], branch.state.visit.split
        if progress is None:
            return self._ahead(branch, stand, effect) or set()
        split = self.new.nodes[stand.node].split
        assert split
        merged, found = {self._held(progress.gathered, effect, "")}, set()
        for child in (each for path, each in self.branches.items() if path and parent_path(path) == branch.path):
            ends = self._held_at_join(child, effect)
            merged = merged if split.over else {ours | theirs for ours in merged for theirs in ends}
        for held in merged:
            if (after := self._walk(effect.name, split.join, False, held, self._join(branch))) is None:
                raise Refused(f"After the join it would reach {effect.name} without an approval that carries over.")
            found |= after
        return found

    def _walk_once(self, effect: str, start: str, has_run: bool, held: Held, join: str | None) -> set[Held] | None:
        """None if the effect can be reached without its approvals."""
        search = ApprovalSearch(self.new, self.new.nodes[effect])
        ways = search.successors(self.new.nodes[start], held) if has_run else [(start, held)]
        at_join = {each for node, after in ways for each in search.walk(node, after, join=join)}
        return None if search.unapproved_from else at_join

    def _held(self, counters: Counters, effect: NodeSpec, place: str) -> Held:
        return frozenset(
            gate
            for gate, result in counters.gate_results.items()
            if gate in self.carried
            and result.outcome == Outcome.APPROVED
            and result.used.get(effect.name, place) == place
        )

    def _split_around(self, branch: BranchRecord) -> SplitSpec | None:
        return self.new.nodes[self.stands[parent_path(branch.path)].node].split if branch.path else None

    def _join(self, branch: BranchRecord) -> str | None:
        return split.join if (split := self._split_around(branch)) else None

    def _level(self, branch: BranchRecord) -> set[str]:
        """The nodes at which this branch can stand: not those of an inner split, nor those after its own join."""
        split, join = self._split_around(branch), self._join(branch)

        def onward(node: NodeSpec) -> Iterable[str]:
            return () if node.name == join else targets_on_same_branch(node)

        implied = self.new.nodes.keys() - self.new.declared.keys()
        return reach(self.new, split.to if split else [START], onward) | implied | {END}

    def _check_level(self, branch: BranchRecord) -> None:
        stand = self.stands[branch.path]
        if stand.node not in self._level(branch) or (stand.goes_on and stand.node == self._join(branch)):
            raise Refused(f"{stand.node} lies in another fork or map than {branch.node} did.")

    def _performed(self) -> Iterator[tuple[str, str]]:
        """The place and the node of each effect that has happened, or that may have."""
        waiting = {branch.place for branch in self.branches.values() if branch.state.visit.child}
        for event in self.state.loader.events([Kind.STEP_STARTED, Kind.CHILD_STARTED]):
            step = self.state.step(event.data.get("number") or event.data["step"])
            has_called = event.kind == Kind.CHILD_STARTED and step.place not in waiting
            if has_called or step.status == StepStatus.COMPLETED or step.settled_as == Answer.GIVE_UP:
                name = current_name(self.state.thread, step.node, step.number)
                if name in self.old.nodes or name in self.new.nodes:
                    yield step.place, name

    def _refuse_repeats(self, branch: BranchRecord, performed: list[tuple[str, str]]) -> None:
        """An effect may come again only if the old graph allowed that, and then only after the node where it stood."""
        stand, own = self.stands[branch.path], self.migrator.same_node(branch.node)
        was_ahead = _ahead_of(self.old, Stand(branch.node, has_run(branch)))
        is_ahead = _ahead_of(self.new, stand)
        barrier = [own] if own and not has_run(branch) else []
        is_before = set() if stand.goes_on else reach(self.new, [stand.node], targets, until=barrier)
        earlier = {name for place, name in performed if is_before and _is_behind(place, branch)}
        for name in sorted({name for _, name in performed}):
            repeats = (set() if name in was_ahead else is_ahead) | (is_before if name in earlier else set())
            if not (again := sorted(repeats & self.migrator.counterparts(name))):
                continue
            if name in self.new.nodes or self.migrator.declared.nodes.get(name) in again:
                raise Refused(f"It has run {name}, and from {stand.node} it could run {again[0]} again.")
            raise Refused(
                f"It has run {name}, and from {stand.node} it could run {again[0]}, which may be the same effect. "
                f"If {name} was renamed, say so in `nodes` of {self.migrator.declaration}."
            )

    def _refuse_unsafe_jump(self, branch: BranchRecord) -> None:
        node, target = self.old.nodes[branch.node], self.stands[branch.path].node
        if branch.state.visit.child and not has_run(branch):
            raise Refused(f"It waits at {node.name} for the thread that it called, so it cannot leave that node.")
        if node.is_effect and branch.state.visit.orphaned_steps and not has_run(branch):
            raise Refused(f"An earlier worker of {node.name} may still act, so it cannot leave that node.")
        if self.state.thread.ending and target in (END, self._join(branch)):
            raise Refused(f"It has failed, so it cannot go to {target}. Retry or cancel it.")
        # An effect without `approval=` is not guarded, but a move must not take a thread past its reviewers either.
        was_open = _ahead_of(self.old, Stand(node.name, has_run(branch)), _unapproved_targets)
        is_open = _ahead_of(self.new, Stand(target), _unapproved_targets)
        if not node.gate:
            is_open -= _ahead_of(self.new, Stand(START), _unapproved_targets)
        for name in (name for name, each in self.old.nodes.items() if each.may_act and name not in was_open):
            now = self.migrator.same_node(name) or name
            if now in is_open and self.new.nodes[now].may_act and not self.new.nodes[now].approval:
                raise Refused(f"From {target} it would run {now}, which nobody has approved for it.")


def _is_alike(old: SplitSpec, new: SplitSpec | None) -> bool:
    return new is not None and (old.over, len(old.to)) == (new.over, len(new.to))


def _is_behind(place: str, branch: BranchRecord) -> bool:
    return place == branch.place or precedes(place, branch.place)


def _unapproved_targets(node: NodeSpec) -> list[str]:
    return [target for label, target in node.ways_out() if not (node.gate and label == Outcome.APPROVED)]


def _ahead_of(graph: Graph, stand: Stand, onward: Callable[[NodeSpec], Iterable[str]] = targets) -> set[str]:
    return reach(graph, onward(graph.nodes[stand.node]) if stand.has_run else [stand.node], onward)
