"""Every layout and every way of cutting a batch gives the run of one rank."""

import pytest

from harness import EMULATED_BIN, MODEL, assert_same_run, copy_model, evaluate, read_lines, run, the_error, train

# Biases, an untied head, one key-value head for all, and sizes that leave some of five ranks with nothing.
AWKWARD = {
    "attention_bias": True,
    "mlp_bias": True,
    "tie_word_embeddings": False,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "hidden_size": 36,
    "intermediate_size": 21,
    "initializer_range": 0.2,
}


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    folder = tmp_path_factory.mktemp("awkward")
    options = {"model_name_or_path": copy_model(folder / "model", **AWKWARD), "random_init": True, "max_length": 48}
    train(folder / "alone", **options)
    return folder / "alone", options


@pytest.mark.parametrize(
    "variant",
    [
        {"layout": "1x5"},
        {"layout": "2x2", "per_device_train_batch_size": 1},
        {"micro_batch_tokens": 100},
        {"layout": "1x5", "folder": EMULATED_BIN, "device": "cuda"},
        {"layout": "2x2", "folder": EMULATED_BIN, "device": "cuda", "collectives": "mpi"},
    ],
    ids=["idle-ranks", "single-rows", "few-tokens", "idle-gpus", "gpus-over-mpi"],
)
def test_an_awkward_model_trains_alike(tmp_path, awkward, variant):
    alone, options = awkward
    train(tmp_path, **options | variant)
    assert_same_run(tmp_path, alone)


def test_evaluation_counts_each_row_once():
    assert evaluate(layout="2x2", per_device_eval_batch_size=5) == pytest.approx(evaluate(), rel=1e-5, abs=1e-6)


def test_tensor_parallelism_divides_the_memory(tmp_path):
    peaks = []
    for layout in ("1x1", "1x3"):
        train(tmp_path / layout, layout=layout, max_steps=1)
        peaks.append(read_lines(tmp_path / layout / "metrics.jsonl")[0]["peak_memory_bytes"])
    assert peaks[1] < 0.6 * peaks[0]


def test_the_default_global_batch_follows_the_ranks(tmp_path):
    sizes = {"global_batch_size": None, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}
    train(tmp_path, layout="2x1", max_steps=1, **sizes)
    assert "global_batch_size: 12\n" in (tmp_path / "recipe.yaml").read_text()


def test_a_tensor_size_that_does_not_divide_is_refused():
    done = run("generate", status=2, layout="3x1", model_name_or_path=MODEL, tensor_parallel_size=2)
    assert "one of 1, 3" in the_error(done)
