"""Imports and calls users' functions, plain or async, so that each failure names its function."""

from __future__ import annotations

import asyncio
import functools
import importlib
import inspect
import sys
import traceback
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any


class UserError(Exception):
    """A fault in the user's code. Its text is shown as it is."""


@contextmanager
def blamed(what: str, advice: str = "") -> Iterator[None]:
    """Turns an exception into a UserError that begins with `what`. The traceback goes to the error output."""
    try:
        yield
    except UserError:
        raise
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        traceback.print_exc()
        raise UserError(f"{what} {type(error).__name__}: {str(error)[:500].rstrip('.')}.{advice}") from error


@dataclass(frozen=True)
class Function:
    path: str  # As the recipe has it.
    call: Callable[..., Any]

    @property
    def name(self) -> str:
        """As TRL logs it."""
        inner = self.call
        while isinstance(inner, functools.partial):
            inner = inner.func
        return str(getattr(inner, "__name__", type(inner).__name__))


def import_function(path: str) -> Function:
    module, _, name = path.rpartition(".")
    advice = (
        f" It is looked for in {Path.cwd()}, and among the packages of {sys.executable}, which the key python sets."
    )
    with blamed(f"{path} cannot be imported:", advice):
        found = getattr(importlib.import_module(module), name)
    if not callable(found):
        raise UserError(f"{path} is of type {type(found).__name__}, which cannot be called. Name a function.")
    return Function(path, found)


class Caller:
    """One event loop serves all calls, since clients and locks belong to the loop that first uses them."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)

    def call_all(self, functions: Sequence[Function], arguments: dict[str, Any]) -> list[Any]:
        """Plain functions run in turn on the main thread, where they may set alarms. Then async ones run at once."""
        results = []
        for function in functions:
            with blamed(f"{function.path} raised"):
                results.append(function.call(**arguments))

        async def finish(index: int, pending: Awaitable[Any]) -> None:
            with blamed(f"{functions[index].path} raised"):
                results[index] = await pending

        async def finish_all() -> None:
            await asyncio.gather(
                *(finish(i, result) for i, result in enumerate(results) if inspect.isawaitable(result))
            )

        self._loop.run_until_complete(finish_all())
        return results
