from collections.abc import Iterator

from workflow.definition.graph import FieldSpec, Graph, NodeKind


def problems(graph: Graph) -> Iterator[str]:
    for name, node in graph.nodes.items():
        if (gate := node.gate) is None:
            continue
        if gate.feedback and graph.fields[gate.feedback] != FieldSpec(rule="append", type="str"):
            yield f"`feedback` of {name} must be an Append[str]."
        if gate.editable and graph.fields[gate.subject].rule not in ("replace", "local"):
            yield f"{name} is editable, so its subject must be a Replace or a Local."
        if gate.recheck and graph.nodes[gate.recheck].kind not in (NodeKind.PURE, NodeKind.RECORDED):
            yield f"`recheck` of {name} must be a pure or recorded node, and {gate.recheck} is neither."
        if gate.auto_approve_low_risk and (gate.quorum != 1 or gate.passkey):
            yield f"{name} cannot approve by itself and also ask for a quorum or a passkey."
        if "expired" in node.edges and node.limits.expires_after_seconds is None:
            yield f"{name} has an `expired` edge but no `expires_after`."
