"""Tokens are made once, by all ranks, and found again by what they were made from."""

import fcntl
import json
import os
import resource
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import MODEL, PAIRS, command, execute, read_lines, run, the_error, write_lines

CACHED = "from the cache"


@pytest.fixture
def options(tmp_path):
    data = shutil.copy(PAIRS, tmp_path / "pairs.jsonl")
    return {
        "objective": "orpo",
        "model_name_or_path": MODEL,
        "dataset_name": data,
        "dataset_cache_dir": tmp_path / "cache",
    }


def dump(options, **changes):
    return run("data --dump", **options | changes)


def test_the_same_content_is_found_under_any_name_and_other_content_never(options, tmp_path):
    data, first = options["dataset_name"], dump(options)
    again = dump(options, dataset_name=shutil.copy(data, tmp_path / "copy.jsonl"))
    assert CACHED not in first.stderr and CACHED in again.stderr and "copy.jsonl" in again.stderr
    assert again.stdout == first.stdout

    before = data.stat()
    data.write_bytes(data.read_bytes().replace(b" the ", b" het ", 1))
    os.utime(data, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert dump(options).stdout != first.stdout


def test_a_file_that_is_replaced_once_its_key_is_known_is_not_cached_under_that_key(options, tmp_path):
    data, first = options["dataset_name"], dump(options)
    (store,) = options["dataset_cache_dir"].glob("*.tokens")
    # A lease holds the job up as it looks for the store, which is emptied so that the job goes on to tokenise.
    with ThreadPoolExecutor() as pool, store.open("wb") as held:
        try:
            fcntl.fcntl(held, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(held, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        except OSError:
            pytest.skip("this file system has no leases")
        job = pool.submit(run, "data --dump", status=2, **options)
        while fcntl.fcntl(held, fcntl.F_GETLEASE) == fcntl.F_WRLCK and not job.done():
            time.sleep(0.01)
        write_lines(tmp_path / "other.jsonl", read_lines(PAIRS)[:3]).replace(data)
    assert "changed while it was read" in the_error(job.result())
    shutil.copy(PAIRS, data)
    assert dump(options).stdout == first.stdout


@pytest.mark.parametrize("change", [{"max_length": 24}, {"objective": "kto"}, {"eval_fraction": 3}])
def test_other_settings_get_rows_of_their_own(options, change):
    assert (
        dump(options).stdout
        != dump(options, **change).stdout
        == dump(options, dataset_cache_dir="off", **change).stdout
    )


def test_a_template_that_shows_the_clock_is_rendered_anew(options, tmp_path):
    data = write_lines(
        tmp_path / "chat.jsonl", [{"prompt": [{"role": "user", "content": "a"}], "chosen": "b", "rejected": "c"}]
    )
    for directive, is_cached in (("%Y", True), ("%s", False)):
        template = tmp_path / "clock.jinja"
        template.write_text(
            "{{ strftime_now('" + directive + "') }}{% for m in messages %}{{ m.content }}</s>{% endfor %}"
        )
        dump(options, dataset_name=data, chat_template=template)
        time.sleep(0 if is_cached else 1)
        assert (CACHED in dump(options, dataset_name=data, chat_template=template).stderr) == is_cached


def test_a_bad_row_that_was_skipped_once_is_still_refused(options):
    rows = read_lines(PAIRS)
    write_lines(options["dataset_name"], [*rows[:2], {"prompt": "a"}, *rows[2:]])
    dump(options, skip_bad_rows=True)
    refused = run("eval", status=2, device="cpu", **options)
    assert "pairs.jsonl, line 3" in the_error(refused)


def test_ranks_share_many_rounds_and_one_that_does_not_see_the_cache_gets_a_copy(options, tmp_path):
    rows = [{"prompt": f"row {i}:", "chosen": " a", "rejected": " b", "unused": "x" * 40_000} for i in range(400)]
    write_lines(options["dataset_name"], rows)
    options |= {"device": "cpu", "per_device_eval_batch_size": 100, "tensor_parallel_size": 1}
    alone = run("eval", **options | {"dataset_cache_dir": "off"})
    words = command("eval", **options | {"dataset_cache_dir": "cache"})
    (tmp_path / "elsewhere").mkdir()
    launch = ["mpirun", "--oversubscribe", "-np", 1, "--wdir", tmp_path, *words]
    shared = execute([*launch, ":", "-np", 2, "--wdir", tmp_path / "elsewhere", *words])
    assert json.loads(shared.stdout)["eval_loss"] == pytest.approx(json.loads(alone.stdout)["eval_loss"], rel=1e-5)
    assert not list((tmp_path / "elsewhere").iterdir())
    cached = dump(options, tensor_parallel_size=None)
    assert CACHED in cached.stderr and cached.stdout == dump(options, dataset_cache_dir="off").stdout


def test_a_cache_that_cannot_be_written_costs_only_a_warning(options):
    done = dump(options, dataset_cache_dir=options["dataset_name"] / "inside a file")
    assert "set dataset_cache_dir" in done.stderr and done.stdout == dump(options).stdout


def test_with_no_room_anywhere_the_message_says_where_to_make_some(options):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (8 << 20, 8 << 20))

    write_lines(options["dataset_name"], [{"prompt": "a", "notes": "x" * (1 << 20)}] * 20)
    done = execute(command("data", **options | {"objective": "grpo"}), status=1, preexec_fn=limit_files)
    assert "dataset_cache_dir or TMPDIR" in the_error(done)
    assert not list(options["dataset_cache_dir"].glob("*.tokens*"))


def test_damaged_tokens_are_never_used(options):
    first = dump(options)
    (store,) = options["dataset_cache_dir"].glob("*.tokens")
    whole = store.read_bytes()
    store.write_bytes(whole[:-1])
    assert dump(options).stdout == first.stdout
    store.write_bytes(whole[:9] + bytes([whole[9] ^ 1]) + whole[10:])
    assert "damaged" in the_error(run("data --dump", status=1, **options))
    assert dump(options).stdout == first.stdout


def test_only_stores_that_were_long_unused_are_removed(options):
    dump(options, max_length=24)
    cache = options["dataset_cache_dir"]
    (old,) = cache.glob("*.tokens")
    (cache / "mine.tokens").touch()
    dump(options)
    for file in cache.iterdir():
        os.utime(file, (0, 0))
    assert CACHED in dump(options).stderr
    assert not old.exists() and len(list(cache.glob("*.tokens"))) == 2
