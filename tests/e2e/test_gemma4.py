"""What only Gemma 4 has, beyond the tests that test_families.py runs on every family."""

import json

import pytest

from harness import CONFORMANCE, ON_GPUS, evaluate, merge, read_weights, run, the_error, train
from in_transformers import ROWS, assert_same_logprobs, load
from tiny_models import make_model

DENSE, MIXTURE = (CONFORMANCE / "current/models" / name for name in ("gemma4", "gemma4-moe"))
SHORT = {"max_length": 48, "max_steps": 2}


def adapted_in(folder):
    """The modules' names inside their layers."""
    names = [name.removesuffix(".lora_A.weight") for name in read_weights(folder) if ".lora_A." in name]
    return {name.partition(".layers.")[2].partition(".")[2] or name.rpartition(".")[2] for name in names}


@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_bnb_8bit"])
def test_a_checkpoint_holds_the_layer_scalars_and_no_update_changes_them(tmp_path, optim):
    options = {"model_name_or_path": MIXTURE, "weight_decay": 0.5, "optim": optim}
    train(tmp_path / "start", **options | SHORT | {"learning_rate": 1e-30})
    train(tmp_path / "run", layout="2x1", zero_stage=3, **options | SHORT)
    merge(tmp_path / "run/checkpoint-2", tmp_path / "merged")
    before, after = read_weights(tmp_path / "start"), read_weights(tmp_path / "merged")
    scalars = {f"model.layers.{layer}.layer_scalar" for layer in range(2)}
    assert {name for name in before if before[name] == after[name]} == scalars


@pytest.mark.parametrize("model", [DENSE, MIXTURE], ids=lambda model: model.name)
def test_the_cuda_sources_sample_what_the_cpu_does(model):
    lines = "".join(json.dumps({"prompt": row["prompt"]}) + "\n" for row in ROWS[:2])
    options = {"model_name_or_path": model, "precision": "fp32", "num_generations": 2, "max_new_tokens": 6}
    on_cpu, on_gpu = (
        [
            json.loads(line)["completion_ids"]
            for line in run("generate", stdin=lines, **options | more).stdout.splitlines()
        ]
        for more in ({"device": "cpu"}, ON_GPUS)
    )
    assert on_gpu == on_cpu != []


@pytest.mark.peers
@pytest.mark.parametrize(
    ("family", "targets", "some", "spared"),
    [
        ("gemma4", None, {"self_attn.q_proj", "self_attn.v_proj"}, "self_attn.k_proj"),
        ("gemma4", "all-linear", {"per_layer_model_projection", "per_layer_input_gate"}, "embed_tokens_per_layer"),
        ("gemma4_text", "all-linear", {"mlp.down_proj", "self_attn.k_proj"}, "experts"),
        ("gemma4_text", "down_proj,proj", {"mlp.down_proj", "router.proj"}, "experts"),
        ("gemma4_text", "gate_up_proj,down_proj", {"mlp.down_proj", "experts", "experts.base_layer"}, "mlp.up_proj"),
    ],
)
def test_a_new_adapter_takes_the_modules_that_peft_would_and_is_the_same_model_there(
    tmp_path, family, targets, some, spared
):
    from peft import PeftModel

    base, tuned, merged = make_model(tmp_path / "model", family), tmp_path / "run", tmp_path / "merged"
    options = {"use_peft": True, "lora_r": 3, "lora_target_modules": targets, "learning_rate": 0.03}
    train(tuned, layout="1x2", model_name_or_path=base, **options | SHORT)
    assert some <= adapted_in(tuned) and spared not in adapted_in(tuned)
    merge(tuned, merged, "--merge_lora", "--save_dtype", "fp32")
    assert_same_logprobs(PeftModel.from_pretrained(load(base)[0], tuned), merged, tmp_path)
    expected = evaluate(model_name_or_path=merged)
    assert evaluate(model_name_or_path=tuned) == pytest.approx(expected, rel=1e-5, abs=1e-5)


@pytest.mark.peers
def test_keys_and_values_that_a_file_holds_for_a_reusing_layer_pass_through(tmp_path):
    from safetensors.torch import load_file, save_file

    base = make_model(tmp_path / "model", "gemma4")
    expected = evaluate(model_name_or_path=base)
    tensors = {name: tensor.clone() for name, tensor in load_file(base / "model.safetensors").items()}
    unused = {
        name.replace("layers.0.", "layers.2."): 2 * tensor
        for name, tensor in tensors.items()
        if "language_model.layers.0.self_attn." in name and name.split(".")[-2] in ("k_proj", "v_proj", "k_norm")
    }
    save_file(tensors | unused, base / "model.safetensors", {"format": "pt"})
    assert evaluate(model_name_or_path=base) == expected
    train(tmp_path / "run", model_name_or_path=base, **SHORT)
    before, after = read_weights(base), read_weights(tmp_path / "run")
    assert len(unused) == 3 and all(before[name] == after[name] for name in unused)


@pytest.mark.peers
def test_the_per_layer_table_grows_with_the_vocabulary(tmp_path):
    options = SHORT | {"model_name_or_path": DENSE, "special_tokens": "{pad_token: <new>}"}
    train(tmp_path / "full", layout="1x2", **options)
    saved = {"use_peft": True, "lora_modules_to_save": "embed_tokens,lm_head"}
    needed = {"special_tokens": "{eos_token: <new>}"}
    assert "all embeddings" in the_error(train(tmp_path / "frozen", status=2, **options | saved | needed))
    saved["lora_modules_to_save"] += ",embed_tokens_per_layer"
    train(tmp_path / "lora", **options | saved)
    merge(tmp_path / "lora", tmp_path / "merged", "--merge_lora", "--save_dtype", "fp32")
    for folder in (tmp_path / "full", tmp_path / "merged"):
        model = load(folder)[0]
        assert model.get_per_layer_input_embeddings().num_embeddings == 302
        assert_same_logprobs(model, folder, tmp_path)
