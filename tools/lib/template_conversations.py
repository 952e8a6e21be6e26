"""Conversations for tools/check-templates, each as a data set spells it and as transformers wants it."""

import json
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]
PLACE = {"type": "object", "properties": {"port": {"type": "string", "description": "Where."}}, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "The next high water.", "parameters": PLACE}}]


@dataclass
class Case:
    """Words in capitals must be trained, and those that end in an underscore must not."""

    clean: list[Message]
    given: list[Message] | None = None
    columns: dict[str, Any] = field(default_factory=dict)


def said(role: str, content: object, **more: object) -> Message:
    return {"role": role, "content": content, **more}


def calling(*ports: str, content: str | None = "", as_text: bool = False, **more: object) -> Message:
    arguments = [json.dumps({"port": port}) if as_text else {"port": port} for port in ports]
    calls = [
        {"id": f"call{i}abcd", "type": "function", "function": {"name": "tide", "arguments": one}}
        for i, one in enumerate(arguments)
    ]
    return said("assistant", content, tool_calls=calls, **more)


def result(index: int) -> Message:
    return said("tool", f"noon{index}_", name="tide", tool_call_id=f"call{index}abcd")


def thought(text: str) -> dict[str, str]:
    return {"reasoning_content": text, "thinking": text, "reasoning": text}


def in_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": word} for word in message["content"].partition(" ")]}


SYSTEM = said("system", "Be brief_ always.")
ASK, AGAIN = said("user", "When is high water_ today?"), said("user", "And then_ tomorrow?")
FIRST, SECOND = said("assistant", "At NOONDAY sharp."), said("assistant", "An hour LATER on.")
WITH_TOOLS = {"tools": TOOLS}
NULLS = {"tool_calls": None, "reasoning_content": None, "name": None}
PARQUET_CALL = calling("BREST")
PARQUET_CALL["tool_calls"][0]["function"]["arguments"]["day"] = None

CASES = {
    "one exchange": Case([ASK, FIRST]),
    "a system message": Case([SYSTEM, ASK, FIRST]),
    "a system column": Case([SYSTEM, ASK, FIRST], [ASK, FIRST], {"system": SYSTEM["content"]}),
    "several turns": Case([ASK, FIRST, AGAIN, SECOND]),
    "several turns with a system message": Case([SYSTEM, ASK, FIRST, AGAIN, SECOND]),
    "other names of roles": Case([ASK, FIRST], [ASK | {"role": "Human"}, FIRST | {"role": "GPT"}]),
    "parts": Case([ASK, FIRST], [in_parts(ASK), in_parts(FIRST)]),
    "null fields": Case([ASK, FIRST], [ASK | NULLS, FIRST | NULLS]),
    "a turn of weight 0": Case(
        [ASK, said("assistant", "It is never_ high."), AGAIN, SECOND],
        [ASK, said("assistant", "It is never_ high.", weight=0), AGAIN, SECOND],
    ),
    "reasoning_content": Case(
        [ASK, FIRST | thought("The MOON says.")], [ASK, FIRST | {"reasoning_content": "The MOON says."}]
    ),
    "thinking": Case([ASK, FIRST | thought("The MOON says.")], [ASK, FIRST | {"thinking": "The MOON says."}]),
    "reasoning in the text": Case([ASK, said("assistant", "<think>\nThe MOON says.\n</think>\n\nAt NOONDAY sharp.")]),
    "reasoning in two turns": Case([ASK, FIRST | thought("The MOON says."), AGAIN, SECOND | thought("It is SLOW.")]),
    "a call": Case([ASK, calling("BREST")], None, WITH_TOOLS),
    "a call with null content": Case([ASK, calling("BREST")], [ASK, calling("BREST", content=None)], WITH_TOOLS),
    "a call as JSON text": Case(
        [ASK, calling("BREST")], [ASK, calling("BREST", as_text=True)], {"tools": json.dumps(TOOLS)}
    ),
    "a call from Parquet": Case([ASK, calling("BREST")], [ASK | NULLS, PARQUET_CALL], WITH_TOOLS),
    "a call with text": Case([ASK, calling("BREST", content="I will LOOK it up.")], None, WITH_TOOLS),
    "parallel calls": Case([ASK, calling("BREST", "DOVER"), result(0), result(1), FIRST], None, WITH_TOOLS),
    "turns after a call": Case([SYSTEM, ASK, calling("BREST"), result(0), FIRST, AGAIN, SECOND], None, WITH_TOOLS),
    "reasoning before a call": Case(
        [ASK, calling("BREST") | thought("Ask the TABLE."), result(0), FIRST | thought("The MOON says.")],
        None,
        WITH_TOOLS,
    ),
}
