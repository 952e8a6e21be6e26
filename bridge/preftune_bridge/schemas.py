"""A function's JSON schema, from its type hints and its docstring in Google's style.

The result equals that of transformers' `get_json_schema` down to the order of keys, which the prompt's tokens follow.
"""

from __future__ import annotations

import enum
import inspect
import json
import re
import types
import typing
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

Schema = dict[str, Any]

SCALARS = {bool: "boolean", int: "integer", float: "number", str: "string", type(None): "null"}
CONTAINERS = {list: "array", tuple: "array", dict: "object"}
UNIONS = (typing.Union, getattr(types, "UnionType", typing.Union))

ENTRY = re.compile(r"(?P<indent>[ \t]*)(?P<name>\w+)(?:[ \t]*\([^()]*\))?:(?P<text>.*)")
CHOICES = re.compile(r"\(choices:(.*)\)$", re.IGNORECASE)


class SchemaError(Exception):
    pass


def enumeration(values: Sequence[Any]) -> Schema:
    if not values or not all(type(value) in SCALARS for value in values):
        raise SchemaError("a Literal or an Enum needs values that are strings, numbers, booleans or None")
    return {"type": one_or_all(list(dict.fromkeys(SCALARS[type(value)] for value in values))), "enum": list(values)}


def one_or_all(names: list[str]) -> str | list[str]:
    return names if len(names) > 1 else names[0]


def union(hints: Sequence[Any]) -> Schema:
    options = [schema_of_hint(hint) for hint in hints if hint is not type(None)]
    bare_types = [one["type"] for one in options if list(one) == ["type"] and isinstance(one["type"], str)]
    if len(options) == 1:
        schema = options[0]
    elif len(bare_types) == len(options):
        schema = {"type": one_or_all(sorted(set(bare_types)))}
    else:
        schema = {"anyOf": options}
    return {**schema, "nullable": True} if len(options) < len(hints) else schema


def schema_of_hint(hint: Any) -> Schema:
    kind, inner = typing.get_origin(hint) or hint, typing.get_args(hint)
    if kind is Any:
        return {}
    if kind in UNIONS:
        return union(inner)
    if kind is typing.Literal:
        return enumeration(inner)
    if isinstance(kind, enum.EnumMeta):
        return enumeration([member.value for member in typing.cast(Any, kind)])
    if name := SCALARS.get(kind) or (None if inner else CONTAINERS.get(kind)):
        return {"type": name}
    if kind is list:
        return {"type": "array", "items": schema_of_hint(inner[0])}
    if kind is dict and len(inner) == 2:
        return {"type": "object", "additionalProperties": schema_of_hint(inner[1])}
    if kind is tuple and len(inner) > 1 and ... not in inner:
        return {"type": "array", "prefixItems": [schema_of_hint(one) for one in inner]}
    raise SchemaError(
        f"the type {hint} has no JSON schema. Use str, int, float, bool, Literal, Enum, list, dict, "
        "a tuple of two or more types, or a union of those"
    )


def section(docstring: str, heading: str, ends: str) -> str | None:
    parts = re.split(rf"\n\s*{heading}:\n", docstring, maxsplit=1)
    return re.split(ends, parts[1], maxsplit=1)[0] if len(parts) == 2 else None


def argument_descriptions(docstring: str) -> dict[str, str]:
    """A line goes on with the last entry unless it begins like one and is indented no deeper."""
    lines_of: dict[str, list[str]] = {}
    lines: list[str] = []
    indent = None
    for line in (section(docstring, "Args", "Returns:|Raises:") or "").split("\n"):
        entry = ENTRY.match(line)
        if entry and (indent is None or not line.startswith((indent + " ", indent + "\t"))):
            indent = entry["indent"]
            lines = lines_of[entry["name"]] = [entry["text"]]
        else:
            lines.append(line)
    return {name: " ".join(filter(None, map(str.strip, lines))) for name, lines in lines_of.items()}


def described(schema: Schema, description: str) -> Schema:
    if found := CHOICES.search(description):
        try:
            choices = [choice.strip() if isinstance(choice, str) else choice for choice in json.loads(found[1])]
        except (ValueError, TypeError):
            raise SchemaError(f'{found[0]} needs a JSON list, as in (choices: ["a", "b"])') from None
        schema, description = {**schema, "enum": choices}, description[: found.start()].strip()
    return {**schema, "description": description}


def parameters_of(function: Callable[..., Any], hints: dict[str, Any], docstring: str) -> Schema:
    descriptions = argument_descriptions(docstring)
    parameters = inspect.signature(function).parameters
    for name in parameters:
        if name not in hints:
            raise SchemaError(f"its argument {name} needs a type hint")
        if name not in descriptions:
            raise SchemaError(f'its argument {name} needs a description, under "Args:" in the docstring')
    properties = {
        name: described(schema_of_hint(hint), descriptions[name]) for name, hint in hints.items() if name in parameters
    }
    required = [name for name, parameter in parameters.items() if parameter.default is parameter.empty]
    return {"type": "object", "properties": properties, **({"required": required} if required else {})}


def schema_of(function: Callable[..., Any]) -> Schema:
    if not hasattr(function, "__name__"):
        raise SchemaError("it has no name of its own. Wrap it in a function")
    docstring = (inspect.getdoc(function) or "").strip()
    if not docstring:
        raise SchemaError("it needs a docstring, which tells the model what it does")
    hints = typing.get_type_hints(function)
    schema = {
        "name": function.__name__,
        "description": re.split("Args:|Returns:|Raises:", docstring, maxsplit=1)[0].strip(),
        "parameters": parameters_of(function, hints, docstring),
    }
    if "return" in hints:
        # The model never writes a result, so a type without a schema is merely left out.
        with suppress(SchemaError):
            returns = section(docstring, "Returns", "Raises:")
            description = {} if returns is None else {"description": returns.strip()}
            schema["return"] = {**schema_of_hint(hints["return"]), **description}
    return {"type": "function", "function": schema}
