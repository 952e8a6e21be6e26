"""Makes rows, and asks `preftune data` what becomes of them."""

import json

from harness import MODEL, run


def turns(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]


def data(rows, **options):
    return run("data", **{"model_name_or_path": MODEL, "dataset_name": rows} | options)


def dump(rows, **options):
    return [json.loads(line) for line in data(rows, dump=True, **options).stdout.splitlines()]
