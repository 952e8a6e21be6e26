"""Phi-3 has no conformance case, so a tiny one that transformers makes is trained both here and there."""

import json

import pytest

from harness import MODEL, RECIPE, copy_model, evaluate, merge, run, steps_of, the_error, train, write_lines
from in_transformers import ROWS, assert_same_logprobs, load, tokens_of

pytestmark = pytest.mark.peers

# As the published models spell it. On two ranks, the middle key-value head serves queries of both.
PHI3 = {
    "model_type": "phi3",
    "hidden_size": 96,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "initializer_range": 0.1,
    "partial_rotary_factor": 0.75,
    "sliding_window": 9,
    "max_position_embeddings": 32768,
    "original_max_position_embeddings": 1024,
    "rope_scaling": {"type": "longrope", "short_factor": [1, 1.2, 1.5, 2, 3, 4], "long_factor": [2, 4, 8, 16, 24, 32]},
}


@pytest.fixture(scope="module")
def phi3(tmp_path_factory):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    folder = copy_model(tmp_path_factory.mktemp("phi3") / "model")
    llama = json.loads((MODEL / "config.json").read_text())
    config = json.dumps(
        PHI3 | {key: llama[key] for key in ("vocab_size", "bos_token_id", "eos_token_id", "pad_token_id")}
    )
    (folder / "config.json").write_text(config)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).save_pretrained(folder)
    (folder / "config.json").write_text(config)
    return folder


def assert_same_training(model, base, output, **options):
    """Two steps of SFT, on two tensor ranks here and in PyTorch on `model`."""
    import torch

    texts = [row["prompt"] + row["chosen"] for row in ROWS]
    data = write_lines(output.parent / "texts.jsonl", [{"text": text} for text in texts])
    options |= {"objective": "sft", "global_batch_size": len(texts), "max_steps": 2, "lr_scheduler_type": "constant"}
    train(output, layout="1x2", model_name_or_path=base, dataset_name=data, **options)

    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimiser = torch.optim.Adam(trained, lr=RECIPE["learning_rate"], eps=RECIPE["adam_epsilon"])
    rows = [tokens_of(base, text + "</s>")[None] for text in texts]
    targets = sum(ids.numel() - 1 for ids in rows)
    assert len(steps_of(output)) == 2
    for ours in steps_of(output):
        loss = sum(model(ids, labels=ids, num_items_in_batch=targets).loss for ids in rows)
        optimiser.zero_grad()
        loss.backward()
        assert ours["loss"] == pytest.approx(loss.item(), rel=1e-5)
        assert ours["grad_norm"] == pytest.approx(torch.nn.utils.clip_grad_norm_(trained, 1).item(), rel=1e-4)
        optimiser.step()


def assert_same_weights(ours, theirs):
    import torch

    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-6)


def test_losses_gradients_and_the_written_weights_are_those_of_transformers(phi3, tmp_path):
    model = load(phi3)[0].requires_grad_(True)
    assert_same_training(model, phi3, tmp_path / "run")
    assert_same_weights(load(tmp_path / "run")[0], model)
    assert_same_logprobs(model, tmp_path / "run", tmp_path)


def test_an_adapter_of_peft_trains_and_merges_as_it_does_there(phi3, tmp_path):
    from peft import LoraConfig, PeftModel, get_peft_model

    lora = LoraConfig(task_type="CAUSAL_LM", r=4, target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(load(phi3)[0], lora)
    model.save_pretrained(tmp_path / "first")
    assert_same_training(model, phi3, tmp_path / "run", use_peft=True, lora_model_dir=tmp_path / "first")
    assert_same_weights(PeftModel.from_pretrained(load(phi3)[0], tmp_path / "run"), model)
    merge(tmp_path / "run/checkpoint-2", tmp_path / "merged", "--merge_lora")
    assert_same_weights(load(tmp_path / "merged")[0], model.merge_and_unload())


def test_qlora_adapts_the_fused_attention_by_default_and_merges_to_the_same_model(phi3, tmp_path):
    tuned, merged = tmp_path / "run", tmp_path / "merged"
    train(tuned, layout="1x2", model_name_or_path=phi3, use_peft=True, load_in_4bit=True)
    assert json.loads((tuned / "adapter_config.json").read_text())["target_modules"] == ["qkv_proj"]
    merge(tuned / "checkpoint-3", merged, "--merge_lora")
    expected = evaluate(model_name_or_path=tuned, load_in_4bit=True)
    assert evaluate(model_name_or_path=merged) == pytest.approx(expected, rel=1e-5, abs=1e-5)


def test_a_reward_model_gives_the_same_score_in_transformers(phi3, tmp_path):
    from transformers import AutoModelForSequenceClassification

    tuned, data = tmp_path / "run", write_lines(tmp_path / "text.jsonl", [{"text": ROWS[0]["prompt"]}])
    train(tuned, objective="reward", model_name_or_path=phi3, max_steps=1)
    model = AutoModelForSequenceClassification.from_pretrained(tuned)
    assert model.config.architectures == [type(model).__name__]
    scored = run("score", model_name_or_path=tuned, dataset_name=data, device="cpu", precision="fp32")
    theirs = model(tokens_of(tuned, ROWS[0]["prompt"] + "</s>")[None]).logits.item()
    assert json.loads(scored.stdout)["reward"] == pytest.approx(theirs, abs=1e-5)


def test_rows_that_would_need_the_long_factors_are_refused(phi3, tmp_path):
    error = the_error(train(tmp_path / "run", model_name_or_path=phi3, max_length=1025, status=2))
    assert "longrope" in error and "1024" in error
