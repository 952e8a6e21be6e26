"""Each family's syntax for tool calls. A function here begins after the call's opening marker."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from preftune_bridge.calls import Call
from preftune_bridge.values import MalformedError, Reader, cast

# The schemas of each tool's parameters, by the names of both.
Parameters = Mapping[str, Mapping[str, Any]]

NAME = re.compile(r"[\w.\-/]+")
NAME_IN_BROKEN_CALL = re.compile(r'(?:^\s*(?:<function=|call:)|"name"\s*:\s*"|^\s*(?=[\w.\-/]+[\[{]))([\w.\-/]+)')
PARAMETER_NAME = re.compile(r"[^<>\n]+")
END_OF_PARAMETER = re.compile(r"</parameter>(?=\s*(?:<parameter=|</function>))")
ANOTHER_OBJECT = re.compile(r"\s*;?\s*(?=\{)")


def call_of_object(value: Any) -> Call:
    if not isinstance(value, dict):
        return Call.malformed(None, "it must be an object with a name and arguments")
    return Call.checked(value.get("name"), value.get("arguments", value.get("parameters", {})), value.get("id"))


def read_function_element(reader: Reader, parameters: Parameters) -> Call:
    """NAME><parameter=KEY>VALUE</parameter></function>, where a line break on either side of VALUE is layout."""
    name = reader.match(NAME) or ""
    reader.expect(">")
    arguments = {}
    while reader.take("<parameter="):
        key = (reader.match(PARAMETER_NAME) or "").strip()
        reader.expect(">")
        text, closing = reader.until(END_OF_PARAMETER)
        if not closing:
            raise MalformedError("a parameter or the function is not closed")
        arguments[key] = cast(text.removeprefix("\n").removesuffix("\n"), parameters.get(name, {}).get(key))
    reader.expect("</function>")
    return Call.checked(name, arguments)


def read_qwen(reader: Reader, parameters: Parameters) -> list[Call]:
    call = read_function_element(reader, parameters) if reader.take("<function=") else call_of_object(reader.value())
    reader.expect("</tool_call>")
    return [call]


def read_gemma(reader: Reader, _: Parameters) -> list[Call]:
    reader.expect("call:")
    call = Call.checked(reader.match(NAME), reader.value(gemma=True))
    reader.expect("<tool_call|>")
    return [call]


def read_mistral(reader: Reader, _: Parameters) -> list[Call]:
    """A JSON list of calls, or NAME[ARGS]{...}, perhaps with [CALL_ID]ID after the name."""
    reader.skip_space()
    name = reader.match(NAME)
    call_id = reader.match(NAME) if reader.take("[CALL_ID]") else None
    if reader.take("[ARGS]"):
        return [Call.checked(name, reader.value(), call_id)]
    if name:
        raise reader.unexpected("[ARGS]")
    listed = reader.value()
    if not isinstance(listed, list) or not listed:
        raise MalformedError("expected a list of calls")
    return [call_of_object(value) for value in listed]


def read_llama(reader: Reader, _: Parameters) -> list[Call]:
    """JSON objects, perhaps with semicolons between them."""
    calls = [call_of_object(reader.value())]
    while reader.match(ANOTHER_OBJECT) is not None:
        calls.append(call_of_object(reader.value()))
    return calls


@dataclass(frozen=True)
class Format:
    read: Callable[[Reader, Parameters], list[Call]]
    end: str  # A pattern for the place at which to go on after a malformed call.

    def calls(self, reader: Reader, parameters: Parameters) -> list[Call]:
        start = reader.position
        try:
            return self.read(reader, parameters)
        except MalformedError as error:
            reader.until(re.compile(self.end))
            name = NAME_IN_BROKEN_CALL.search(reader.text[start : reader.position])
            return [Call.malformed(name[1] if name else None, error)]


LLAMA = Format(read_llama, r"\Z")

# By their opening markers.
FORMATS = {
    "<tool_call>": Format(read_qwen, r"</tool_call>|(?=<tool_call>)"),
    "<|tool_call>": Format(read_gemma, r"<tool_call\|>|(?=<\|tool_call>)"),
    "[TOOL_CALLS]": Format(read_mistral, r"(?=\[TOOL_CALLS\])"),
    "<|python_tag|>": LLAMA,
}
