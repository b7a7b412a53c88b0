"""Vidima as a durable engine of pydantic-ai: the capabilities that turn an agent's work into the units of a `Run`."""

import inspect
from collections.abc import Collection, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, Literal, Self

from pydantic import ValidationError
from pydantic_ai import Agent, RunContext
from pydantic_ai._enqueue import unit_bodies_run_here
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.durable_exec import (
    JSON_CODEC,
    BaseDurabilityCapability,
    CallToolResult,
    DurabilityEngineSpec,
    DurableOperation,
    DurableOperationBackend,
    JournalOperationNamer,
    ModelCompactMessagesId,
    ModelRequestId,
    durable_unit_scope,
)
from pydantic_ai.durable_exec._toolset import record_tool_call_result
from pydantic_ai.exceptions import ModelRetry, ToolFailed, UserError
from pydantic_ai.messages import InstructionPart, ToolReturn
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.native_tools import MCPServerTool
from pydantic_ai.settings import merge_model_settings
from pydantic_ai.tools import DeferredToolRequests, DeferredToolResults, ToolDefinition
from pydantic_ai.toolsets import AbstractToolset, ExternalToolset, FunctionToolset, ToolsetTool, WrapperToolset
from pydantic_ai.toolsets.external import TOOL_SCHEMA_VALIDATOR
from pydantic_ai.toolsets.function import FunctionToolsetTool
from pydantic_ai.usage import RunUsage
from pydantic_core import to_json

from workflow.agents.pydantic_ai.arguments import as_approved, as_json
from workflow.agents.pydantic_ai.requests import ModelUnit, default_max_tokens, error_in, payload_in
from workflow.agents.pydantic_ai.run import MODEL, TOOL, Unit, current
from workflow.agents.tools import ToolNotStarted
from workflow.calls.messages import ToolCall
from workflow.definition.codec import problems_in
from workflow.definition.stored_json import Json
from workflow.errors import Fatal, NotPerformed
from workflow.runtime.context import Context
from workflow.signing.canonical import sha256

CONTEXT_KEY = "vidima"  # in `RunContext.metadata`, while a tool runs
_OWN_TOOL_KINDS = ("tool-search", "capability-load")  # pydantic-ai's own tools, which change nothing but the run

Instructions = str | InstructionPart | Sequence[str | InstructionPart] | None


@dataclass(eq=False)
class ToolUnit(Unit):
    """Its body takes the approved arguments and the node's context, and returns a `CallToolResult` as JSON."""

    call: ToolCall
    asks_for_approval: bool  # the agent's own code does, whatever the tool's class


class VidimaDurability(BaseDurabilityCapability[Any]):
    engine_spec = DurabilityEngineSpec(
        engine_name="Vidima",
        durable_unit_noun="call",
        durable_container_noun="thread",
        codec=JSON_CODEC,
        serialization_failure=lambda error: Fatal(f"a result cannot be stored: {error}"),
        wrapped_toolset_kinds=frozenset(),
        sequential_tools_in_durable_context=True,
        steps_identified_by_start_order=True,
    )

    @property
    def in_durable_context(self) -> bool:
        return current.get(None) is not None

    def get_durable_operation_backend(self) -> DurableOperationBackend[Any]:
        return _Backend()

    async def durable_sleep(self, seconds: float) -> None:
        if not current.get().is_replaying:
            await super().durable_sleep(seconds)

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        if self.in_durable_context:
            if any(isinstance(tool, MCPServerTool) for tool in request_context.model_request_parameters.native_tools):
                raise UserError("the provider would call an MCP server's tools unapproved; use an `MCPToolset`")
            run = current.get()
            run.model = request_context.model
            if run.has_budget:  # a reservation needs a limit that the provider enforces
                settings = merge_model_settings(run.model.settings, request_context.model_settings) or {}
                request_context.model_settings = {"max_tokens": default_max_tokens(run.model), **settings}
        return await super().prepare_model_request(ctx, request_context)

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        """Let the calls that no handler of the agent decided go on to their units, which then wait at a gate."""
        if not (self.in_durable_context and requests.approvals) or self.in_durable_unit:
            return None
        current.get().need_approval.update(call.tool_call_id for call in requests.approvals)
        return requests.build_results(approve_all=True)

    def _bind_to_agent(self, agent: AbstractAgent[Any, Any]) -> None:
        """`Interception` wraps the toolsets, since the base class needs an id on each and skips some kinds."""

    def _find_model_id(self, model: Model) -> str | None:
        """A unit runs in the process of its run, so any instance of a model can be used."""
        layers = [model]
        while isinstance(layers[-1], WrapperModel):
            layers.append(layers[-1].wrapped)
        if not any(self._registered_model_id(layer)[0] for layer in layers):
            self.register_model(f"instance {id(model)}", model)
        return super()._find_model_id(model)


