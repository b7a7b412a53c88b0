"""Maps a node and a state of a stored version to a flow's current code, as `flow.migrate` declares."""

from collections.abc import Mapping
from typing import Any

from pydantic_core import to_json

from workflow.caching import cached_property
from workflow.definition.attachments import plain_with
from workflow.definition.converters import Unstorable, same
from workflow.definition.graph import END, Change, Verb
from workflow.definition.state import Append, Field, Input, Local, encode_inputs
from workflow.definition.stored_json import Json
from workflow.errors import Refused
from workflow.machine.patches import INPUTS, ROOT, Fold
from workflow.runtime.differences import Difference, StoredFlow, in_field
from workflow.runtime.flow import Flow, Migration


class Migrator:
    """Without a declaration, nodes and fields are matched by name. Its refusals quote no content."""

    def __init__(self, stored: StoredFlow, flow: Flow[Any]) -> None:
        self.stored, self.flow, self.old, self.new = stored, flow, stored.graph, flow.graph
        self.declared = flow.migrations.get(self.old.version) or Migration({}, None)
        self.declaration = f"`flow.migrate(from_version={self.old.version})`"
        if unknown := [name for name in self.declared.nodes if name not in self.old.nodes]:
            raise Refused(f"{self.declaration} names {unknown[0]}, and version {self.old.version} has no such node.")

    def target(self, node: str) -> str:
        """Where a thread that stands at `node` goes on."""
        target = self.declared.nodes.get(node, node)
        if target not in (*self.new.nodes, END):
            raise Refused(
                f"Version {self.new.version} has no node {node}. Say where to go on, in `nodes` of {self.declaration}."
            )
        return target

    def same_node(self, node: str) -> str | None:
        """What the node is called now, if it is still there. Mapping it to a new node of its class renames it."""
        name = node if node in self.new.nodes else self.declared.nodes.get(node, node)
        if node not in self.old.nodes or name not in self.new.nodes or (name != node and name in self.old.nodes):
            return None
        old, new = self.old.nodes[node], self.new.nodes[name]
        return name if (new.kind, new.calls) == (old.kind, old.calls) else None

    @cached_property
    def renamed(self) -> dict[str, str]:
        return {name: now for name in self.old.nodes if (now := self.same_node(name)) and now != name}

    def counterparts(self, effect: str) -> set[str]:
        """The effects that may do what this one did. If it is gone and was not renamed, any new one may."""
        effects = {name for name, node in self.new.nodes.items() if node.may_act}
        target = self.declared.nodes.get(effect)
        if effect in effects:
            return {effect}
        if target in effects and target not in self.old.nodes:
            return {str(target)}
        return effects - self.old.nodes.keys() - set(filter(None, map(self.same_node, self.old.nodes)))

    @cached_property
    def retyped(self) -> set[str]:
        """The fields whose stored values no longer read as they did."""
        return {name for name in self._kept if any(each.needs_version for each in self._differences(name))}

    @cached_property
    def widened(self) -> set[str]:
        return {name for name in self._kept - self.retyped if self._differences(name)}

    def values(self, stored: Mapping[str, Json]) -> dict[str, Json]:
        """The whole state, as the current code stores it."""
        fold = Fold(ROOT)
        fold.apply([*(Change(Verb.SET, *each) for each in stored.items()), *self.changes(stored)], INPUTS, 0)
        return {name: value for name, value in fold.values.items() if name in self.new.fields}

    def earlier(self, stored: Mapping[str, Json], earlier: Mapping[str, Json]) -> bytes:
        """Earlier values of some fields, as JSON under the current code's names, with what it derives from them."""
        try:
            then, now = self.values({**stored, **earlier}), self.values(stored)
        except Refused:
            return b"{}"  # they no longer fit its types
        kept = [name for name in then if name in earlier or name not in now or not same(then[name], now[name])]
        if earlier.keys() - self.new.fields.keys():  # one was renamed, perhaps to a subject that is new
            subjects = (node.gate.subject for node in self.new.nodes.values() if node.gate)
            kept += (name for name in subjects if name in then and name not in self.old.fields)
        return to_json({name: then[name] for name in kept})

    def changes(self, stored: Mapping[str, Json]) -> list[Change]:
        """The patch that turns a state of the stored version into one of the current code."""
        given = self.given(stored)
        return [*given, *self.implied(stored, {change.field for change in given})]

    def given(self, stored: Mapping[str, Json]) -> list[Change]:
        """What the declared function changes. A value that it passes through keeps its stored form."""
        changes = []
        for name, value in self._returned(stored).items():
            is_as_before = name in stored and same(value, plain_with(stored[name]))
            if is_as_before and name not in self.retyped:
                continue
            if name not in self.flow.fields:
                raise Refused(f"`state` of {self.declaration} returned `{name}`, which is not a field.")
            field = self.flow.fields[name]
            verb = Verb.SET_LOCAL if isinstance(field, Local) else Verb.SET
            encoded = self._encoded(field, value)
            if name in self.retyped or name not in stored or not same(encoded, stored[name]):
                changes.append(Change(verb, name, encoded))
        return changes

    def implied(self, stored: Mapping[str, Json], given: set[str]) -> list[Change]:
        """Removed fields are unset, and added ones start as in a new thread."""
        changes = [Change(Verb.UNSET, name, None) for name in self.old.fields if name not in self.new.fields]
        for name, field in self.flow.fields.items():
            if name in given or name in self._kept - self.retyped:
                continue
            if name in self.retyped and name in stored and not (stored[name] == [] and isinstance(field, Append)):
                raise Refused(f"The type of `{name}` has changed. Give its value, in `state` of {self.declaration}.")
            if isinstance(field, Input) and not field.has_default:
                raise Refused(f"The input `{name}` is new. Give its value, in `state` of {self.declaration}.")
            changes += encode_inputs({name: field}, {}) or [Change(Verb.UNSET, name, None)]
        return changes

    @cached_property
    def _kept(self) -> set[str]:
        return self.old.fields.keys() & self.new.fields.keys()

    def _differences(self, name: str) -> list[Difference]:
        return list(in_field(self.stored, self.flow, name))

    def _returned(self, stored: Mapping[str, Json]) -> Mapping[str, object]:
        if self.declared.state is None:
            return {}
        try:
            returned = self.declared.state(
                {name: plain_with(stored[name]) for name in self.old.fields if name in stored}
            )
        except Exception as error:
            unset = [name for name in self.old.fields if isinstance(error, KeyError) and error.args == (name,)]
            detail = f": `{unset[0]}` is not set" if unset else ""
            raise Refused(f"`state` of {self.declaration} raised {type(error).__name__}{detail}.") from error
        if not isinstance(returned, Mapping):
            raise Refused(f"`state` of {self.declaration} returned {type(returned).__name__}, not a dict of fields.")
        return returned

    def _encoded(self, field: Field[Any], value: object) -> Json:
        try:
            if not isinstance(field, Append):
                return field.codec.store([field.codec.parse(value)])[0]
            if not isinstance(value, list | tuple):
                raise Unstorable("give a list of its items")
            return [field.codec.store([field.codec.parse(item)])[0] for item in value]
        except Unstorable as error:
            raise Refused(f"`state` of {self.declaration} gave `{field.name}` a wrong value: {error}.") from None
