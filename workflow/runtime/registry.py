"""Loads the flows named in VIDIMA_FLOWS, and finds them by name or fingerprint."""

import importlib
import importlib.util
import sys
import threading
from contextlib import redirect_stdout
from functools import cache
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from workflow.config import config
from workflow.definition.limits import refuse_disagreement
from workflow.definition.nodes import Gate, source_digest
from workflow.errors import FlowError, Refused
from workflow.runtime.children import with_called
from workflow.runtime.differences import layouts_of
from workflow.runtime.flow import Flow
from workflow.signing.canonical import sha256
from workflow.teams import current_scope, in_scope


class _Loaded(NamedTuple):
    flows: dict[tuple[str, int], Flow[Any]]
    problems: dict[str, str]

    def refuse(self, source: str, error: FlowError) -> None:
        self.problems[source] = "\n".join(filter(None, [self.problems.get(source), str(error)]))


_added: dict[tuple[str, int], Flow[Any]] = {}
_import_lock = threading.RLock()


def flows() -> list[Flow[Any]]:
    """Every version of every flow in scope, by name and then version."""
    with _import_lock:
        found = _configured(config().flows).flows | _added
    return [found[key] for key in sorted(found) if in_scope(key[0])]


def load_problems() -> dict[str, str]:
    """By entry of VIDIMA_FLOWS, why some or all of its flows did not load. The other flows are loaded without them."""
    if current_scope():
        return {}  # the team of a flow that did not load is not known
    with _import_lock:
        return _configured(config().flows).problems


def refuse_load_problems() -> None:
    if problems := load_problems():
        raise FlowError("\n".join(problems.values()))


def newest_flows() -> dict[str, Flow[Any]]:
    """By name, the version that a new thread gets."""
    return {flow.name: flow for flow in flows()}


def flow_named(name: str) -> Flow[Any]:
    newest = newest_flows()
    if name not in newest:
        refuse_load_problems()
        known = (
            f"The flows are: {', '.join(newest)}." if newest else "None is loaded; name their files in VIDIMA_FLOWS."
        )
        raise Refused(f"There is no flow called {name!r}. {known}")
    return newest[name]


def flow_with(fingerprint: str) -> Flow[Any] | None:
    return next((flow for flow in flows() if flow.graph.fingerprint == fingerprint), None)


def add_flow(flow: Flow[Any]) -> None:
    """Register a flow that is in no module of VIDIMA_FLOWS."""
    for each in reversed(with_called([flow])):
        _added[each.graph.name, each.graph.version] = each


def forget_added_flows() -> None:
    _added.clear()


@cache
def _configured(sources: tuple[str, ...]) -> _Loaded:
    loaded, ambiguous = _Loaded({}, {}), set()
    # First, so that a file gets the name that a later one imports it by, and an old copy takes no module's name.
    for source in sorted(sources, key=lambda source: source.endswith(".py")):
        _make_importable(Path(source).expanduser().resolve().parent if source.endswith(".py") else Path.cwd())
    for source in sources:
        try:
            declared = _flows_in(source)
        except FlowError as error:
            loaded.refuse(source, error)
            continue
        for flow in with_called(declared):
            try:
                if _is_another(flow, loaded.flows.get((flow.name, flow.version), flow)):
                    ambiguous.add((flow.name, flow.version))
                    both = f"{flow.name} version {flow.version}"
                    raise FlowError(f"Two different flows are both {both}; one is in {source}. Keep one copy of it.")
                _refuse_disagreement([*loaded.flows.values(), flow])
            except FlowError as error:
                loaded.refuse(source, error)
            else:
                loaded.flows.setdefault((flow.name, flow.version), flow)
    for key in ambiguous:
        del loaded.flows[key]
    return loaded


def _flows_in(source: str) -> list[Flow[Any]]:
    if not (declared := [value for value in vars(import_source(source)).values() if isinstance(value, Flow)]):
        raise FlowError(f"{source} has no Flow at its top level.")
    return declared


def _is_another(flow: Flow[Any], first: Flow[Any]) -> bool:
    """Raises `FlowError` for a flow that fails its checks."""
    if (first.graph.fingerprint, layouts_of(first)) != (flow.graph.fingerprint, layouts_of(flow)):
        return True
    return first is not flow and _code_of(first) != _code_of(flow)


def _code_of(flow: Flow[Any]) -> list[object]:
    """What the flow itself holds of its code. That leaves out whatever these functions use."""
    gates = [node for node in flow.nodes.values() if isinstance(node, Gate)]
    functions: list[object] = [*flow.routes.values(), *(node.probe for node in flow.nodes.values())]
    functions += (each for gate in gates for each in (gate.quorum, gate.role, gate.risk))
    return [
        {name: node.source_digest for name, node in flow.nodes.items()},
        {name: schedule.timetable for name, schedule in flow.schedules.items()},
        sorted(source_digest(each) for each in functions if callable(each)),
    ]


def _refuse_disagreement(loaded: list[Flow[Any]]) -> None:
    refuse_disagreement(
        (limit.spec, f"{node} of {flow.name} version {flow.version}")
        for flow in loaded
        for node, limits in flow.limits.items()
        for limit in limits
    )


def import_source(source: str) -> ModuleType:
    """Import a module by name, or a .py file by path. What it prints goes to stderr, not into a command's output."""
    try:
        with redirect_stdout(sys.stderr):
            return _import_file(Path(source)) if source.endswith(".py") else _import_module(source)
    except FlowError:
        raise
    except Exception as error:
        raise FlowError(f"{source} could not be loaded: {type(error).__name__}: {error}") from error


def _import_module(name: str) -> ModuleType:
    _make_importable(Path.cwd())
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    path = path.expanduser().resolve()
    _make_importable(path.parent)
    # Under its own name, or code that imports the file would get a second copy of its classes, equal to none of these.
    if name := _name_of(path):
        return importlib.import_module(name)
    name = f"_vidima_flow_{sha256(bytes(path))[:12]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _name_of(path: Path) -> str | None:
    """A name that imports this file: in its package, or else by itself. There is none for a file called workflow.py."""
    module = path.parent if path.stem == "__init__" else path.with_suffix("")
    packages = list(takewhile(lambda folder: (folder / "__init__.py").exists(), module.parents))
    for top in dict.fromkeys([*packages[-1:], module]):
        parts = module.relative_to(top.parent).parts
        is_reachable = all(map(str.isidentifier, parts)) and (top == module or _origin(top.name) == top / "__init__.py")
        if is_reachable and _origin(".".join(parts)) == path:
            return ".".join(parts)
    return None


def _origin(name: str) -> Path | None:
    spec = getattr(sys.modules[name], "__spec__", None) if name in sys.modules else find_spec(name)
    return Path(spec.origin).resolve() if spec and spec.origin else None


def _make_importable(folder: Path) -> None:
    """Append to `sys.path`, so a flow can import the files beside it and they cannot shadow installed packages."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
