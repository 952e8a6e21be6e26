"""A tool call and its result, in any model's format."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

UNKNOWN = "unknown"


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    id: str | None = None
    fault: str = ""  # What is wrong with a malformed call, in words for the model.

    @staticmethod
    def malformed(name: str | None, reason: object, id: str | None = None) -> Call:
        return Call(name or UNKNOWN, id=id, fault=f"Malformed tool call: {reason}.")

    @staticmethod
    def checked(name: Any, arguments: Any, id: Any = None) -> Call:
        id = id if isinstance(id, str) else None
        if not isinstance(name, str) or not name:
            return Call.malformed(None, "the name is missing", id)
        if not isinstance(arguments, dict):
            return Call.malformed(name, "the arguments must be an object", id)
        return Call(name, arguments, id)


@dataclass(frozen=True)
class Result:
    content: str
    failed: bool = False

    @staticmethod
    def failure(reason: str) -> Result:
        """In TRL's form."""
        return Result(str({"error": reason}), failed=True)
