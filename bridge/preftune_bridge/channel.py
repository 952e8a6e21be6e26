"""JSON lines to and from preftune, on streams that the user's code cannot reach."""

from __future__ import annotations

import json
import os
import sys
from typing import Any


class Channel:
    """Takes over standard input and output, and so must be made before any code of the user's is imported.

    It moves the descriptors, and not only `sys.stdout`, because C libraries and child processes write to those.
    From then on, whatever is printed goes to the error output, which preftune logs, and standard input is empty.
    """

    def __init__(self) -> None:
        self._input = os.fdopen(os.dup(0), "rb")
        self._output = os.fdopen(os.dup(1), "wb")
        nothing = os.open(os.devnull, os.O_RDONLY)
        os.dup2(nothing, 0)
        os.close(nothing)
        os.dup2(2, 1)
        sys.stdout = open(1, "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False)  # noqa: SIM115

    def receive(self) -> dict[str, Any] | None:
        """None once preftune has closed the stream."""
        line = self._input.readline()
        message: dict[str, Any] | None = json.loads(line) if line else None
        return message

    def send(self, *messages: dict[str, Any]) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        self._output.write("".join(json.dumps(message, allow_nan=False) + "\n" for message in messages).encode())
        self._output.flush()
