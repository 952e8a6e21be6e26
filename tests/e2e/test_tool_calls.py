"""The bridge's parser of tool calls and its schemas of tools, alone and against TRL's templates and transformers."""

import enum
import importlib.util
import json
import re
import sys
import time
import typing
from pathlib import Path
from typing import Any, Literal

import pytest

from harness import ROOT

sys.path.insert(0, str(ROOT / "bridge"))
from preftune_bridge.schemas import schema_of
from preftune_bridge.turns import parse_turn

SPECIAL = re.compile(
    r"<\|[\w\"]+\|?>|<\w+\|>|</s>|\[(?:TOOL_CALLS|ARGS|CALL_ID|/?THINK)\]",
)


class Colour(enum.Enum):
    RED = "red"
    NONE = 0


def note(text: str, count: int | None = None, flag: bool = False, data: dict | None = None, ratio: float = 1) -> str:
    """Takes a note.

    Args:
        text: What to write.
        count: How often.
        flag: Whether to mark it.
        data: Anything else.
        ratio: A share.

    Returns:
        The note,
        as written.
    """


async def intricate(
    a: typing.Optional[list[int]],  # noqa: UP045
    b: str | int | None,
    c: Literal["x", 1, None],
    d: dict[str, tuple[int, Colour]],
    e: list[str] | Any,
    f: list | tuple,
    g: typing.List = (),  # noqa: UP006
    *,
    h: "str" = "tea",
) -> Path:
    """First line.

    A second paragraph.

    Args:
        h: A drink (Choices: [" tea", "coffee", 3])
        a (list, optional): It goes on
            example: over lines,

            and a gap.
        b:
            Begins below.
        c: Has: a colon.
    not indented
        d: D.
        e: E.
        f: F.
        g: G.

    Raises:
        ValueError: Never.
    """


class Box:
    def look(self) -> dict[str, int] | None:
        """Looks. Returns: inline."""

    def put(self: "Box", item: Colour | None) -> None:
        """
        Puts.
        Args:
            item: What.
        Returns:
            Nothing.
        Raises:
            KeyError: Perhaps.
        """


def parse(raw):
    return parse_turn({"raw_completion": raw, "completion": SPECIAL.sub("", raw)}, [schema_of(note)])


@pytest.mark.parametrize(
    "raw",
    [
        '<think>\nHm.\n</think>\n\nSo.\n<tool_call>\n{"name": "note", "arguments": {"text": "5", "count": 5}}\n'
        "</tool_call><|im_end|>",
        "<think>Hm.</think>So.<tool_call>\n<function=note>\n<parameter=text>\n5\n</parameter>\n"
        "<parameter=count>\n5\n</parameter>\n</function>\n</tool_call><|im_end|>",
        '<think>Hm.</think>So.<|python_tag|>{"name": "note", "parameters": {"text": "5", "count": 5}}<|eom_id|>',
        '[THINK]Hm.[/THINK]So.[TOOL_CALLS] [{"name": "note", "arguments": {"text": "5", "count": 5}}]</s>',
        '[THINK]Hm.[/THINK]So.[TOOL_CALLS]note[ARGS]{"text": "5", "count": 5}</s>',
        '<|channel>thought\nHm.<channel|>So.<|tool_call>call:note{count:5,text:<|"|>5<|"|>}<tool_call|><|tool_response>',
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>So.<|end|><|start|>"
        'assistant<|channel|>commentary to=functions.note <|constrain|>json<|message|>{"text":"5","count":5}<|call|>',
    ],
)
def test_each_format_gives_the_same_message(raw):
    calls = [{"type": "function", "function": {"name": "note", "arguments": {"text": "5", "count": 5}}}]
    assert parse(raw).message() == {
        "role": "assistant",
        "content": "So.",
        "reasoning_content": "Hm.",
        "tool_calls": calls,
    }


def test_bare_calls_and_ids():
    one = '{"name": "note", "parameters": {}}'
    assert [call.name for call in parse(f"{one}; {one}<|eot_id|>").calls] == ["note", "note"]
    assert parse("[TOOL_CALLS]note[CALL_ID]abc123XYZ[ARGS]{}</s>").message()["tool_calls"][0]["id"] == "abc123XYZ"


@pytest.mark.parametrize(
    ("raw", "content"),
    [
        ('{"name": "Ada", "born": 1815}<|eot_id|>', '{"name": "Ada", "born": 1815}'),
        ('{"name": "f", "parameters": {}, "n": 2}<|eot_id|>', '{"name": "f", "parameters": {}, "n": 2}'),
        ("{1, 2} is a set. <|eot_id|>", "{1, 2} is a set. "),
        ('<think><tool_call>{"name": "note"}</tool_call></think><b>No</b>.<|im_end|>', "<b>No</b>."),
        ('<think><tool_call>{"name": "note"}</tool_call>', ""),
        ("<|channel|>final<|message|>Mail to=functions.note<|return|>", "Mail to=functions.note"),
    ],
)
def test_answers_are_no_calls(raw, content):
    assert (parse(raw).calls, parse(raw).content) == ([], content)


