"""JSON lines to and from preftune, on streams that the user's code cannot reach."""

from __future__ import annotations

import json
import os
import queue
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any


class Channel:
    """Takes over standard input and output, and so must be made before any code of the user's is imported.

    It moves the descriptors, and not only `sys.stdout`, because C libraries and child processes write to those.
    From then on, whatever is printed goes to the error output, which preftune logs, and standard input is empty.

    Each direction has a thread, so that neither side waits for a full pipe while the other is busy.
    """

    def __init__(self) -> None:
        self._input = os.fdopen(os.dup(0), "rb")
        self._output = os.fdopen(os.dup(1), "wb")
        nothing = os.open(os.devnull, os.O_RDONLY)
        os.dup2(nothing, 0)
        os.close(nothing)
        os.dup2(2, 1)
        sys.stdout = open(1, "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False)  # noqa: SIM115
        self._unsent: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._writer.start()

    def listen(self, deliver: Callable[[bytes], object]) -> None:
        """Calls `deliver` from another thread with each line, and at the end with an empty one."""

        def read() -> None:
            try:
                for line in self._input:
                    deliver(line)
            finally:
                deliver(b"")

        threading.Thread(target=read, daemon=True).start()

    def send(self, message: dict[str, Any]) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        # A lone surrogate, which JSON's escapes can spell but UTF-8 cannot, becomes a question mark.
        self._unsent.put(json.dumps(message, allow_nan=False, ensure_ascii=False).encode(errors="replace") + b"\n")

    def close(self) -> None:
        """Returns when everything that was sent has been written."""
        self._unsent.put(b"")
        self._writer.join()

    def _write(self) -> None:
        with suppress(BrokenPipeError), self._output:
            while line := self._unsent.get():
                self._output.write(line)
                self._output.flush()
