"""Imports and calls users' functions, plain or async, so that each failure names its function."""

from __future__ import annotations

import asyncio
import functools
import importlib
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# Whatever a user's function may raise, short of an interrupt from the keyboard.
FAILURES = (Exception, SystemExit, asyncio.CancelledError)


class UserError(Exception):
    """A fault in the user's code. Its text is shown as it is."""


@contextmanager
def blamed(what: str, advice: str = "") -> Iterator[None]:
    """Turns an exception into a UserError that begins with `what`. The traceback goes to the error output."""
    try:
        yield
    except UserError:
        raise
    except FAILURES as error:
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


def import_object(path: str) -> Any:
    module, _, name = path.rpartition(".")
    if not module:
        raise UserError(f"{path} is not a dotted path, such as my_module.{path} for a name in my_module.py.")
    advice = (
        f" It is looked for in {Path.cwd()}, and among the packages of {sys.executable}, which the key python sets."
    )
    with blamed(f"{path} cannot be imported:", advice):
        return getattr(importlib.import_module(module), name)


def import_function(path: str) -> Function:
    found = import_object(path)
    if not callable(found):
        raise UserError(f"{path} is of type {type(found).__name__}, which cannot be called. Name a function.")
    return Function(path, found)


async def settled(result: Any) -> Any:
    """The value of a call to a function that may be plain or async."""
    return await result if inspect.isawaitable(result) else result


def begin(path: str, call: Callable[[], Any]) -> Any:
    """Runs a plain function now, and returns its value. For an async one, returns an awaitable."""
    with blamed(f"{path} raised"):
        result = call()

    async def finish() -> Any:
        with blamed(f"{path} raised"):
            return await result

    return finish() if inspect.isawaitable(result) else result


def together(results: list[Any]) -> Any:
    """The list itself if nothing in it is awaitable, and else an awaitable of its values, which runs them at once."""

    async def finish() -> list[Any]:
        return list(await asyncio.gather(*map(settled, results)))

    return finish() if any(map(inspect.isawaitable, results)) else results
