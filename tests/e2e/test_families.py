"""Each family of tiny_models.py, both here and in transformers."""

import json

import pytest

from harness import MODEL, RECIPE, UNPAIRED, evaluate, merge, read_weights, run, steps_of, the_error, train, write_lines
from in_transformers import ROWS, assert_same_logprobs, load, tokens_of
from online import program, recipe
from tiny_models import CONFIGS, make_model

pytestmark = pytest.mark.peers
WITH_TOWERS = [family for family, config in CONFIGS.items() if "vision_config" in config]
TOWERS = ("vision_tower", "multi_modal_projector", "embed_vision", "audio_tower", "embed_audio", "visual.")
ON_CPU = {"device": "cpu", "precision": "fp32"}


@pytest.fixture(scope="module", params=CONFIGS)
def base(request, tmp_path_factory):
    return make_model(tmp_path_factory.mktemp(request.param) / request.param, request.param)


def assert_same_training(model, base, output, **options):
    """Two steps of SFT, on two tensor ranks here and in PyTorch on `model`."""
    import torch

    texts = [row["prompt"] + row["chosen"] for row in ROWS]
    data = write_lines(output.parent / "texts.jsonl", [{"text": text} for text in texts])
    options |= {"objective": "sft", "global_batch_size": len(texts), "max_steps": 2, "lr_scheduler_type": "constant"}
    train(output, layout="1x2", model_name_or_path=base, dataset_name=data, router_aux_loss_coef=0, **options)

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


def test_losses_gradients_and_the_written_weights_are_those_of_transformers(base, tmp_path):
    model = load(base)[0].requires_grad_(True)
    assert_same_training(model, base, tmp_path / "run", recompute="full")
    assert_same_weights(load(tmp_path / "run")[0], model)
    assert read_weights(tmp_path / "run").keys() == read_weights(base).keys()
    assert_same_logprobs(model, tmp_path / "run", tmp_path)


def test_greedy_answers_are_those_of_transformers(base):
    model, prompts = load(base)[0], [row["prompt"] for row in ROWS]
    settings = {"do_sample": False, "max_new_tokens": 20, "min_new_tokens": 20}
    lines = "".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts)
    ours = run("generate", stdin=lines, model_name_or_path=base, layout="1x2", **ON_CPU, **settings).stdout
    for prompt, answer in zip(prompts, ours.splitlines(), strict=True):
        ids = tokens_of(base, prompt)
        assert json.loads(answer)["completion_ids"] == model.generate(ids[None], **settings)[0, len(ids) :].tolist()


def test_an_adapter_of_peft_trains_and_merges_as_it_does_there(base, tmp_path):
    import torch
    from peft import LoraConfig, PeftModel, get_peft_model

    # test_fused_experts.py has adapters on experts.
    targets = ["q_proj", "v_proj"] if base.name in ("qwen3_moe", "qwen3_next") else "all-linear"
    model = get_peft_model(load(base)[0], LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=targets))
    for name, weight in model.named_parameters():
        if "lora_B" in name and not any(part in name for part in TOWERS):
            torch.nn.init.normal_(weight, std=0.1)
    model.save_pretrained(tmp_path / "first")
    assert_same_training(model, base, tmp_path / "run", use_peft=True, lora_model_dir=tmp_path / "first")
    merge(tmp_path / "run/checkpoint-2", tmp_path / "merged", "--merge_lora")
    expected = model.merge_and_unload()
    assert_same_weights(PeftModel.from_pretrained(load(base)[0], tmp_path / "run").merge_and_unload(), expected)
    assert_same_weights(load(tmp_path / "merged")[0], expected)


def test_qlora_merges_to_the_model_that_was_trained(base, tmp_path):
    tuned, merged = tmp_path / "run", tmp_path / "merged"
    train(tuned, layout="1x2", model_name_or_path=base, use_peft=True, load_in_4bit=True)
    merge(tuned, merged, "--merge_lora")
    expected = evaluate(model_name_or_path=tuned)
    assert evaluate(model_name_or_path=merged) == pytest.approx(expected, rel=1e-5, abs=1e-5)


