"""Reads what a run leaves in its output_dir, also while it runs or after it was killed."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Record = dict[str, Any]


class InputError(Exception):
    """What the user gave is wrong, and the message says how to mend it."""


def number(value: Any) -> float | None:
    """None for all but a finite number."""
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        return None
    return float(value) if abs(value) < 1e300 and math.isfinite(value) else None


def parse_record(text: bytes) -> Record | None:
    try:
        record = json.loads(text.decode(errors="replace"))
    except ValueError:
        return None
    return record if isinstance(record, dict) else None


def read_record(file: Path) -> Record | None:
    return parse_record(file.read_bytes()) if file.is_file() else None


def read_steps(file: Path) -> Iterator[Record]:
    """The whole lines of a .jsonl file that name a step."""
    if file.is_file():
        with file.open("rb") as lines:
            yield from (
                record for record in map(parse_record, lines) if record and number(record.get("step")) is not None
            )


def read_settings(folder: Path) -> dict[str, str]:
    """The scalars of recipe.yaml, which preftune writes one to a line."""
    file = folder / "recipe.yaml"
    lines = file.read_text(encoding="utf-8", errors="replace").splitlines() if file.is_file() else []
    parts = (line.partition(": ") for line in lines if line[:1].isalpha())
    return {key: value.strip('"') for key, _, value in parts if value}
