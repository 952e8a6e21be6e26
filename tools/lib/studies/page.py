"""One HTML page of runs and sweeps. It has no script and loads nothing, and all that a run wrote is escaped."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Iterable

from . import charts
from .charts import Chart, escape
from .run_charts import LEARNING, SPEED, Panel, Run, chart_of, other_panels
from .runs import Record, number, read_steps
from .scaling_charts import scaling_charts
from .sweep import Sweep
from .sweep_tables import tables_of
from .time_tables import time_tables
from .words import MISSING, Table, counted, figure, share, size

MOST_ANSWERS = 8
MOST_LETTERS = 4000
POLICY = "default-src 'none'; style-src 'unsafe-inline'"
STYLE = """
*{box-sizing:border-box}html{color-scheme:light dark}
body{margin:0 auto;padding:16px;max-width:1320px;background:var(--ground);color:var(--ink);
font:15px/1.45 system-ui,sans-serif}
h1,h2,h3,p,summary,dd{overflow-wrap:anywhere}h1{font-size:24px;margin:8px 0}h2{font-size:19px;margin:28px 0 10px}
h3{font-size:15px;margin:0 0 8px}p{margin:6px 0;color:var(--faint);font-size:14px}summary{cursor:pointer;margin:10px 0}
.cards{display:grid;gap:12px;margin-bottom:12px;grid-template-columns:repeat(auto-fill,minmax(min(100%,350px),1fr))}
.wide{grid-template-columns:repeat(auto-fill,minmax(min(100%,600px),1fr));align-items:start}
.pair{grid-template-columns:repeat(auto-fit,minmax(min(100%,350px),520px))}
.card{background:var(--paper);border:1px solid var(--rule);border-radius:8px;padding:12px;min-width:0}
.card:has(>svg){padding:4px}section>.card{margin-bottom:12px}svg{display:block;width:100%}
.scroll{overflow-x:auto}table{border-collapse:collapse;font-size:14px;font-variant-numeric:tabular-nums;width:100%}
th,td{padding:4px 10px;text-align:right;white-space:nowrap;border-bottom:1px solid var(--rule)}
th{color:var(--faint);font-weight:600}tr:last-child td{border:0}.text{text-align:left}
.bar{width:28%;min-width:70px}.bar div{height:10px;border-radius:2px;background:var(--c0)}
pre{margin:0 0 8px;white-space:pre-wrap;overflow-wrap:anywhere;font:13px/1.4 ui-monospace,monospace;
max-height:18em;overflow:auto}
"""


def card(content: str, title: str = "", remarks: Iterable[str] = ()) -> str:
    heading = f"<h3>{escape(title)}</h3>" if title else ""
    return f"<div class=card>{heading}{content}{''.join(f'<p>{escape(remark)}</p>' for remark in remarks)}</div>\n"


def table_card(table: Table, prefix: str = "") -> str:
    lines = []
    for index, row in enumerate(table.rows):
        tag = "td" if index else "th"
        cells = [
            f"<{tag}{' class=text' * (i < table.text_columns)}>{escape(cell)}</{tag}>" for i, cell in enumerate(row)
        ]
        if any(table.bars):
            bar = f'<div style="width:{max(table.bars[index - 1], 0) / max(table.bars):.1%}"></div>' if index else ""
            cells.insert(table.text_columns + 1, f"<{tag} class=bar>{bar}</{tag}>")
        lines.append(f"<tr>{''.join(cells)}</tr>")
    return card(f"<div class=scroll><table>{''.join(lines)}</table></div>", prefix + table.title, table.remarks)


def chart_cards(some: Iterable[Chart | None], style: str = "") -> str:
    cards = "".join(card(chart.inline()) for chart in some if chart)
    return cards and f'<div class="cards {style}">{cards}</div>'


def panels(some: Iterable[Panel], runs: list[Run]) -> str:
    return chart_cards(chart_of(panel, runs) for panel in some)


def section(title: str, content: str) -> str:
    return content and f"<section><h2>{title}</h2>\n{content}</section>\n"


def folded(title: str, content: str, unfolded: bool = False) -> str:
    return content and f"<details{' open' * unfolded}><summary>{escape(title)}</summary>{content}</details>"


def overview(runs: list[Run]) -> str:
    accuracies = ("rewards/accuracies", "accuracy", "mean_token_accuracy")
    rows = [
        [
            "run",
            "objective",
            "step",
            "loss",
            "eval loss",
            "reward",
            "accuracy",
            "eval accuracy",
            "tokens/s",
            "mfu",
            "memory",
        ]
    ]
    for run in runs:
        row = [run.name, run.settings.get("objective", MISSING), f"{run.last_step():,}"]
        row += [figure(run.last(key)) for key in ("loss", "eval_loss", "reward")]
        row += [share(run.last(*accuracies)), share(run.last(*(f"eval_{key}" for key in accuracies)))]
        rows.append(
            [*row, figure(run.rate("tokens_per_second")), share(run.rate("mfu")), size(run.last("peak_memory_bytes"))]
        )
    used = [column for column in range(len(rows[0])) if column < 2 or any(row[column] != MISSING for row in rows[1:])]
    remarks = ["The last logged values. Tokens a second and mfu are medians."]
    remarks += [f"{run.name} has logged no step yet." for run in runs if not run.metrics]
    return table_card(Table("", [[row[column] for column in used] for row in rows], 2, remarks))


def settings(runs: list[Run]) -> str:
    """Of several runs, only those that differ."""
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    rows = [[key, *(run.settings.get(key, MISSING)[:200] for run in runs)] for key in keys]
    rows = [row for row in rows if len(runs) == 1 or len(set(row[1:])) > 1]
    listed = table_card(Table("", [["key", *(run.name for run in runs)], *rows], len(runs) + 1)) if rows else ""
    return folded("Settings" if len(runs) == 1 else "Settings that differ", listed)


def scaling(sweeps: dict[str, Sweep]) -> str:
    cards = [
        table_card(one, f"{name}. " if len(sweeps) > 1 else "")
        for name, sweep in sweeps.items()
        for one in tables_of(sweep)
    ]
    return chart_cards(scaling_charts(sweeps), "pair") + "".join(cards)


def time_spent(run: Run, named: bool, unfolded: bool) -> str:
    tables = time_tables(run.folder)
    if tables is None:
        return f"<p>{escape(run.name)} has no timers.json to read. A run writes it when it ends.</p>"
    cards = f'<div class="cards wide">{"".join(map(table_card, tables))}</div>'
    return folded(run.name, cards, unfolded) if named else cards


def passages_of(sample: Record) -> list[tuple[str, str]]:
    """The prompt and the completion, or an episode's messages, each with its label."""
    messages = sample.get("messages")
    if not isinstance(messages, list):
        return [(key, str(sample.get(key, ""))) for key in ("prompt", "completion")]
    passages = []
    for message in messages:
        fields = message if isinstance(message, dict) else {"content": message}
        role = str(fields.get("role", "message"))
        for key, label in (
            ("reasoning_content", f"{role}, reasoning"),
            ("content", role),
            ("tool_calls", "tool calls"),
        ):
            if value := fields.get(key):
                passages.append((label, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)))
    return passages


