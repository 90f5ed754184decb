"""The default task queue. A worker drives every run of its queue, so agents that differ must not share one."""

import hashlib
import os
from types import FunctionType
from typing import Any

import msgspec

from ..errors import UsageError
from ..loop.decisions import inner_plan
from ..loop.plan import Plan
from ..tools.signatures.functions import layers
from ..tools.tool import Tool
from ..tools.vetting import digest


def queue_of(plan: Plan, given: str | None) -> str:
    """The queue that is given, or else one that is the same for the same agent in any process on any machine."""
    if given is None:
        return "toolturn-" + hashlib.sha256(msgspec.json.encode(_agent(plan), order="sorted")).hexdigest()[:12]
    if not (isinstance(given, str) and given):
        raise UsageError(f"queue must be a name, or None for the agent's own queue, not {given!r}.")
    return given


def _agent(plan: Plan) -> list[Any]:
    prefix = plan.prefix
    settings = [prefix.model, prefix.system, prefix.params, plan.limits, plan.output and plan.output.instruction]
    built_in = [definition for definition in prefix.tools if "input_schema" not in definition]
    hooks = list(map(_code, (plan.hooks.before_call, plan.hooks.after_call, plan.hooks.approver)))
    return [settings, built_in, hooks, {name: _tool(tool) for name, tool in plan.tools.items()}]


def _tool(tool: Tool[..., Any]) -> list[Any]:
    inner = inner_plan(tool)
    approval = tool.approval if isinstance(tool.approval, bool) else _code(tool.approval)
    options = [approval, tool.read_only, tool.idempotent, tool.exclusive, tool.background, tool.timeout]
    return [digest(tool), options, _agent(inner) if inner else _code(tool._function)]


def _code(function: Any) -> list[str] | None:
    """Where it is written. Not its folder, which differs between machines, or its module, which may be `__main__`."""
    if function is None:
        return None
    codes = [layer.__code__ for layer in layers(function) if isinstance(layer, FunctionType)]
    return [f"{os.path.basename(code.co_filename)}:{code.co_qualname}" for code in codes]
