"""Gives each episode its own state of the global random generators, so that interleaving changes no draw."""

from __future__ import annotations

import inspect
import random
import sys
from collections.abc import Awaitable, Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


class RandomState:
    """Covers `random`, and `numpy.random` once the user's code has imported NumPy."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._python = random.Random(seed).getstate()
        self._numpy: Any = None

    def run(self, call: Callable[[], Any]) -> Any:
        """Calls a plain or async function. The latter has the state whenever it runs, and not while it waits."""
        with self.installed():
            result = call()
        return Resumed(result, self) if inspect.isawaitable(result) else result

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self._python_installed())
            if numpy := sys.modules.get("numpy"):
                stack.enter_context(self._numpy_installed(numpy.random))
            yield

    @contextmanager
    def _python_installed(self) -> Iterator[None]:
        outer = random.getstate()
        random.setstate(self._python)
        try:
            yield
        finally:
            self._python = random.getstate()
            random.setstate(outer)

    @contextmanager
    def _numpy_installed(self, module: Any) -> Iterator[None]:
        outer = module.get_state()
        if self._numpy is None:
            module.seed(self._seed % 2**32)
        else:
            module.set_state(self._numpy)
        try:
            yield
        finally:
            self._numpy = module.get_state()
            module.set_state(outer)


class Resumed:
    """Passes everything between an awaitable and the event loop, with a state installed at each resumption."""

    def __init__(self, pending: Awaitable[Any], state: RandomState) -> None:
        self._pending = pending
        self._state = state

    def __await__(self) -> Generator[Any, Any, Any]:
        steps = self._pending.__await__()
        resume: Callable[[Any], Any] = steps.send
        value = None
        while True:
            with self._state.installed():
                try:
                    awaited = resume(value)
                except StopIteration as end:
                    return end.value
            try:
                resume, value = steps.send, (yield awaited)
            except GeneratorExit:
                steps.close()
                raise
            except BaseException as error:
                resume, value = steps.throw, error
