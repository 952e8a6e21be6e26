"""Muon and the warm-up, stable, decay schedule: against PyTorch and transformers, and on every layout."""

import math

import pytest

from harness import (
    CONFORMANCE,
    MODEL,
    MODELS,
    ON_EMULATOR,
    read_weights,
    steps_of,
    the_error,
    train,
    write_lines,
)
from in_transformers import ROWS, load, tokens_of

MUON = {"optim": "muon", "weight_decay": 0.1, "max_length": 48, "save_steps": 1, "learning_rate": 1e-3}


def assert_same_update(got, expected, start, tolerance):
    """Each tensor's change from `start` has a relative error below `tolerance`."""
    assert got.keys() == expected.keys()
    for name, values in expected.items():
        assert math.dist(got[name], values) <= tolerance * math.dist(values, start[name]), name


@pytest.mark.peers
@pytest.mark.parametrize("rounds_to_bf16", [False, True])
def test_muon_matches_pytorch(tmp_path, monkeypatch, rounds_to_bf16):
    """PyTorch always orthogonalises in bf16, so the exact comparison takes that rounding away."""
    import torch

    rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in ROWS]
    options = {"objective": "sft", "dataset_name": write_lines(tmp_path / "rows.jsonl", rows), "max_length": 512}
    options |= {"global_batch_size": len(rows), "lr_scheduler_type": "constant", "muon_momentum": 0.9}
    train(tmp_path / "run", **MUON | options)

    if not rounds_to_bf16:
        monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    model = load(MODEL)[0].requires_grad_(True)
    named = dict(model.named_parameters())
    start = {name: values.flatten().tolist() for name, values in named.items()}
    hidden = [values for name, values in named.items() if values.ndim == 2 and "embed" not in name]
    others = [
        {"params": [values], "weight_decay": 0.1 * (values.ndim == 2)}
        for name, values in named.items()
        if "proj" not in name
    ]
    optimizers = [
        torch.optim.Muon(hidden, lr=1e-3, weight_decay=0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, lr=1e-3, eps=5e-3),
    ]
    for step in steps_of(tmp_path / "run"):
        losses = []
        for row in rows:
            ids = tokens_of(MODEL, row["prompt"] + row["completion"] + "</s>")
            of_tokens = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
            losses.append(of_tokens[len(tokens_of(MODEL, row["prompt"])) - 1 :])
        loss = torch.cat(losses).mean()
        assert step["loss"] == pytest.approx(loss.item(), rel=2e-3 if rounds_to_bf16 else 1e-5)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    theirs = {name: values.flatten().tolist() for name, values in named.items()}
    assert_same_update(read_weights(tmp_path / "run"), theirs, start, 0.1 if rounds_to_bf16 else 1e-3)


@pytest.mark.parametrize(
    ("job", "variant"),
    [
        ({}, {"layout": "4x2", "zero_stage": 3, "zero_group_size": 2, "context_parallel_size": 2}),
        ({"model_name_or_path": MODELS / "mixtral"}, {"layout": "1x3"}),
        ({"model_name_or_path": CONFORMANCE / "current/models/qwen3_next"}, {"layout": "3x1", "zero_stage": 1}),
        ({"use_peft": "true", "lora_target_modules": "all-linear"}, {"layout": "2x2", "zero_stage": 2, **ON_EMULATOR}),
    ],
    ids=["every-axis", "experts", "delta-net", "lora-cuda"],
)
def test_muon_is_the_same_on_every_layout_and_after_a_resume(tmp_path, job, variant):
    options = MUON | job | {"max_steps": 2, "lr_scheduler_type": "constant"}
    train(tmp_path / "start", **options | {"learning_rate": 0, "max_steps": 1})
    train(tmp_path / "alone", **options)
    train(tmp_path / "first", **options | variant)
    train(tmp_path / "resumed", resume_from_checkpoint=tmp_path / "first/checkpoint-1", **options)
    start, alone = read_weights(tmp_path / "start"), read_weights(tmp_path / "alone")
    for name in ("first", "resumed"):
        assert_same_update(read_weights(tmp_path / name), alone, start, 1e-3)


def test_muon_in_bf16_follows_fp32_and_resumes_with_the_same_bits(tmp_path):
    train(tmp_path / "fp32", **MUON)
    train(tmp_path / "bf16", precision="bf16", **MUON)
    train(tmp_path / "resumed", precision="bf16", resume_from_checkpoint=tmp_path / "bf16/checkpoint-1", **MUON)
    assert read_weights(tmp_path / "resumed") == read_weights(tmp_path / "bf16")
    train(tmp_path / "start", **MUON | {"learning_rate": 0, "max_steps": 1})
    assert_same_update(*(read_weights(tmp_path / name) for name in ("bf16", "fp32", "start")), 0.35)


@pytest.mark.parametrize(("then", "now"), [("muon", "adamw_torch"), ("adamw_torch", "muon")])
def test_one_optimisers_state_is_never_taken_for_the_others(tmp_path, then, now):
    train(tmp_path, optim=then, max_steps=1)
    later = {"optim": now, "resume_from_checkpoint": "auto"}
    assert "set changed_resume to allow" in the_error(train(tmp_path, status=2, **later))
    assert "the optimizer starts afresh" in train(tmp_path, changed_resume="allow", **later).stderr
    assert "# After step 1, the optimizer started afresh." in (tmp_path / "recipe.yaml").read_text()


@pytest.mark.peers
@pytest.mark.parametrize(
    "kwargs",
    [
        {"num_decay_steps": 4},
        {
            "num_decay_steps": 3,
            "num_stable_steps": 2,
            "min_lr_ratio": 0.1,
            "warmup_type": "cosine",
            "decay_type": "1-sqrt",
        },
        {"num_decay_steps": 9, "warmup_type": "1-sqrt", "decay_type": "linear"},
    ],
)
def test_warmup_stable_decay_matches_transformers(tmp_path, kwargs):
    import torch
    from transformers import get_scheduler

    options = {"lr_scheduler_type": "warmup_stable_decay", "warmup_steps": 3, "max_steps": 10, "max_length": 16}
    train(tmp_path, lr_scheduler_kwargs=str(kwargs), **options)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=3e-3)
    (share_at,) = get_scheduler("warmup_stable_decay", optimizer, 3, 10, scheduler_specific_kwargs=kwargs).lr_lambdas
    rates = [step["learning_rate"] for step in steps_of(tmp_path)]
    assert rates == pytest.approx([3e-3 * share_at(step) for step in range(10)], rel=1e-9, abs=1e-15)


def test_a_stable_run_that_is_lengthened_before_its_decay_is_the_longer_run(tmp_path):
    options = {"lr_scheduler_type": "warmup_stable_decay", "num_decay_steps": 2, "save_steps": 2, "max_length": 16}
    train(tmp_path / "long", max_steps=6, **options)
    train(tmp_path / "short", max_steps=4, **options)
    train(tmp_path / "longer", max_steps=6, resume_from_checkpoint=tmp_path / "short/checkpoint-2", **options)
    assert read_weights(tmp_path / "longer") == read_weights(tmp_path / "long")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optim": "muon", "offload_optimizer": "true"}, "Muon keeps its state on the device"),
        ({"muon_momentum": 0.9}, "optim is not muon"),
        ({"lr_scheduler_type": "warmup_stable_decay"}, "needs num_decay_steps"),
        ({"num_decay_steps": 2}, "lr_scheduler_type is not warmup_stable_decay"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, options, message):
    assert message in the_error(train(tmp_path, status=2, **options))