class _Backend(DurableOperationBackend[None]):
    def bind(self, operation: DurableOperation[Any, Any, Any]) -> "_Operation":
        return _Operation(operation)

    def config_for_tool(self, operation: Any, *, tool: object | None, tool_name: str) -> Literal[False] | None:
        return None

    def registrations(self) -> tuple[()]:
        return ()


@dataclass(frozen=True)
class _Operation:
    operation: DurableOperation[Any, Any, Any]

    async def __call__(self, params: Any, *, config: object | None = None) -> Any:
        kind, codec = self.operation.operation_id, self.operation.result_codec

        async def body() -> Json:
            with durable_unit_scope():
                return codec.dump(await self.operation.handler(params))

        run_context: RunContext[Any] | None = params.run_context
        usage = run_context.usage if run_context else RunUsage()
        if not isinstance(kind, ModelRequestId | ModelCompactMessagesId):
            name = JournalOperationNamer("").operation_name(kind).lstrip("_")
            return codec.load((await current.get().post(Unit(name, body, usage))).result)
        asked = params if isinstance(kind, ModelRequestId) else params.request_context
        model = current.get().model or params.run_context.model
        unit = ModelUnit(
            MODEL, body, usage, model, asked.messages, asked.model_settings, asked.model_request_parameters
        )
        entry = await current.get().post(unit)
        if entry.failure:
            raise error_in(entry, model)
        return codec.load(payload_in(entry, unit))


@dataclass
class Interception(AbstractCapability[Any]):
    """Wraps the agent's own capabilities, so it sees every tool, under the name that the model uses."""

    agent: Agent[Any, Any]
    safe_tools: Collection[str]  # those that are classed as `recorded`

    def get_ordering(self) -> CapabilityOrdering:
        kinds = {type(each) for each in self.agent.root_capability.capabilities}
        added = [kind for kind in kinds if not kind.__module__.startswith("pydantic_ai.")]
        return CapabilityOrdering(position="outermost", wraps=added)

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        numbers = count(1)

        def listed(leaf: AbstractToolset[Any]) -> AbstractToolset[Any]:
            if isinstance(leaf, FunctionToolset | ExternalToolset):
                return leaf
            # An id may come from a URL, which is not for the log.
            return _Listed(leaf, f"list_tools_{sha256(leaf.id.encode())[:8] if leaf.id else next(numbers)}")

        return _Intercepted(toolset.visit_and_replace(listed), self.safe_tools)


@dataclass
class _Intercepted(WrapperToolset[Any]):
    safe_tools: Collection[str]

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        durability = VidimaDurability.from_run_context(ctx)
        assert durability
        if tool.tool_def.tool_kind in _OWN_TOOL_KINDS or (durability.in_durable_unit and name in self.safe_tools):
            return await self.wrapped.call_tool(name, tool_args, ctx, tool)
        if durability.in_durable_unit:
            raise UserError(f"another tool called {name}, which is an effect and must run in a step of its own")

        async def body(arguments: dict[str, Json], node: Context) -> Json:
            spec = node._job.node
            inner = replace(
                ctx,
                tool_call_approved=ctx.tool_call_approved or bool(spec.approval),
                metadata={**(ctx.metadata or {}), CONTEXT_KEY: node},
            )
            with durable_unit_scope(), durability._tool_run_context_scope(inner) as guarded:
                values = await _checked(tool, tool_args, arguments, guarded)
                result = await record_tool_call_result(self._call(name, values, guarded, tool, spec.is_effect))
            return durability._encode(CallToolResult, result)

        run, id = current.get(), ctx.tool_call_id or ""
        call = ToolCall(tool=name, arguments=as_json(tool_args), id=id)
        with unit_bodies_run_here() as run_here:
            entry = await run.post(ToolUnit(f"{TOOL}{name} {id}", body, ctx.usage, call, id in run.need_approval))
        if entry.failure:
            raise ToolFailed(entry.note + entry.failure)
        recorded = JSON_CODEC.load(CallToolResult, entry.result)
        return _with_note(entry.note, await durability._recorded_tool_result(recorded, ctx, run_here=run_here))

    async def _call(
        self, name: str, values: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any], is_effect: bool
    ) -> Any:
        """pydantic-ai asks the model to try again after some errors that leave an effect's outcome unknown."""
        try:
            return await self.wrapped.call_tool(name, values, ctx, tool)
        except (ModelRetry, ToolFailed, ValidationError) as error:
            if is_effect and not _is_refusal(error):
                raise ToolError(str(error)) from error
            raise


