"""What is particular to the models with a gated delta net. test_families.py has what they share with the others."""

import json

import pytest

from gradients import stored_tensors
from harness import (
    CONFORMANCE,
    PAIRS,
    evaluate,
    merge,
    read_lines,
    read_weights,
    steps_of,
    the_error,
    train,
    write_lines,
)

QWEN = CONFORMANCE / "current/models/qwen3_5"


def copy_with(folder, **changes):
    folder.mkdir()
    for file in QWEN.iterdir():
        (folder / file.name).write_bytes(file.read_bytes())
    config = json.loads((QWEN / "config.json").read_text())
    config["text_config"] |= changes
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_many_short_rows_fit_a_plan_for_long_ones_and_train_as_they_do_one_by_one(tmp_path):
    """Each answer needs a state of its own, so these are run in several waves."""
    short = [{"prompt": "a", "chosen": f" {i}", "rejected": " b"} for i in range(59)]
    rows = write_lines(tmp_path / "rows.jsonl", [read_lines(PAIRS)[0], *short])
    options = {"model_name_or_path": QWEN, "dataset_name": rows, "global_batch_size": 60, "max_steps": 2}
    train(tmp_path / "together", per_device_train_batch_size=60, micro_batch_tokens=512, **options)
    train(tmp_path / "apart", per_device_train_batch_size=1, **options)
    for together, apart in zip(steps_of(tmp_path / "together"), steps_of(tmp_path / "apart"), strict=True):
        assert [together["loss"], together["grad_norm"]] == pytest.approx([apart["loss"], apart["grad_norm"]], rel=1e-5)


def test_default_adapters_reach_every_layer(tmp_path):
    train(tmp_path, model_name_or_path=QWEN, use_peft=True, max_steps=1)
    assert {name.split(".layers.")[1][0] for name in read_weights(tmp_path)} == {"0", "1", "2"}


def test_from_random_weights_the_delta_net_learns_at_the_first_step(tmp_path):
    options = {"model_name_or_path": QWEN, "random_init": True, "max_steps": 1, "warmup_steps": 0}
    for name, rate in (("still", 0), ("moved", 1e-2)):
        train(tmp_path / name, learning_rate=rate, **options)
    still, moved = read_weights(tmp_path / "still"), read_weights(tmp_path / "moved")
    assert [name for name in still if "linear_attn" in name and still[name] == moved[name]] == []


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("linear_key_head_dim", 72),
        ("linear_value_head_dim", 256),
        ("linear_conv_kernel_dim", 5),
        ("linear_num_value_heads", 3),
        ("hidden_act", "gelu"),
        ("layer_types", ["linear_attention", "sliding_attention", "linear_attention"]),
    ],
)
def test_a_shape_that_the_kernels_lack_is_refused_by_its_key(tmp_path, key, value):
    model = copy_with(tmp_path / "model", **{key: value})
    assert key in the_error(train(tmp_path / "run", model_name_or_path=model, status=2))


@pytest.mark.peers
def test_the_layers_that_predict_further_tokens_are_written_as_they_were(tmp_path):
    import torch
    from safetensors.torch import load_file, save_file

    from tiny_models import make_model

    base = make_model(tmp_path / "base", "qwen3_5_moe")
    further = {"mtp.fc.weight": torch.randn(4, 8), "mtp.layers.0.mlp.experts.gate_up_proj": torch.randn(2, 4, 8)}
    save_file(load_file(base / "model.safetensors") | further, base / "model.safetensors", {"format": "pt"})
    train(tmp_path / "run", model_name_or_path=base, max_steps=1, weight_decay=0.1)
    written = load_file(tmp_path / "run/model.safetensors")
    assert all(torch.equal(written[name], tensor) for name, tensor in further.items())


@pytest.mark.peers
def test_the_written_tokenizer_file_cuts_words_as_transformers_does_for_this_family(tmp_path):
    from transformers import AutoTokenizer

    from in_transformers import tokens_of

    train(tmp_path, model_name_or_path=QWEN, max_steps=1)
    text = "It's 1234 cafe\u0301s.\n\n" + " ".join(row["prompt"] + row["chosen"] for row in read_lines(PAIRS)[:5])
    theirs = AutoTokenizer.from_pretrained(QWEN)(text).input_ids
    assert tokens_of(QWEN, text).tolist() != theirs
    assert tokens_of(tmp_path, text).tolist() == AutoTokenizer.from_pretrained(tmp_path)(text).input_ids == theirs


@pytest.mark.peers
def test_an_adapter_that_was_trained_without_the_tower_merges_into_the_published_model(tmp_path):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    from in_transformers import assert_same_logprobs
    from tiny_models import make_model

    base, merged = make_model(tmp_path / "base", "qwen3_5"), tmp_path / "merged"
    (base / "video_preprocessor_config.json").write_text("{}")
    config = LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "in_proj_qkv"], init_lora_weights=False)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).requires_grad_(False)
    model.save_pretrained(tmp_path / "adapter")
    assert not any("language_model" in name for name in read_weights(tmp_path / "adapter"))
    merge(tmp_path / "adapter", merged, "--merge_lora", "--save_dtype", "fp32")
    assert_same_logprobs(model, merged, tmp_path)
    assert (merged / "video_preprocessor_config.json").exists()


def test_shards_that_are_named_as_qwens_move_aside_with_their_index(tmp_path):
    folder, shard = copy_with(tmp_path / "run"), "model.safetensors-00001-of-00001.safetensors"
    index = {"weight_map": dict.fromkeys(stored_tensors(folder / "model.safetensors"), shard)}
    (folder / "model.safetensors").rename(folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    train(folder, overwrite_output_dir=True, max_steps=1)
    assert evaluate(model_name_or_path=folder / "earlier-model") == evaluate(model_name_or_path=QWEN)
