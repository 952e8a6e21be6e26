"""8-bit moments and offloaded state: on any layout, through a checkpoint, and against the fp32 optimiser."""

import math
import statistics

import pytest

from harness import ON_EMULATOR, copy_model, read_lines, read_weights, steps_of, train

# Epsilon is small here, so that the second moment decides the size of an update.
FP32 = {"adam_epsilon": 1e-6, "max_steps": 4, "save_steps": 2, "max_length": 48, "weight_decay": 0.1}
EIGHT = FP32 | {"optim": "adamw_bnb_8bit"}


def trained(output, **options):
    train(output, **options)
    return output


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("alone"), **EIGHT)


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("sharded"), layout="2x2", zero_stage=3, **EIGHT)


@pytest.fixture(scope="module")
def fp32(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("fp32"), **FP32)


def assert_same_but_for_a_few_codes(got, expected):
    """Gradients differ in their last bits, so a few moments round the other way. That moves a weight by a few per cent
    of a step. Other blocks, scales or noise would move many."""
    assert steps_of(got)[-1]["loss"] == pytest.approx(steps_of(expected)[-1]["loss"], rel=1e-5)
    ours, theirs = read_weights(got), read_weights(expected)
    assert ours.keys() == theirs.keys()
    for name, values in theirs.items():
        gaps = [abs(a - b) for a, b in zip(ours[name], values, strict=True)]
        assert sum(gap > 3e-6 for gap in gaps) <= 1 + len(gaps) / 200, name
        assert max(gaps) < 5e-4, name


def distance(one, other):
    """The root mean square of the difference between two runs' weights."""
    ours, theirs = read_weights(one), read_weights(other)
    return math.sqrt(sum(math.dist(ours[name], theirs[name]) ** 2 for name in ours) / sum(map(len, ours.values())))


@pytest.mark.parametrize(
    "variant",
    [
        {"layout": "2x2", "zero_stage": 0},
        {"layout": "2x2", "zero_stage": 1},
        {"layout": "1x3"},
        {"layout": "2x2", "zero_stage": 2, "offload_optimizer": True} | ON_EMULATOR,
    ],
    ids=["stage-0", "stage-1", "tensor", "offloaded-from-gpus"],
)
def test_eight_bits_train_alike_on_every_layout(tmp_path, alone, variant):
    assert_same_but_for_a_few_codes(trained(tmp_path, **EIGHT | variant), alone)


def test_eight_bits_train_alike_with_everything_sharded(sharded, alone):
    assert_same_but_for_a_few_codes(sharded, alone)


@pytest.mark.parametrize("adapter", [{}, {"use_peft": True, "lora_r": 3, "lora_dropout": 0}], ids=["all", "lora"])
def test_blocks_may_be_cut_anywhere(tmp_path, adapter):
    # Rows of odd lengths, and a key-value head on both ranks that starts inside a block.
    sizes = {"head_dim": 16, "hidden_size": 37, "intermediate_size": 21, "mlp_bias": True}
    model = copy_model(tmp_path / "model", initializer_range=0.2, **sizes)
    options = EIGHT | {"model_name_or_path": model, "random_init": True} | adapter
    cut = options | {"layout": "2x2", "zero_stage": 1}
    assert_same_but_for_a_few_codes(trained(tmp_path / "cut", **cut), trained(tmp_path / "alone", **options))
    train(tmp_path / "resumed", resume_from_checkpoint=tmp_path / "cut/checkpoint-2", **cut)
    assert read_weights(tmp_path / "resumed") == read_weights(tmp_path / "cut")


def test_on_the_same_layout_eight_bits_resume_bit_for_bit(tmp_path, sharded):
    train(tmp_path, layout="2x2", zero_stage=3, resume_from_checkpoint=sharded / "checkpoint-2", **EIGHT)
    assert read_weights(tmp_path) == read_weights(sharded)
    assert steps_of(tmp_path) == steps_of(sharded)[2:]


def test_eight_bits_resume_on_another_layout(tmp_path, sharded):
    train(tmp_path, layout="1x3", resume_from_checkpoint=sharded / "checkpoint-2", **EIGHT)
    assert_same_but_for_a_few_codes(tmp_path, sharded)


def test_a_run_may_change_the_width_of_its_moments(tmp_path, alone, fp32):
    # The weights have moved by about 4e-3. Rounding the moments is worth one or two per cent of that.
    assert 1e-5 < distance(alone, fp32) < 1e-4
    narrowed = trained(tmp_path / "narrowed", resume_from_checkpoint=fp32 / "checkpoint-2", **EIGHT)
    assert 1e-5 < distance(narrowed, fp32) < 1e-4
    widened = trained(tmp_path / "widened", resume_from_checkpoint=alone / "checkpoint-2", **FP32)
    assert 1e-6 < distance(widened, alone) < 2e-5


def test_eight_bits_save_nearly_six_bytes_a_parameter(alone, fp32):
    small, large = (read_lines(run / "metrics.jsonl")[-1]["peak_memory_bytes"] for run in (alone, fp32))
    assert (large - small) / sum(map(len, read_weights(alone).values())) == pytest.approx(8 - 2.03, abs=0.05)


@pytest.mark.parametrize("options", [FP32, EIGHT], ids=["fp32", "eight-bits"])
def test_offloading_changes_no_bit_and_resumes(tmp_path, alone, fp32, options):
    kept = alone if options is EIGHT else fp32
    train(tmp_path, offload_optimizer=True, resume_from_checkpoint=kept / "checkpoint-2", **options)
    assert read_weights(tmp_path) == read_weights(kept)
    peaks = [read_lines(run / "metrics.jsonl")[-1]["peak_memory_bytes"] for run in (tmp_path, kept)]
    assert peaks[0] < peaks[1]


def test_eight_bits_end_within_two_per_cent_of_the_fp32_loss(tmp_path):
    # Five steps are an epoch, so each mean is over all rows.
    options = {"max_steps": 40, "max_length": 48, "learning_rate": 1e-3, "adam_epsilon": 1e-8, "save_strategy": "no"}
    ends = []
    for optim in ("adamw_torch", "paged_adamw_8bit"):
        losses = [row["loss"] for row in steps_of(trained(tmp_path / optim, optim=optim, **options))]
        ends.append(statistics.mean(losses[-5:]))
        assert ends[-1] < 0.7 * losses[0]
    assert ends[1] != ends[0]
    assert ends[1] == pytest.approx(ends[0], rel=0.02)
