"""One episode's connection to an OpenEnv server, through OpenEnv's own client."""

from __future__ import annotations

import asyncio
import functools
import re
import sys
import time
from contextlib import suppress
from typing import Any

from preftune_bridge.callables import UserError

# The client reports the server's errors only as text.
SERVER_ERROR = re.compile(r"Server error: (?P<message>.*) \(code: (?P<code>\w+)\)", re.DOTALL)
RETRY_SECONDS = 0.1


class RefusedError(Exception):
    """The server answered with an error."""

    def __init__(self, message: str, code: str) -> None:
        super().__init__(message)
        self.code = code


@functools.cache
def import_client() -> Any:
    try:
        from openenv.core.generic_client import GenericEnvClient
    except ImportError as error:
        raise UserError(
            f"preftune-openenv needs OpenEnv's client ({error}). Run `{sys.executable} -m pip install openenv`, "
            "or put an interpreter that has it before the program's path."
        ) from None

    class Client(GenericEnvClient):  # type: ignore[misc]
        async def _ensure_connected(self) -> None:
            """The base class would replace a lost connection, and so go on in an environment that was never reset."""

    return Client


def unreachable(url: str, error: Exception) -> UserError:
    return UserError(
        f"The OpenEnv server at {url} does not answer ({type(error).__name__}: {error}). "
        "Start it before the job, at an address that every node can reach."
    )


class Session:
    def __init__(self, url: str) -> None:
        self._url = url
        # preftune has its own limit on the wait, and a busy environment may answer no ping.
        self._client = import_client()(base_url=url, message_timeout_s=None, websocket_ping_timeout_s=None)

    async def reset(self, arguments: dict[str, Any], patience: float) -> Any:
        """Tries a full server for `patience` seconds, since it frees a session only some time after its closing."""
        deadline = time.monotonic() + patience
        while True:
            try:
                await self._ask(self._client.connect())
                return await self._ask(self._client.reset(**arguments))
            except RefusedError as error:
                await self.close()
                if error.code != "CAPACITY_REACHED":
                    raise UserError(f"The OpenEnv server at {self._url} could not reset: {error}") from None
                if time.monotonic() >= deadline:
                    raise UserError(
                        f"The OpenEnv server at {self._url} is at its limit of sessions ({str(error).rstrip('.')}). "
                        "Raise its max_concurrent_envs, or lower max_concurrent_samples, which bounds the episodes "
                        "that each data rank has open."
                    ) from None
            await asyncio.sleep(RETRY_SECONDS)

    async def step(self, action: dict[str, Any]) -> Any:
        """Raises RefusedError if the action was refused and the session goes on."""
        try:
            return await self._ask(self._client.step(action))
        except RefusedError as error:
            if error.code in ("VALIDATION_ERROR", "EXECUTION_ERROR"):
                raise
            raise UserError(f"The OpenEnv server at {self._url} ended a session: {error}") from None

    async def close(self) -> None:
        with suppress(Exception):
            await self._client.close()

    async def _ask(self, request: Any) -> Any:
        try:
            return await request
        except Exception as error:
            if found := SERVER_ERROR.fullmatch(str(error)):
                raise RefusedError(found["message"], found["code"]) from None
            raise unreachable(self._url, error) from None
