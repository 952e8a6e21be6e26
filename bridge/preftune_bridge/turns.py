"""Divides a model's turn into reasoning, content and tool calls. The format is recognised from the text itself."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from preftune_bridge.calls import Call, Result
from preftune_bridge.formats import FORMATS, LLAMA, Format, Parameters
from preftune_bridge.values import MalformedError, Reader, parse_json

# Of two markers that begin alike, the longer must come first.
REASONING = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<|channel>thought": "<channel|>",
    "<|channel>": "<channel|>",
}
REASONING_MARKER = re.compile("|".join(map(re.escape, REASONING)))
ANY_MARKER = re.compile("|".join(map(re.escape, [*REASONING, *FORMATS])))
LIKE_A_SPECIAL_TOKEN = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{2,40}\]")

LLAMA_OPENING = re.compile(r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"[^"]*"\s*,\s*"parameters"\s*:')

HARMONY_OPENING = re.compile(r"(?:<\|start\|>assistant\s*)?(?:to=[^<]*)?<\|(?:channel|message|constrain)\|>")
HARMONY_END = re.compile(r"<\|(?:end|call|return)\|>")
HARMONY_HEADER_END = re.compile(r"<\|(?:message|end|call|return)\|>")
HARMONY_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([\w.\-/]*)")


@dataclass
class Turn:
    """A malformed call is among the calls, and its text also stays in the content."""

    content: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)

    def message(self) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if calls := [call for call in self.calls if not call.fault]:
            message["tool_calls"] = [
                {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                | ({"id": call.id} if call.id else {})
                for call in calls
            ]
        return message


class Parser:
    def __init__(self, raw: str, plain: str, parameters: Parameters) -> None:
        self._reader = Reader(raw)
        self._plain = plain
        self._ordinary = set(LIKE_A_SPECIAL_TOKEN.findall(plain))
        self._parameters = parameters
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[Call] = []

    def parse(self, with_calls: bool) -> Turn:
        if HARMONY_OPENING.match(self._reader.text.lstrip()):
            while not self._reader.at_end():
                self._read_harmony_message()
        else:
            self._read_marked_text(with_calls)
            if len(self._content) == 1 and not self._calls:
                return Turn(self._plain)
        content, reasoning = ("".join(parts) for parts in (self._content, self._reasoning))
        return Turn(self._cleaned(content), self._cleaned(reasoning), self._calls)

    def _cleaned(self, text: str) -> str:
        """The special tokens are those that the raw text has and the plain text lacks."""
        return LIKE_A_SPECIAL_TOKEN.sub(lambda found: found[0] if found[0] in self._ordinary else "", text).strip()

    def _read_marked_text(self, with_calls: bool) -> None:
        if with_calls and self._reader.text.lstrip().startswith("{") and is_bare_call(self._plain):
            self._read_calls(LLAMA, "")
        while True:
            text, marker = self._reader.until(ANY_MARKER if with_calls else REASONING_MARKER)
            self._content.append(text)
            if marker is None:
                return
            if marker in REASONING:
                self._reasoning.append(self._reader.until(re.compile(re.escape(REASONING[marker])))[0])
            else:
                self._read_calls(FORMATS[marker], marker)

    def _read_calls(self, syntax: Format, marker: str) -> None:
        start = self._reader.position
        self._add(syntax.calls(self._reader, self._parameters), marker, start)

    def _add(self, calls: list[Call], marker: str, start: int) -> None:
        self._calls += calls
        if any(call.fault for call in calls):
            self._content.append(marker + self._reader.text[start : self._reader.position])

    def _read_harmony_message(self) -> None:
        """HEADER<|message|>BODY<|end|>. A message with a recipient is a call, in whichever channel."""
        reader = self._reader
        header, marker = reader.until(HARMONY_HEADER_END)
        start, has_body = reader.position, marker == "<|message|>"
        recipient = HARMONY_RECIPIENT.search(header)
        if recipient is None or recipient[1] == "assistant":
            if has_body:
                parts = self._reasoning if "<|channel|>analysis" in header else self._content
                parts.append(reader.until(HARMONY_END)[0] + "\n")
        elif not has_body:
            self._calls.append(Call.malformed(recipient[1], "the arguments are missing"))
        else:
            try:
                call = Call.checked(recipient[1], reader.value())
                if reader.at_end() or not reader.match(HARMONY_END):
                    raise reader.unexpected("the end of the call")
            except MalformedError as error:
                reader.until(HARMONY_END)
                call = Call.malformed(recipient[1], error)
            self._add([call], "", start)


def is_bare_call(plain: str) -> bool:
    """Llama marks no call, so an answer in JSON is told from one by its keys."""
    try:
        value = parse_json(plain)
    except MalformedError:
        return bool(LLAMA_OPENING.match(plain.lstrip()))
    return isinstance(value, dict) and value.keys() - {"type"} == {"name", "parameters"}


def parse_turn(step: dict[str, Any], tools: Sequence[dict[str, Any]] | None) -> Turn:
    """Of a `step` request. Where `tools` is None, only the reasoning is set apart."""
    functions = [tool["function"] for tool in tools or []]
    parameters = {function["name"]: function["parameters"].get("properties", {}) for function in functions}
    plain = step["completion"]
    return Parser(step.get("raw_completion", plain), plain, parameters).parse(with_calls=tools is not None)


def answer_to(turn: Turn, results: Sequence[Result]) -> dict[str, Any]:
    """To a `step` request, from the results of the calls that were run, which are the turn's first."""
    messages = [
        {"role": "tool", "name": call.name, "content": result.content} | ({"tool_call_id": call.id} if call.id else {})
        for call, result in zip(turn.calls, results)
    ]
    failed = sum(result.failed for result in results)
    return {"assistant": turn.message(), "messages": messages, "tool_calls": len(results), "failed_tool_calls": failed}
