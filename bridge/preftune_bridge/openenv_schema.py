"""What an OpenEnv server's schemas say about turning text into actions, and observations into text."""

from __future__ import annotations

import json
import re
import urllib.parse
import urllib.request
from dataclasses import dataclass
from typing import Any

from preftune_bridge.callables import UserError
from preftune_bridge.values import MalformedError, cast, parse_json

COMMON_FIELDS = ("metadata", "reward", "done")
FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL)


def fetch_schemas(url: str) -> dict[str, Any]:
    address = urllib.parse.urlsplit(re.sub("^ws", "http", url).rstrip("/") + "/schema")
    # OpenEnv's client, too, uses no proxy for this host.
    proxies: dict[str, str] | None = {} if address.hostname in ("localhost", "127.0.0.1", "::1") else None
    with urllib.request.build_opener(urllib.request.ProxyHandler(proxies)).open(address.geturl(), timeout=30) as reply:
        return dict(json.load(reply))


def own_fields(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in COMMON_FIELDS}


@dataclass(frozen=True)
class Actions:
    """How a turn becomes an action: as tool calls, as the value of one field, or else as a JSON object."""

    fields: dict[str, Any]
    are_tools: bool = False
    text_field: str | None = None

    @staticmethod
    def choose(schema: dict[str, Any], text_field: str | None, as_json: bool) -> Actions:
        fields = own_fields(schema.get("properties", {}))
        listed = ", ".join(fields)
        if as_json:
            return Actions(fields)
        if text_field:
            if text_field not in fields:
                raise UserError(f"--action-field is {text_field}, but the server's actions have the fields {listed}.")
            return Actions(fields, text_field=text_field)
        # MCP servers declare OpenEnv's CallToolAction, ListToolsAction or bare Action.
        if fields.keys() <= {"type"} or {"tool_name", "arguments"} <= fields.keys():
            return Actions(fields, are_tools=True)
        candidates = schema.get("required") or list(fields)
        if len(candidates) != 1:
            raise UserError(
                f"The server's actions have the fields {listed}. Name the one that takes the model's text with "
                "--action-field, or give --json-action if the model is to write them all as a JSON object."
            )
        return Actions(fields, text_field=candidates[0])

    def of_text(self, text: str) -> dict[str, Any]:
        text = text.strip()
        if self.text_field:
            return {self.text_field: cast(text, self.fields[self.text_field])}
        fenced = FENCED.fullmatch(text)
        action = parse_json(fenced[1] if fenced else text)
        if not isinstance(action, dict):
            raise MalformedError("it must be a JSON object")
        return action

    def expected(self) -> str:
        """For a model whose action was refused."""
        if self.text_field:
            return f"Answer with a value of this schema: {json.dumps(self.fields[self.text_field])}"
        return f"Answer with a JSON object of these fields: {json.dumps(self.fields)}"


def text_of_observation(observation: dict[str, Any], text_field: str | None) -> str:
    """The named field, or the only one, or else all of them as JSON."""
    fields = own_fields(observation)
    value: Any = fields or ""
    if text_field:
        value = observation
        for key in text_field.split("."):
            if not isinstance(value, dict) or key not in value:
                raise UserError(
                    f"--observation-field is {text_field}, but an observation has the fields {', '.join(observation)}."
                )
            value = value[key]
    elif len(fields) == 1:
        (value,) = fields.values()
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)


def text_of_tool_result(result: Any) -> str:
    """MCP's results have blocks of content. An environment that answers calls itself may give any value."""
    if isinstance(result, dict) and isinstance(blocks := result.get("content"), list):
        return "\n".join(block["text"] for block in blocks if isinstance(block, dict) and "text" in block)
    return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
