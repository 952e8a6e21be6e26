"""Reads values out of a model's text: JSON, Gemma 4's variant of it, and bare text whose type a schema gives.

Python's own decoder does not serve, because it takes values that preftune cannot read back, and each of its errors
costs as much as the text before it. A Reader never moves backwards, so parsing is linear in the text.
"""

from __future__ import annotations

import json
import math
import re
from typing import Any

DEEPEST = 64
LONGEST_NUMBER = 300  # Any integer of so many digits is within a double's range.

SPACE = re.compile(r"\s*")
STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"', re.DOTALL)
NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
GEMMA_QUOTE = '<|"|>'
GEMMA_KEY = re.compile(r"[^:,{}\[\]<]+")

JSON_WORDS = {"true": True, "false": False, "null": None}
# Templates that print a value without `tojson` teach the model Python's spelling.
WORDS = {**JSON_WORDS, "True": True, "False": False, "None": None}

TYPES_OF_VALUE = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
}


class MalformedError(Exception):
    """Its text tells the model what is wrong."""


class Reader:
    def __init__(self, text: str) -> None:
        self.text = text
        self.position = 0

    def skip_space(self) -> None:
        self.match(SPACE)

    def at_end(self) -> bool:
        self.skip_space()
        return self.position == len(self.text)

    def match(self, pattern: re.Pattern[str]) -> str | None:
        if found := pattern.match(self.text, self.position):
            self.position = found.end()
        return found[0] if found else None

    def take(self, literal: str) -> bool:
        self.skip_space()
        if found := self.text.startswith(literal, self.position):
            self.position += len(literal)
        return found

    def expect(self, literal: str) -> None:
        if not self.take(literal):
            raise self.unexpected(literal)

    def unexpected(self, wanted: str) -> MalformedError:
        ahead = self.text[self.position : self.position + 1]
        return MalformedError(f"expected {wanted} but found {ahead or 'the end of the turn'}")

    def until(self, pattern: re.Pattern[str]) -> tuple[str, str | None]:
        """Moves past the next match, or to the end. Returns the text before the match, and the match."""
        start, found = self.position, pattern.search(self.text, self.position)
        self.position = found.end() if found else len(self.text)
        return (self.text[start : found.start()], found[0]) if found else (self.text[start:], None)

    def value(self, gemma: bool = False, depth: int = 0) -> Any:
        """In Gemma's syntax, keys are bare, and strings have a token for a quote and no escapes."""
        if depth > DEEPEST:
            raise MalformedError(f"values are nested more than {DEEPEST} deep")
        if self.take("{"):
            members: dict[str, Any] = {}
            while self._has_more("}", first=not members):
                key = self._key(gemma)
                self.expect(":")
                members[key] = self.value(gemma, depth + 1)
            return members
        if self.take("["):
            items: list[Any] = []
            while self._has_more("]", first=not items):
                items.append(self.value(gemma, depth + 1))
            return items
        if (string := self._string(gemma)) is not None:
            return string
        for word, meaning in (WORDS if gemma else JSON_WORDS).items():
            if self.take(word):
                return meaning
        return self._number()

    def _has_more(self, closing: str, first: bool) -> bool:
        if self.take(closing):
            return False
        if not first and not self.take(","):
            raise self.unexpected(f"a comma or {closing}")
        return True

    def _key(self, gemma: bool) -> str:
        if (key := self._string(gemma)) is not None:
            return key
        if gemma and (key := self.match(GEMMA_KEY)):
            return key.strip()
        raise self.unexpected("a key" if gemma else "a key in double quotes")

    def _string(self, gemma: bool) -> str | None:
        self.skip_space()
        if gemma and self.take(GEMMA_QUOTE):
            string, closing = self.until(re.compile(re.escape(GEMMA_QUOTE)))
            if closing:
                return string
        elif not self.text.startswith('"', self.position):
            return None
        elif quoted := self.match(STRING):
            try:
                return str(json.loads(quoted))
            except ValueError:
                raise MalformedError("a string has a bad escape or an unescaped line break") from None
        self.position = len(self.text)
        raise MalformedError("a string is not closed")

    def _number(self) -> Any:
        if (digits := self.match(NUMBER)) is None:
            raise self.unexpected("a value")
        if len(digits) > LONGEST_NUMBER or not math.isfinite(float(digits)):
            raise MalformedError("a number is too large")
        return json.loads(digits)


def parse_json(text: str) -> Any:
    reader = Reader(text)
    value = reader.value()
    if not reader.at_end():
        raise reader.unexpected("the end of the value")
    return value


def types_of(schema: Any) -> set[str]:
    """Those that a JSON schema allows. Empty if it does not say."""
    if not isinstance(schema, dict):
        return set()
    named = schema.get("type", [])
    options = [types_of(option) for option in schema.get("anyOf", [])]
    types = {named} if isinstance(named, str) else set(named)
    types = types.union(*options) if all(options) else set()
    return types | {"null"} if types and schema.get("nullable") else types


def cast(text: str, schema: Any) -> Any:
    """The value that bare text stands for. It stays text if the schema allows a string, and no other type that fits."""
    types = types_of(schema)
    try:
        value = WORDS[text.strip()] if text.strip() in WORDS else parse_json(text)
    except MalformedError as error:
        if not types or "string" in types:
            return text
        raise MalformedError(f"a value of type {' or '.join(sorted(types))} cannot be read: {error}") from None
    if isinstance(value, str):
        return text
    return text if "string" in types and not types & TYPES_OF_VALUE[type(value)] else value
