"""An agent as a tool. Its facts go into its caller's run, so cost, limits, approvals and crashes need nothing new."""

import math
from typing import Any

from ..errors import ToolError, ToolturnError
from ..tools.context import Context
from ..tools.job import Suspended
from ..tools.tool import Tool
from ..wire.json import JSON
from .conversation import answer
from .decisions import inner_tools, resumed
from .driver import Driver
from .facts import Nested
from .opening import begin, started
from .plan import Plan
from .state import State

_SCHEMA = {
    "type": "object",
    "properties": {
        "prompt": {"type": "string", "pattern": r"\S", "description": "The whole task. The agent sees nothing else."}
    },
    "required": ["prompt"],
    "additionalProperties": False,
}


def agent_tool(agent: Any, name: str, description: str) -> Tool[..., Any]:
    definition = {"name": name, "description": description, "input_schema": _SCHEMA}
    alone = any(tool.exclusive for tool in agent._plan.tools.values())  # Each run orders only its own calls.
    return Tool.from_definition(definition, Delegate(agent), timeout=math.inf, exclusive=alone)


class Delegate:
    def __init__(self, agent: Any) -> None:
        self.agent = agent
        self.plan: Plan = agent._plan
        self._toolturn_plan = self.plan

    async def __call__(self, input: JSON, ctx: Context[Any]) -> Any:
        parent: Driver | None = ctx._driver
        if parent is None:
            return await self._alone(input["prompt"], ctx.deps)
        known = parent.state.children.get(ctx.call_id)
        tools = inner_tools(self.plan, known, parent.log.added) if known else {}
        opening = resumed(tools, known) if known else started(self.plan, input["prompt"], None, None)
        parent.record(Nested(ctx.call_id, opening))
        state = parent.state.children[ctx.call_id]
        driver = Driver(self.plan, parent.log, state, ctx.deps, self.plan.limits, (parent, ctx.call_id))
        try:
            await driver.drive()
        except ToolturnError as error:
            parent.failure = error
            raise Suspended from None
        if state.stopped and (state.stopped.status == "waiting" or driver.allowance.is_callers(state.stopped)):
            raise Suspended
        return self._result(state)

    async def _alone(self, prompt: str, deps: Any) -> Any:
        """In a Toolbox there is no run to join."""
        return self._result((await (await begin(self.plan, prompt, None, deps, None, None)).run())._state)

    def _result(self, state: State) -> Any:
        assert state.stopped
        if state.stopped.status != "done":
            ran = [call.name for call in state.calls.values() if call.attempt]
            why = " ".join(filter(None, state.stopped))
            raise ToolError(f"The agent did not finish ({why}). Tools with effects that it started: {ran or 'none'}.")
        return answer(state, self.plan.output)