def answer(sample: Record) -> str:
    facts = [f"Step {sample['step']:,}", *(["eval set"] if sample.get("held_out") else [])]
    facts += [f"reward {figure(number(sample['reward']))}"] if "reward" in sample else []
    parts = []
    for key, text in passages_of(sample):
        if len(text) > MOST_LETTERS:
            left_out = counted(len(text) - MOST_LETTERS, "character")
            text = f"{text[: MOST_LETTERS // 2]}\n[{left_out} left out]\n{text[-MOST_LETTERS // 2 :]}"
        parts.append(f"<p>{escape(key)}</p><pre dir=auto>\n{escape(text)}</pre>")  # A browser drops the first newline.
    return card("".join(parts), ", ".join(facts))


def answers(run: Run, named: bool) -> str:
    """Those of the last step that has any, and folded away those of the first."""
    first: list[Record] = []
    last: deque[Record] = deque(maxlen=MOST_ANSWERS)
    for sample in read_steps(run.folder / "samples.jsonl"):
        if len(first) < MOST_ANSWERS and (not first or sample["step"] == first[0]["step"]):
            first.append(sample)
        last.append(sample)
    if not last:
        return ""
    step = last[-1]["step"]
    content = f"<div class=cards>{''.join(answer(sample) for sample in last if sample['step'] == step)}</div>"
    if first[0]["step"] != step:
        content += folded(
            f"The first completions, at step {first[0]['step']:,}",
            f"<div class=cards>{''.join(map(answer, first))}</div>",
        )
    return (f"<h3>{escape(run.name)}</h3>" if named else "") + content


def page(title: str, runs: list[Run], sweeps: dict[str, Sweep]) -> str:
    body = [
        section("Scaling", scaling(sweeps)),
        section("Runs", overview(runs) + settings(runs) if runs else ""),
        section("Learning", panels(LEARNING, runs) + folded("Other metrics", panels(other_panels(runs), runs))),
        section("Speed and memory", panels(SPEED, runs)),
        section("Where the time goes", "".join(time_spent(run, len(runs) > 1, run is runs[-1]) for run in runs)),
        section("Sampled completions", "".join(answers(run, len(runs) > 1) for run in runs)),
    ]
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width,initial-scale=1">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">\n'
        f"<title>{escape(title)}</title><style>{charts.STYLE}{STYLE}</style></head>\n"
        f"<body><h1>{escape(title)}</h1>\n{''.join(body)}</body></html>\n"
    )