def test_a_reward_model_gives_the_same_score_in_transformers(base, tmp_path):
    from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, AutoConfig, AutoModelForSequenceClassification

    tuned, data = tmp_path / "run", write_lines(tmp_path / "text.jsonl", [{"text": ROWS[0]["prompt"]}])
    train(tuned, objective="reward", model_name_or_path=base, max_steps=1)
    ours = json.loads(run("score", model_name_or_path=tuned, dataset_name=data, **ON_CPU).stdout)["reward"]
    ids = tokens_of(tuned, ROWS[0]["prompt"] + "</s>")[None]
    if type(AutoConfig.from_pretrained(tuned)) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        from safetensors.torch import load_file
        from transformers import AutoModel

        hidden = AutoModel.from_pretrained(tuned)(ids).last_hidden_state[0, -1]
        theirs = load_file(tuned / "model.safetensors")["score.weight"] @ hidden
    else:
        model = AutoModelForSequenceClassification.from_pretrained(tuned)
        assert model.config.architectures == [type(model).__name__]
        theirs = model(ids).logits
    assert ours == pytest.approx(theirs.item(), abs=1e-5)


def test_the_other_objectives_learn_within_the_planned_memory(base, tmp_path):
    offline = [{"objective": "cpo"}, {"objective": "kto", "dataset_name": UNPAIRED}]
    online = [recipe(name, reward_command=program("sum(map(ord, text)) % 7")) for name in ("ppo", "grpo")]
    for options in offline + online:
        output = tmp_path / options["objective"]
        train(output, model_name_or_path=base, **options | {"max_steps": 1})
        assert steps_of(output)[0]["grad_norm"] > 0


@pytest.mark.parametrize("family", WITH_TOWERS)
def test_a_tower_is_written_untouched_by_a_run_and_by_a_merge_wherever_the_base_has_gone(family, tmp_path):
    base, tuned = make_model(tmp_path / "base", family), tmp_path / "run"
    (base / "preprocessor_config.json").write_text("{}")
    train(tuned, model_name_or_path=base, weight_decay=0.1)
    before, after = read_weights(base), read_weights(tuned)
    untrained = {name for name in before if any(part in name for part in (*TOWERS, "layer_scalar"))}
    assert {name for name in before if before[name] == after[name]} == untrained != set()
    assert (tuned / "preprocessor_config.json").exists()

    base.rename(tmp_path / "moved")
    words = [tuned / "checkpoint-3", tmp_path / "merged"]
    assert "--model_name_or_path" in the_error(merge(*words, status=2))
    assert "another vision tower" in the_error(merge(*words, "--model_name_or_path", MODEL, status=2))
    merge(*words, "--model_name_or_path", tuned)  # Its text part has been trained, which does not matter.
    assert (tmp_path / "merged/model.safetensors").read_bytes() == (tuned / "model.safetensors").read_bytes()


@pytest.mark.parametrize("family", ["gemma3", "qwen3_moe"])
def test_the_names_that_transformers_uses_in_memory_load_as_the_published_ones_do(family, tmp_path):
    published = make_model(tmp_path / "published", family)
    other = make_model(tmp_path / "other", family, save_original_format=False)
    assert read_weights(other).keys() != read_weights(published).keys()
    for folder in (published, other):
        train(folder / "run", model_name_or_path=folder, max_steps=1)
    assert read_weights(other / "run") == read_weights(published / "run")


def test_rows_that_would_need_longropes_long_factors_are_refused(tmp_path):
    phi3 = make_model(tmp_path / "model", "phi3")
    error = the_error(train(tmp_path / "run", model_name_or_path=phi3, max_length=1025, status=2))
    assert "longrope" in error and "1024" in error