class ToolError(Exception):
    """A tool failed, perhaps after its effect."""


def _is_refusal(error: Exception) -> bool:
    """Whether the tool itself turned the call down, and did not just pass on a time-out or a server's error."""
    cause = error.__cause__ or error.__context__
    return not isinstance(error, ValidationError) and isinstance(cause, LookupError | ValueError | None)


async def _checked(
    tool: ToolsetTool[Any], asked: dict[str, Any], approved: dict[str, Json], ctx: RunContext[Any]
) -> dict[str, Any]:
    try:
        values = as_approved(asked, approved, tool.args_validator, ctx.validation_context)
        if values is not asked:
            await _run_args_validator(tool, values, ctx)
    except Exception as error:
        why = problems_in(error) if isinstance(error, ValidationError) else error
        raise ToolNotStarted(f"it did not run, because its arguments do not fit: {why}") from None
    return values


async def _run_args_validator(tool: ToolsetTool[Any], values: dict[str, Any], ctx: RunContext[Any]) -> None:
    if tool.args_validator_func and inspect.isawaitable(check := tool.args_validator_func(ctx, **values)):
        await check


def _with_note(note: str, result: Any) -> Any:
    if not note:
        return result
    if isinstance(result, ToolReturn):
        return replace(result, return_value=_with_note(note, result.return_value))
    return note + result if isinstance(result, str) else [note, *(result if isinstance(result, list) else [result])]


@dataclass
class _Listing:
    tools: list[tuple[ToolDefinition, int]]  # each with its `max_retries`
    instructions: Instructions


@dataclass
class _Listed(WrapperToolset[Any]):
    """An MCP server, or another toolset that may do I/O. Only units enter it, so a replay does not."""

    unit: str
    _listing: _Listing | None = field(default=None, init=False)

    @property
    def id(self) -> str | None:
        return self.wrapped.id

    async def for_run(self, ctx: RunContext[Any]) -> Self:
        return self

    async def for_run_step(self, ctx: RunContext[Any]) -> Self:
        return self

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *args: Any) -> None:
        return None

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        async def body() -> Json:
            with durable_unit_scope():
                async with AsyncExitStack() as stack:
                    toolset = await self._entered(ctx, stack)
                    tools = [(tool.tool_def, tool.max_retries) for tool in (await toolset.get_tools(ctx)).values()]
                    return JSON_CODEC.dump(_Listing, _Listing(tools, await toolset.get_instructions(ctx)))

        if self._listing is None or not getattr(self.wrapped, "cache_tools", False):
            entry = await current.get().post(Unit(self.unit, body, ctx.usage))
            self._listing = JSON_CODEC.load(_Listing, entry.result)
        assert self._listing
        return {
            each.name: ToolsetTool(
                toolset=self, tool_def=each, max_retries=max_retries, args_validator=TOOL_SCHEMA_VALIDATOR
            )
            for each, max_retries in self._listing.tools
        }

    async def get_instructions(self, ctx: RunContext[Any]) -> Instructions:
        return self._listing.instructions if self._listing else None

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        async with AsyncExitStack() as stack:
            try:
                toolset = await self._entered(ctx, stack)
                real = await toolset.get_tool_for_tool_def(replace(tool.tool_def, name=name), ctx)
            except Exception as error:
                raise NotPerformed(f"its toolset could not be opened: {type(error).__name__}: {error}") from error
            try:
                values = real.args_validator.validate_json(to_json(tool_args), context=ctx.validation_context)
            except ValidationError as error:
                raise ModelRetry(f"The arguments do not fit. {problems_in(error)}") from error
            await _run_args_validator(real, values, ctx)
            try:
                return await toolset.call_tool(name, values, ctx, real)
            except (ModelRetry, ToolFailed) as error:
                if not isinstance(real, FunctionToolsetTool):  # a server's error does not say how far it got
                    raise error from ToolError(error.message)
                raise

    async def _entered(self, ctx: RunContext[Any], stack: AsyncExitStack) -> AbstractToolset[Any]:
        toolset = await self.wrapped.for_run(ctx)
        await stack.enter_async_context(toolset)
        return await toolset.for_run_step(ctx)
