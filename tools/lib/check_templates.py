"""The body of tools/check-templates, which runs where transformers and TRL are installed."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from importlib.metadata import distribution, version
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from lib.template_conversations import CASES, TOOLS, Case

MODEL = Path(__file__).resolve().parents[2] / "tests/conformance/models/qwen2"
ROLES = {"bos_token": "<s>", "eos_token": "</s>"}
# What a model's own tokenizer would have as special tokens.
MARKUP = re.compile(
    r"<\|[\w▁ ]+\|?>|<\w+\|>|<\uff5c[\w▁]+\uff5c>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</(?:assistant|user|system)>"
)
SAME, MENDED, REFUSED = "the same as transformers'", "mended", "refused"


def write_model(folder: Path, template: str) -> Tokenizer:
    tokenizer = Tokenizer.from_file(str(MODEL / "tokenizer.json"))
    tokenizer.add_special_tokens([AddedToken(text, normalized=False) for text in sorted(set(MARKUP.findall(template)))])
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = json.loads((MODEL / "config.json").read_text())
    sizes = {"vocab_size": tokenizer.get_vocab_size(), "max_position_embeddings": 10**5}
    (folder / "config.json").write_text(json.dumps(config | sizes))
    (folder / "tokenizer_config.json").write_text(json.dumps(ROLES))
    (folder / "chat_template.jinja").write_text(template)
    return tokenizer


def our_rows(program: str, folder: Path) -> list[dict[str, Any] | str]:
    """For each case, its row or why it was refused."""
    words = [program, "data", "--dump", "--objective", "sft", "--model_name_or_path", str(folder / "model")]
    words += ["--dataset_name", str(folder / "rows.jsonl"), "--assistant_only_loss", "true", "--max_length", "none"]
    words += ["--skip_bad_rows", "true", "--dataset_cache_dir", "off"]
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    refused = {int(line): why for line, why in re.findall(r"rows\.jsonl, line (\d+): (.*)", done.stderr)}
    rows = iter(map(json.loads, done.stdout.splitlines()))
    return [refused.get(line) or next(rows, done.stderr.strip()) for line in range(1, len(CASES) + 1)]


def their_text(template: str, case: Case) -> str:
    tools = TOOLS if "tools" in case.columns else None
    try:
        (text,), _ = render_jinja_template([case.clean], tools=tools, chat_template=template, **ROLES)
    except Exception:  # A template may raise anything.
        return ""
    return str(text)


def judge(row: dict[str, Any] | str, case: Case, theirs: str, tokenizer: Tokenizer) -> str:
    """One of SAME, MENDED and REFUSED, or else the fault."""
    source = json.dumps(case.clean)
    wanted, context = set(re.findall(r"\b[A-Z]{4,}\b", source)), set(re.findall(r"\b[a-z0-9]+_\b", source))
    is_whole = all(word in theirs for word in wanted | context) and "{'port': " not in theirs
    if isinstance(row, str):
        return f"refused, though transformers shows it all: {row}" if is_whole else REFUSED
    ids, mask = row["prompt_ids"] + row["completion_ids"], [0] * len(row["prompt_ids"]) + row["loss_mask"]
    text = tokenizer.decode(ids, skip_special_tokens=False)
    trained = tokenizer.decode(
        [token for token, is_in in zip(ids, mask, strict=True) if is_in], skip_special_tokens=False
    )
    if lost := [word for word in wanted if word not in trained] + [word for word in context if word not in text]:
        return f"loses {lost}: {text!r}"
    if any(word in trained for word in context) or "None" in trained:
        return f"trains too much: {trained!r}"
    special = tokenizer.get_added_tokens_decoder()
    ends = [i for i in range(len(ids)) if mask[i] and (i + 1 == len(ids) or not mask[i + 1])]
    closed = [any(token in special for token in ids[end - 2 : end + 1]) for end in ends]
    if not closed[-1] or (not all(closed) and MARKUP.search(text)):
        return f"a turn has no end token: {trained!r}"
    if not is_whole:
        return MENDED
    closings = ["", *(token.content for token in special.values())]
    expected = re.sub("^(<s>)+", "<s>", theirs)
    return SAME if any(text == expected + end for end in closings) else f"differs: {text!r} from {theirs!r}"


def main() -> None:
    program, *names = sys.argv[1:]
    files = sorted(Path(str(distribution("trl").locate_file("trl/chat_templates"))).glob("*.jinja"))
    files = [file for file in files if not names or file.stem in names]
    counts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        records = [{"messages": case.given or case.clean} | case.columns for case in CASES.values()]
        (folder / "rows.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        for file in files:
            template = file.read_text()
            tokenizer = write_model(folder / "model", template)
            for (name, case), row in zip(CASES.items(), our_rows(program, folder), strict=True):
                verdict = judge(row, case, their_text(template, case), tokenizer)
                if verdict not in (SAME, MENDED, REFUSED):
                    print(f"FAILED {file.stem}, {name}: {verdict}")
                    verdict = "failed"
                counts[verdict] += 1
    print(f"TRL {version('trl')}, transformers {version('transformers')}")
    print(f"{len(files)} templates x {len(CASES)} conversations")
    print(", ".join(f"{counts[verdict]} {verdict}" for verdict in (SAME, MENDED, REFUSED, "failed")))
    sys.exit(counts["failed"] > 0 or not files)


if __name__ == "__main__":
    main()
