"""report_to: tensorboard, read back by the published formats of TFRecord and of the Event message."""

import struct
import time

import pytest

from harness import PAIRS, read_lines, train

EVENTS = {"report_to": "tensorboard", "max_length": 24, "global_batch_size": 2, "lr_scheduler_type": "constant"}


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc ^ 0xFFFFFFFF


def checked(raw, start, size):
    data, crc = raw[start : start + size], crc32c(raw[start : start + size])
    assert struct.unpack_from("<I", raw, start + size)[0] == ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32
    return data


def records_in(raw):
    while raw:
        (length,) = struct.unpack("<Q", checked(raw, 0, 8))
        yield checked(raw, 12, length)
        raw = raw[16 + length :]


def varint(raw):
    size = next(index for index, byte in enumerate(raw) if byte < 128) + 1
    return sum((byte & 127) << 7 * index for index, byte in enumerate(raw[:size])), raw[size:]


def fields_of(raw):
    """Of a message of Protocol Buffers, as pairs of a field's number and its value."""
    while raw:
        key, raw = varint(raw)
        if key & 7 == 0:
            value, raw = varint(raw)
        else:
            size, raw = varint(raw) if key & 7 == 2 else ({1: 8, 5: 4}[key & 7], raw)
            value, raw = raw[:size], raw[size:]
        yield key >> 3, value


def scalars_in(file):
    """For each event, its step and its values by tag."""
    version, *events = (dict(fields_of(record)) for record in records_in(file.read_bytes()))
    assert version[3] == b"brain.Event:2"
    for event in events:
        assert 0 <= time.time() - struct.unpack("<d", event[1])[0] < 3600
        values = [dict(fields_of(value)) for _, value in fields_of(event[5])]
        yield event[2], {value[1].decode(): struct.unpack("<f", value[2])[0] for value in values}


def assert_events_repeat_metrics(file, output):
    expected = []
    for line in read_lines(output / "metrics.jsonl"):
        step = line.pop("step")
        tags = {key.replace("_", "/", 1) if key.startswith("eval_") else f"train/{key}": line[key] for key in line}
        expected.append((step, pytest.approx(tags, rel=1e-6)))
    assert list(scalars_in(file)) == expected != []


def test_the_checksum_is_castagnolis():
    assert crc32c(b"123456789") == 0xE3069283


def test_events_repeat_the_metrics_and_a_resume_drops_what_it_does_again(tmp_path):
    options = EVENTS | {"eval_dataset_name": PAIRS, "eval_steps": 2, "eval_samples": 0, "save_steps": 2}
    train(tmp_path, **options | {"max_steps": 4})
    (first,) = (tmp_path / "runs").glob("events.out.tfevents.*")
    assert_events_repeat_metrics(first, tmp_path)
    before = list(scalars_in(first))

    first.write_bytes(first.read_bytes()[:-7])  # As if the job had been killed in a write.
    train(tmp_path, resume_from_checkpoint=tmp_path / "checkpoint-2", **options | {"max_steps": 5})
    (second,) = (tmp_path / "runs").iterdir()
    assert second.name > first.name
    assert_events_repeat_metrics(second, tmp_path)
    after = list(scalars_in(second))
    assert [step for step, _ in after] == [1, 2, 2, 3, 4, 4, 5, 5] and after[:3] == before[:3]


def test_runs_share_a_logging_dir_and_a_fresh_start_replaces_its_own_file(tmp_path):
    options = EVENTS | {"logging_dir": tmp_path / "logs", "overwrite_output_dir": True, "save_strategy": "no"}
    for name, steps in (("a", 3), ("b", 2), ("a", 1)):
        train(tmp_path / name, **options | {"max_steps": steps})
    for file, name in zip(sorted((tmp_path / "logs").iterdir()), "ba", strict=True):
        assert_events_repeat_metrics(file, tmp_path / name)
        assert not (tmp_path / name / "runs").exists()


def test_a_run_that_comes_back_after_a_failed_overwrite_has_its_events(tmp_path):
    train(tmp_path, **EVENTS)
    failing = {"overwrite_output_dir": True, "loss_watchdog_threshold": 0.001, "seed": 1}
    assert "the earlier run is back" in train(tmp_path, status=1, **EVENTS | failing).stderr
    (file,) = (tmp_path / "runs").iterdir()
    assert_events_repeat_metrics(file, tmp_path)
