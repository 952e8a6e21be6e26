"""Numbers and tables, as text."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

MISSING = "-"


def figure(value: float | None) -> str:
    """Three or four significant digits."""
    if value is None:
        return MISSING
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def share(value: float | None) -> str:
    return MISSING if value is None else f"{value:.0%}" if value >= 0.0995 else f"{value:.1%}"


def byte_unit(count: float) -> tuple[int, str]:
    power = min(4, int(math.log(max(count, 1), 1024)))
    return 1024**power, ("B", "KiB", "MiB", "GiB", "TiB")[power]


def size(count: float | None) -> str:
    if count is None:
        return MISSING
    unit, name = byte_unit(count)
    return f"{count / unit:.1f} {name}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@dataclass
class Table:
    title: str
    rows: list[list[str]]  # The first holds the headings.
    text_columns: int = 1  # These are set to the left, and the rest to the right.
    remarks: list[str] = field(default_factory=list)
    bars: list[float] = field(default_factory=list)  # On a page, a length from 0 to 1 for each row below the headings.

    def text(self) -> str:
        widths = [max(len(row[column]) for row in self.rows) for column in range(len(self.rows[0]))]
        lines = [
            "  ".join((cell.ljust if i < self.text_columns else cell.rjust)(widths[i]) for i, cell in enumerate(row))
            for row in self.rows
        ]
        return "\n".join([self.title, *lines, *self.remarks])
