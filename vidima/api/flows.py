"""Operations that describe the flows that can be started."""

from typing import Any

from django.http import HttpRequest
from ninja import Router
from pydantic import BaseModel, Field, create_model
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import from_json, to_json

from vidima.api.auth import Bearer
from vidima.api.base import Body, Page, Problem
from workflow.definition.graph import START, NodeKind
from workflow.models import Pause
from workflow.runtime.flow import Flow as Code
from workflow.runtime.registry import newest_flows
from workflow.web.permissions import THREAD_READERS

router = Router(tags=["Flows"], auth=Bearer(*THREAD_READERS))


class Node(BaseModel):
    name: str
    kind: NodeKind
    leads_to: list[str]
    takes_values: bool = Field(description="Whether it is a wait that a value can be sent to.")
    allow_api: bool = Field(description="Whether it is a gate that a token may decide.")


class Flow(BaseModel):
    name: str
    version: int
    fingerprint: str
    paused: bool
    input_schema: dict[str, Any] = Field(description="The JSON Schema of `input`, for starting a thread.")
    nodes: list[Node]


@router.get("/flows", response=Page[Flow], summary="List flows")
def list_flows(request: HttpRequest) -> object:
    """The newest version of each, all on one page."""
    return {"items": [_described(flow) for flow in newest_flows().values()], "next": None}


@router.get("/flows/{name}", response=Flow, summary="Read a flow")
def get_flow(request: HttpRequest, name: str) -> object:
    if (flow := newest_flows().get(name)) is None:
        raise Problem(404, f"There is no flow called {name!r}.")
    return _described(flow)


def _described(flow: Code[Any]) -> Flow:
    nodes = [
        Node(
            name=node.name,
            kind=node.kind,
            leads_to=list(dict.fromkeys(target for _, target in node.ways_out())),
            takes_values=node.takes_values,
            allow_api=bool(node.gate and node.gate.allow_api),
        )
        for node in flow.graph.declared.values()
        if node.name != START
    ]
    return Flow(
        name=flow.name,
        version=flow.version,
        fingerprint=flow.graph.fingerprint,
        paused=Pause.objects.filter(flow=flow.name).exists(),
        input_schema=input_schema(flow),
        nodes=nodes,
    )


class _AnyIfUnknown(GenerateJsonSchema):
    """A type with a validator of its own may have no JSON Schema. Such an input is described as any value."""

    def handle_invalid_for_json_schema(self, schema: object, error_info: str) -> JsonSchemaValue:
        return {}


def input_schema(flow: Code[Any]) -> dict[str, Any]:
    # By alias, since an input may have a name that pydantic keeps for itself, such as `schema`.
    fields: dict[str, Any] = {
        f"input_{field.name}": (
            field.annotation,
            Field(field.default if field.has_default else ..., alias=field.name, description=field.help or None),
        )
        for field in (flow.fields[name] for name in flow.graph.inputs)
    }
    model = create_model(flow.name, __base__=Body, __doc__="", **fields)
    schema = model.model_json_schema(schema_generator=_AnyIfUnknown)
    # JSON has no number for a default such as `math.inf`.
    return dict(from_json(to_json(schema, inf_nan_mode="strings")))
