"""transformers and PEFT hold all of a layer's experts in one tensor. Such models and adapters, in both directions."""

import pytest

from harness import MODELS, evaluate, merge, steps_of, the_error, train
from in_transformers import assert_same_logprobs, load
from tiny_models import make_model

pytestmark = pytest.mark.peers
FUSED = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
ADAPTERS = {
    "all-linear": {"target_modules": "all-linear"},  # PEFT doubles the rank of gate_up_proj.
    "rslora": {"target_modules": "all-linear", "use_rslora": True},
    "parameters": {"target_modules": ["q_proj"], "target_parameters": FUSED},
    "gate_up alone": {"target_modules": [], "target_parameters": FUSED[:1]},
    "down alone": {"target_modules": [], "target_parameters": FUSED[1:]},
}


@pytest.fixture(scope="module", params=["mixtral", "qwen3_moe", "gpt_oss", "qwen3_next", "qwen3_5_moe_text"])
def base(request, tmp_path_factory):
    if request.param == "mixtral":
        return MODELS / "mixtral"
    return make_model(tmp_path_factory.mktemp("experts") / "model", request.param)


def peft_adapter(base, folder, **settings):
    import torch
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    model = get_peft_model(
        load(base)[0], LoraConfig(task_type="CAUSAL_LM", r=3, lora_alpha=2, init_lora_weights=False, **settings)
    )
    model.save_pretrained(folder)
    return model.requires_grad_(False)


def test_a_model_with_fused_experts_scores_as_it_does_with_separate_ones(base, tmp_path):
    model, tokenizer = load(base)
    model.save_pretrained(tmp_path, save_original_format=False)
    tokenizer.save_pretrained(tmp_path)
    assert evaluate(model_name_or_path=tmp_path, tokenizer_name_or_path=base) == evaluate(model_name_or_path=base)


@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_of_peft_scores_and_merges_as_it_does_there(base, kind, tmp_path):
    model = peft_adapter(base, tmp_path / "adapter", **ADAPTERS[kind])
    merge(tmp_path / "adapter", tmp_path / "merged", "--merge_lora", "--save_dtype", "fp32")
    assert_same_logprobs(model, tmp_path / "merged", tmp_path)
    expected = evaluate(model_name_or_path=tmp_path / "merged")
    assert evaluate(model_name_or_path=tmp_path / "adapter") == pytest.approx(expected, rel=1e-5, abs=1e-5)


@pytest.mark.parametrize("start", ["new", "from PEFT"])
def test_an_adapter_trained_here_is_the_same_model_in_peft(base, start, tmp_path):
    from peft import PeftModel

    options = {"lora_target_modules": "all-linear"}
    if start == "from PEFT":
        peft_adapter(base, tmp_path / "first", **ADAPTERS["all-linear"])
        options = {"lora_model_dir": tmp_path / "first", "lora_alpha": 2}
    train(tmp_path / "run", layout="1x2", model_name_or_path=base, use_peft=True, lora_r=3, **options)
    assert steps_of(tmp_path / "run")[-1]["grad_norm"] > 0
    merge(tmp_path / "run", tmp_path / "merged", "--merge_lora", "--save_dtype", "fp32")
    assert_same_logprobs(PeftModel.from_pretrained(load(base)[0], tmp_path / "run"), tmp_path / "merged", tmp_path)


@pytest.mark.parametrize(
    ("family", "targets", "layout", "rslora"),
    [
        ("gpt_oss", "q_proj,gate_up_proj,down_proj,router", "1x2", False),
        ("gpt_oss", "gate_up_proj", "1x3", False),
        ("gpt_oss", r".*\.0\.mlp.*down_proj|.*\.1\.mlp.*gate_up_proj", "1x1", False),
        ("qwen3_5_moe", "in_proj_qkv,gate_up_proj,down_proj,gate", "1x2", False),
        ("qwen3_5_moe", "gate_up_proj", "1x1", True),
    ],
)
def test_adapters_on_experts_are_written_as_peft_holds_them(family, targets, layout, rslora, tmp_path):
    from peft import PeftModel

    base, tuned, merged = make_model(tmp_path / "model", family), tmp_path / "run", tmp_path / "merged"
    options = {"use_peft": True, "lora_r": 3, "lora_target_modules": targets, "learning_rate": 0.03}
    train(tuned, layout=layout, model_name_or_path=base, use_rslora=rslora, **options)
    merge(tuned / "checkpoint-3", merged, "--merge_lora", "--save_dtype", "fp32")
    assert_same_logprobs(PeftModel.from_pretrained(load(base)[0], tuned), merged, tmp_path)
    expected = evaluate(model_name_or_path=merged)
    assert expected != pytest.approx(evaluate(model_name_or_path=base), rel=1e-3)
    assert evaluate(model_name_or_path=tuned) == pytest.approx(expected, rel=1e-5, abs=1e-5)
    merge(tuned / "checkpoint-3", tmp_path / "adapter")
    for file in ("adapter_model.safetensors", "adapter_config.json"):
        assert (tmp_path / "adapter" / file).read_bytes() == (tuned / file).read_bytes()


def test_an_adapter_on_some_of_a_gpt_oss_layers_experts_is_refused(tmp_path):
    options = {"model_name_or_path": make_model(tmp_path / "model", "gpt_oss"), "use_peft": True, "status": 2}
    error = the_error(train(tmp_path / "run", lora_target_modules="experts.0.down_proj", **options))
    assert "experts.1.down_proj" in error


def test_an_adapter_on_fused_experts_is_refused_by_a_dense_model(tmp_path):
    peft_adapter(MODELS / "mixtral", tmp_path / "adapter", **ADAPTERS["down alone"])
    error = the_error(train(tmp_path / "run", lora_model_dir=tmp_path / "adapter", status=2))
    assert "no such experts" in error