@pytest.mark.parametrize(
    ("raw", "name", "fault"),
    [
        ('<tool_call>{"name": "note", "arguments": {text: 1}}</tool_call>', "note", "a key in double quotes"),
        ('<tool_call>{"name": "note", "arguments": {}}', "note", "expected </tool_call>"),
        ('<tool_call>{"name": "note", "arguments": [1]}</tool_call>', "note", "must be an object"),
        ('<tool_call>{"arguments": {}}</tool_call>', "unknown", "name is missing"),
        ("<tool_call><function=note><parameter=count>many</parameter></function></tool_call>", "note", "integer"),
        ("<tool_call><function=note><parameter=text>cut", "note", "not closed"),
        ('{"name": "note", "parameters": {"ratio": NaN}}<|eot_id|>', "note", "expected a value"),
        ('[TOOL_CALLS]note[ARGS]{"ratio": 1e999}</s>', "note", "too large"),
        pytest.param('[TOOL_CALLS]note[ARGS]{"count": ' + "9" * 5000 + "}", "note", "too large", id="huge"),
        pytest.param("<|tool_call>call:note{data:" + "[" * 5000, "note", "nested", id="deep"),
        ('<|tool_call>call:note{text:<|"|>cut', "note", "not closed"),
        (" to=functions.note<|channel|>commentary json<|message|>{}", "note", "the end of the call"),
    ],
)
def test_a_malformed_call_says_what_is_wrong(raw, name, fault):
    turn = parse(raw)
    assert [(call.name, fault in call.fault) for call in turn.calls] == [(name, True)]
    assert "tool_calls" not in turn.message()


def test_a_malformed_call_does_not_hide_the_next():
    turn = parse('<tool_call>{"name": "a",}<tool_call>{"name": "b"}</tool_call>')
    assert [(call.name, bool(call.fault)) for call in turn.calls] == [("a", True), ("b", False)]


def test_repetition_takes_no_quadratic_time():
    openings = ("", "<tool_call>", "<tool_call><function=a><parameter=b>", "[TOOL_CALLS]", "<|channel|>", "{", "to=")
    start = time.process_time()
    for opening in openings:
        for piece in (" ", "a", '<tool_call>{"', "</parameter> ", "<|tool_call>call:a{b", "to=a<|message|>{<|end|>"):
            parse(opening + piece * (50_000 // len(piece)))
    assert time.process_time() - start < 5


@pytest.mark.peers
def test_schemas_equal_transformers():
    from transformers.utils import get_json_schema

    for function in (note, intricate, Box().look, Box().put):
        assert json.dumps(schema_of(function)) == json.dumps(get_json_schema(function))


@pytest.mark.peers
@pytest.mark.parametrize(
    ("template", "opening", "parallel"),
    [
        *((name, "<|im_start|>assistant\n", True) for name in ("qwen2_5", "qwen3", "qwen3_coder", "qwen3_5_think")),
        ("qwen3_6", "<|im_start|>assistant\n", True),
        *((name, "assistant<|end_header_id|>\n\n", False) for name in ("llama3_1", "llama3_2")),
        *((name, "[/INST]", True) for name in ("mistral_7b_v0_3", "mistral_nemo", "mistral_medium_3_5")),
        *((name, "<|turn>model\n", True) for name in ("gemma4", "gemma4_v10")),
        ("gptoss", "<|start|>assistant", False),
    ],
)
def test_what_a_template_renders_is_read_back(template, opening, parallel):
    from transformers.utils.chat_template_utils import render_jinja_template

    folder = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    awkward = '\n "東京" \\n {a:1}, </tool_call> <think> </parameter> [TOOL_CALLS] <|call|>\n'
    data = {"a b": [1, -2.5e-7, None, True, {"c": "d,e}"}], "empty": {}}
    arguments = [{"text": awkward, "count": None, "flag": True, "data": data, "ratio": 0.5}, {"text": "null"}]
    functions = [{"name": "note", "arguments": one} for one in arguments[: 1 + parallel]]
    calls = [{"type": "function", "id": f"abcdefgh{i}", "function": one} for i, one in enumerate(functions)]
    messages = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": "", "tool_calls": calls}]
    source = (folder / f"{template}.jinja").read_text()
    (text,), _ = render_jinja_template([messages], chat_template=source, bos_token="<s>", eos_token="</s>")
    message = parse(text.partition(opening)[2]).message()
    assert [call["function"] for call in message["tool_calls"]] == functions
    assert message["content"] == ""
