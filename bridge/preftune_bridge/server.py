"""Serves many requests at once. Each has an `id`, which its answer repeats, and a `type`, which picks its handler."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from preftune_bridge.callables import UserError, blamed, settled
from preftune_bridge.channel import Channel

Message = dict[str, Any]

# Returns the answer without its id, or None for no answer, or an awaitable of either.
Handler = Callable[[Message], Any]

# What is in flight when the input closes has this long to finish.
PARTING_SECONDS = 1.0


class Server:
    """Calls the handlers in the order of the requests, on the main thread, while the event loop stands still.

    So plain code may set alarms, and may run an event loop of its own. What the handlers leave to be awaited runs on
    one loop, since clients and locks belong to the loop that first uses them.
    """

    def __init__(self, channel: Channel, handlers: Mapping[str, Handler]) -> None:
        self._channel = channel
        self._handlers = handlers
        self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        self._lines: asyncio.Queue[bytes] = asyncio.Queue()
        self._tasks: set[asyncio.Task[None]] = set()

    def run(self, part: Callable[[], Awaitable[None]] | None = None) -> None:
        """Returns when the input has closed, after awaiting `part`."""
        self._channel.listen(lambda line: self._loop.call_soon_threadsafe(self._lines.put_nowait, line))
        try:
            while line := self._loop.run_until_complete(self._lines.get()):
                if line.strip():
                    self._begin(json.loads(line.decode(errors="replace")))
            if self._tasks:
                self._loop.run_until_complete(asyncio.wait(self._tasks, timeout=PARTING_SECONDS))
            if part:
                self._loop.run_until_complete(part())
        finally:
            # Otherwise each unfinished task would be reported as destroyed.
            self._loop.set_exception_handler(lambda *_: None)
            self._channel.close()

    def _begin(self, request: Message) -> None:
        asyncio.set_event_loop(self._loop)  # A user's `asyncio.run` unsets it.
        what = f"A request of type {request.get('type')} failed with"
        try:
            with blamed(what):
                result = self._handlers[request["type"]](request)
        except UserError as error:
            result = {"error": str(error)}
        task = self._loop.create_task(self._finish(request["id"], what, result))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _finish(self, number: int, what: str, result: Any) -> None:
        try:
            with blamed(what):
                if (answer := await settled(result)) is not None:
                    self._channel.send({"id": number, **answer})
        except UserError as error:
            self._channel.send({"id": number, "error": str(error)})
