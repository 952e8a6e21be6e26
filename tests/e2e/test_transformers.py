"""What preftune writes loads in transformers and PEFT, and means the same there."""

import json

import pytest

from harness import (
    MODELS,
    assert_same_run,
    copy_model,
    evaluate,
    merge,
    steps_of,
    train,
    write_lines,
)
from in_transformers import FAMILIES, ROWS, assert_same_logprobs, load, tokens_of

pytestmark = pytest.mark.peers

NEW_SPELLINGS = ["rope_parameters", "layer_types", "dtype"]
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
NF4 = [
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
]
# What no conformance case has. These start from random weights.
VARIANTS = {
    "biases": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False, "hidden_act": "gelu"},
    "yarn-padded": {"rope_parameters": YARN, "vocab_size": 320},
    "old-llama": {"without": NEW_SPELLINGS, "rope_theta": 1e3, "rope_scaling": {"type": "linear", "factor": 3.0}},
    "old-neox-serial": {
        "family": "gpt_neox",
        "without": NEW_SPELLINGS,
        "rotary_pct": 0.5,
        "rotary_emb_base": 300,
        "use_parallel_residual": False,
    },
    "old-gemma2-uncapped": {"family": "gemma2", "without": NEW_SPELLINGS, "final_logit_softcapping": None},
    "old-qwen2-window": {
        "family": "qwen2",
        "without": NEW_SPELLINGS,
        "use_sliding_window": True,
        "sliding_window": 9,
        "max_window_layers": 1,
    },
    "mistral-layer-types": {
        "family": "mistral",
        "sliding_window": 5,
        "layer_types": ["full_attention", "sliding_attention"],
    },
    "phi-qk-norm": {"family": "phi", "qk_layernorm": True},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_gets_the_same_log_probabilities(tmp_path, family):
    tuned = tmp_path / "run"
    train(tuned, layout="1x2", model_name_or_path=MODELS / family, adam_epsilon=1e-8, save_dtype=None)
    model, _ = load(tuned)
    assert_same_logprobs(model, tuned, tmp_path)


@pytest.mark.parametrize("variant", VARIANTS)
def test_other_configurations_mean_the_same_after_a_merge(tmp_path, variant):
    model = copy_model(tmp_path / "model", initializer_range=0.1, **VARIANTS[variant])
    train(tmp_path / "run", layout="1x2", model_name_or_path=model, random_init=True, adam_epsilon=1e-8)
    merge(tmp_path / "run/checkpoint-3", tmp_path / "merged", "--save_dtype", "fp16")
    assert_same_logprobs(load(tmp_path / "merged")[0], tmp_path / "merged", tmp_path)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {"lora_target_modules": "all-linear"}) for family in FAMILIES if family != "mixtral"),
        ("mixtral", {}),
        ("llama", {"lora_target_modules": r"model\.layers\.0\..*(q|down)_proj"}),
        ("llama", {"use_rslora": True, "lora_modules_to_save": "lm_head,embed_tokens,input_layernorm"}),
    ],
)
def test_peft_gets_the_same_log_probabilities(tmp_path, family, options):
    from peft import PeftModel

    tuned = tmp_path / "run"
    train(tuned, layout="1x2", model_name_or_path=MODELS / family, use_peft=True, adam_epsilon=1e-8, **options)
    assert_same_logprobs(PeftModel.from_pretrained(load(MODELS / family)[0], tuned), tuned, tmp_path)


