"""Python functions as tools. Whatever goes wrong in a call is an observation for the model."""

from __future__ import annotations

import copy
import functools
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, field
from typing import Any

from preftune_bridge.callables import FAILURES, Function, UserError, blamed
from preftune_bridge.calls import Call, Result
from preftune_bridge.randomness import RandomState
from preftune_bridge.schemas import SchemaError, schema_of


@dataclass(frozen=True)
class Toolbox:
    functions: dict[str, Function] = field(default_factory=dict)
    schemas: list[dict[str, Any]] = field(default_factory=list)

    def extended(self, more: Sequence[Function], advice: str = "") -> Toolbox:
        functions, schemas = dict(self.functions), list(self.schemas)
        for function in more:
            if other := functions.get(function.name):
                raise UserError(f"{other.path} and {function.path} are both tools named {function.name}. Rename one.")
            functions[function.name] = function
            with blamed(f"{function.path} cannot be a tool:"):
                try:
                    schemas.append(schema_of(function.call))
                except SchemaError as error:
                    raise UserError(f"{function.path} cannot be a tool: {error}.{advice}") from None
        return Toolbox(functions, schemas)

    def begin(self, call: Call, random: RandomState) -> Result | Awaitable[Result]:
        """Runs a plain tool now. An async one runs when the result is awaited."""
        if call.fault or call.name not in self.functions:
            return Result.failure(call.fault or f"Tool {call.name} not found.")
        try:
            # The transcript keeps the arguments as the model wrote them, whatever the tool does to its copy.
            value = random.run(functools.partial(self.functions[call.name].call, **copy.deepcopy(call.arguments)))
            # A plain tool may return an object that the next call changes.
            return text_when_done(value) if isinstance(value, Awaitable) else Result(str(value))
        except FAILURES as error:
            return Result.failure(str(error))


async def text_when_done(pending: Awaitable[Any]) -> Result:
    try:
        return Result(str(await pending))
    except FAILURES as error:
        return Result.failure(str(error))
