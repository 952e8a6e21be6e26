"""TRL's `environment_factory`: instances that are made once and reset often."""

from __future__ import annotations

import inspect
import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from preftune_bridge.callables import Function, UserError, blamed, import_object
from preftune_bridge.tools import Toolbox

COLUMN = "environment"


def path_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


@dataclass
class Instance:
    environment: Any
    toolbox: Toolbox
    in_use: bool = False

    @property
    def kind(self) -> type:
        return type(self.environment)


class Pool:
    """The instances of one factory. The first is made at once, so that a fault shows before training."""

    def __init__(self, path: str, factory: Callable[[], Any], shared_tools: Toolbox) -> None:
        self._path = path
        self._factory = factory
        self._shared_tools = shared_tools
        self._instances = [self._make()]
        self.kind = self._instances[0].kind

    def take(self) -> Instance:
        """The oldest that is free, so that the order in which they were freed does not matter."""
        instance = next((one for one in self._instances if not one.in_use), None)
        if instance is None:
            instance = self._make()
            self._instances.append(instance)
        instance.in_use = True
        return instance

    def _make(self) -> Instance:
        with blamed(f"{self._path} raised"):
            environment = self._factory()
        kind = type(environment)
        if not callable(getattr(kind, "reset", None)):
            raise UserError(f"{self._path} made a {kind.__name__}, which has no method reset. Add reset(self, **row).")
        # The class is listed, because listing the instance would evaluate its properties.
        names = [name for name, _ in inspect.getmembers(kind, inspect.isfunction)]
        methods = [
            Function(f"{path_of(kind)}.{name}", getattr(environment, name))
            for name in names
            if not name.startswith("_") and name not in ("reset", "get_reward")
        ]
        advice = " Every public method is a tool, so begin the name of any other with an underscore."
        return Instance(environment, self._shared_tools.extended(methods, advice))


class Environments:
    """One factory, or a dict of them, from which each row chooses by its `environment` column."""

    def __init__(self, path: str, shared_tools: Toolbox) -> None:
        found = import_object(path)
        self._path = path
        self._by_column = isinstance(found, dict)
        factories: dict[Any, Any] = found if self._by_column else {None: found}
        if not factories or not all(map(callable, factories.values())):
            raise UserError(f"{path} is {reprlib.repr(found)}. Name a class, a function, or a dict of those.")
        self._pools = {
            name: Pool(f"{path}[{name!r}]" if self._by_column else path, factory, shared_tools)
            for name, factory in factories.items()
        }
        kinds = dict.fromkeys(pool.kind for pool in self._pools.values())
        self.rewarding = [kind for kind in kinds if callable(getattr(kind, "get_reward", None))]

    def take(self, row: dict[str, Any]) -> Instance:
        name = row.get(COLUMN) if self._by_column else None
        if isinstance(name, (list, dict)) or name not in self._pools:
            raise UserError(
                f'A row\'s "{COLUMN}" is {reprlib.repr(name)}. '
                f"It must be a key of {self._path}: {', '.join(map(str, self._pools))}."
            )
        return self._pools[name].take()

    def arguments_of(self, row: dict[str, Any]) -> dict[str, Any]:
        """For `reset`."""
        return {key: value for key, value in row.items() if key != COLUMN or not self._by_column}