def test_the_router_loss_and_its_gradient_are_those_of_transformers_row_by_row(tmp_path):
    import torch
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    folder, coefficient = MODELS / "mixtral", 1e4  # So large that the gradient is this loss's alone.
    options = {"model_name_or_path": folder, "dataset_name": write_lines(tmp_path / "rows", ROWS), "max_steps": 1}
    train(tmp_path / "run", layout="2x2", objective="dpo", beta=1e-6, router_aux_loss_coef=coefficient, **options)

    model = load(folder)[0].requires_grad_(True)
    losses = []
    for row in ROWS:
        texts = [tokens_of(folder, row["prompt"] + row[side] + "</s>") for side in ("chosen", "rejected")]
        sides = [model(ids[None], output_router_logits=True).router_logits for ids in texts]
        losses.append(load_balancing_loss_func(tuple(map(torch.cat, zip(*sides, strict=True))), 4, 2))
    loss = torch.stack(losses).mean()
    loss.backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters() if weight.grad is not None])
    (ours,) = steps_of(tmp_path / "run")
    assert ours["aux_loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert ours["grad_norm"] == pytest.approx(coefficient * norm.item(), rel=1e-4)


def test_a_generation_config_that_transformers_refuses_to_save_is_mended(tmp_path):
    from transformers import GenerationConfig

    model = copy_model(tmp_path / "model")
    broken = {"eos_token_id": 1, "pad_token_id": -1, "temperature": 0.6, "top_p": 0.9, "length_penalty": 2.0}
    (model / "generation_config.json").write_text(json.dumps(broken))
    with pytest.raises(ValueError, match="temperature"):
        GenerationConfig.from_pretrained(model).validate(strict=True)
    assert "temperature 0.6" in train(tmp_path / "run", model_name_or_path=model).stderr
    GenerationConfig.from_pretrained(tmp_path / "run").validate(strict=True)
    assert json.loads((tmp_path / "run/generation_config.json").read_text()) == {"eos_token_id": 1}


def test_an_old_pythia_folder_loads_and_is_written_clean(tmp_path):
    import torch
    from safetensors.torch import load_file

    model = copy_model(tmp_path / "model", "gpt_neox")
    weights = load_file(MODELS / "gpt_neox/model.safetensors")
    buffers = {
        "bias": torch.ones(1, 1, 4, 4).bool(),
        "masked_bias": torch.tensor(-1e9),
        "rotary_emb.inv_freq": torch.ones(8),
    }
    stored = weights | {f"gpt_neox.layers.0.attention.{name}": value for name, value in buffers.items()}
    torch.save({f"module._orig_mod.{name}": value for name, value in stored.items()}, model / "pytorch_model.bin")
    (model / "model.safetensors").unlink()
    train(tmp_path / "old", layout="1x2", model_name_or_path=model)
    train(tmp_path / "new", model_name_or_path=MODELS / "gpt_neox")
    assert_same_run(tmp_path / "old", tmp_path / "new")


def test_a_folder_that_is_already_quantised_trains_as_load_in_4bit_does(tmp_path):
    import torch
    from safetensors.torch import load_file, save_file

    # With a new adapter and no learning, merging gives the NF4 values themselves, from which the codes follow.
    options = {"use_peft": True, "max_length": 64}
    train(tmp_path / "none", load_in_4bit=True, learning_rate=0, max_steps=1, **options)
    merge(tmp_path / "none/checkpoint-1", tmp_path / "values", "--merge_lora", "--save_dtype", "fp32")
    values, stored = (load_file(folder / "model.safetensors") for folder in (tmp_path / "values", MODELS / "llama"))
    for name in [name for name in stored if name.endswith("proj.weight")]:
        blocks = values[name].reshape(-1, 64)
        scales = blocks.abs().amax(1)
        codes = ((blocks / scales[:, None]).reshape(-1, 1) - torch.tensor(NF4)).abs().argmin(1).to(torch.uint8)
        state = {"quant_type": "nf4", "blocksize": 64, "dtype": "bfloat16", "shape": list(values[name].shape)}
        stored[name] = (codes[::2] << 4 | codes[1::2])[:, None]
        stored[f"{name}.absmax"], stored[f"{name}.quant_map"] = scales, torch.tensor(NF4)
        stored[f"{name}.quant_state.bitsandbytes__nf4"] = torch.tensor(
            list(json.dumps(state).encode()), dtype=torch.uint8
        )
    scheme = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    model = copy_model(tmp_path / "model", quantization_config=scheme)
    save_file(stored, model / "model.safetensors")

    train(tmp_path / "stored", layout="1x2", model_name_or_path=model, **options)
    train(tmp_path / "loaded", load_in_4bit=True, **options)
    assert_same_run(tmp_path / "stored", tmp_path / "loaded")
    merge(tmp_path / "stored/checkpoint-3", tmp_path / "merged", "--merge_lora", "--save_dtype", "fp32")
    expected = evaluate(model_name_or_path=tmp_path / "stored")
    assert evaluate(model_name_or_path=tmp_path / "merged") == pytest.approx(expected, rel=1e-5, abs=1e-5)
