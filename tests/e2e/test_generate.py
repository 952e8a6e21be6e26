"""`preftune generate`."""

import functools
import json
import subprocess

import pytest

from harness import (
    ENVIRONMENT,
    MODEL,
    MODELS,
    ON_EMULATOR,
    PAIRS,
    command,
    read_lines,
    run,
    the_error,
    train,
    write_lines,
)
from in_transformers import FAMILIES, load, tokens_of

PROMPTS = [row["prompt"] for row in read_lines(PAIRS)[:5]]
OPTIONS = {"model_name_or_path": MODEL, "device": "cpu", "precision": "fp32", "max_new_tokens": 12}
STOPS = range(0, 301, 7)  # So many that answers end at all lengths.
GROUPS = {"num_generations": 3, "stop_token_id": ",".join(map(str, STOPS))}
SAMPLINGS = {
    "plain": {},
    "filtered": GROUPS | {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_new_tokens": 2},
    "min_p": GROUPS | {"min_p": 0.4},
    "qlora": GROUPS
    | {"model_name_or_path": MODELS / "mixtral", "lora_model_dir": MODELS / "mixtral-adapter", "load_in_4bit": True},
}


def generate(prompts=PROMPTS, **options):
    lines = "".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts)
    return [json.loads(line) for line in run("generate", stdin=lines, **OPTIONS | options).stdout.splitlines()]


@functools.cache
def alone(sampling):
    return generate(**SAMPLINGS[sampling])


def ids_of(answers):
    return [answer["completion_ids"] for answer in answers]


@pytest.mark.parametrize(
    ("sampling", "variant"),
    [
        ("plain", {"layout": "2x2"}),
        ("plain", {"layout": "1x3", "max_concurrent_samples": 2}),
        ("filtered", {"layout": "2x1", "max_concurrent_samples": 2}),
        ("filtered", {"layout": "1x2"}),
        ("filtered", {"layout": "1x3"}),
        ("filtered", {"layout": "1x2", **ON_EMULATOR, "max_concurrent_samples": 4}),
        ("min_p", {"layout": "1x3"}),
        ("qlora", {"layout": "2x2", "max_concurrent_samples": 2}),
    ],
)
def test_samples_do_not_depend_on_the_layout_or_on_waiting(sampling, variant):
    assert len(alone(sampling)) == len(PROMPTS) * SAMPLINGS[sampling].get("num_generations", 1)
    assert generate(**SAMPLINGS[sampling] | variant) == alone(sampling)


def test_samples_depend_on_the_seed():
    assert generate(seed=1) != alone("plain")


def test_the_samples_of_one_prompt_differ_and_may_be_on_several_ranks():
    group = alone("filtered")[:3]
    assert len({tuple(ids) for ids in ids_of(group)}) == 3
    assert generate(PROMPTS[:1], layout="2x1", **SAMPLINGS["filtered"]) == group


def test_any_stop_token_ends_an_answer_once_it_has_the_minimum():
    answers = ids_of(alone("filtered"))
    assert not any(token in STOPS for ids in answers for token in ids[:-1])
    assert all(len(ids) == 12 or (len(ids) > 2 and ids[-1] in STOPS) for ids in answers)
    assert len({ids[-1] for ids in answers if len(ids) < 12}) > 1


@pytest.mark.slow
def test_a_rank_with_no_prompt_waits_past_the_timeout_for_one_that_samples():
    (answer,) = generate(PROMPTS[:1], layout="2x1", collective_timeout=1, stop_token="none", max_new_tokens=6000)
    assert len(answer["completion_ids"]) == 6000


@pytest.mark.peers
@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_answers_are_those_of_transformers(family):
    folder = MODELS / family
    model, _ = load(folder)
    settings = {"do_sample": False, "max_new_tokens": 20, "min_new_tokens": 4}
    ours = generate(model_name_or_path=folder, layout="1x2", max_concurrent_samples=3, **settings)
    for prompt, answer in zip(PROMPTS, ids_of(ours), strict=True):
        ids = tokens_of(folder, prompt)
        assert answer == model.generate(ids[None], **settings)[0, len(ids) :].tolist()


@pytest.mark.peers
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_repetition_penalty_is_that_of_transformers(family):
    model, _ = load(MODELS / family)
    settings = {"do_sample": False, "max_new_tokens": 20, "repetition_penalty": 1.3}
    ours = ids_of(generate(model_name_or_path=MODELS / family, layout="1x3", **settings))
    for prompt, answer in zip(PROMPTS, ours, strict=True):
        ids = tokens_of(MODELS / family, prompt)
        assert answer == model.generate(ids[None], **settings)[0, len(ids) :].tolist()
    assert ours != ids_of(generate(model_name_or_path=MODELS / family, **settings | {"repetition_penalty": 1}))


@pytest.mark.peers
def test_the_filters_keep_the_tokens_that_transformers_keeps():
    import transformers

    scores = load(MODEL)[0](tokens_of(MODEL, PROMPTS[0])[None]).logits[:, -1] / 1.5
    for warper in (transformers.TopKLogitsWarper(30), transformers.TopPLogitsWarper(0.6)):
        scores = warper(None, scores)
    ours = generate(PROMPTS[:1], temperature=1.5, top_k=30, top_p=0.6, max_new_tokens=1, num_generations=1000)
    assert {ids[0] for ids in ids_of(ours)} == set(scores[0].isfinite().nonzero().flatten().tolist())


@pytest.mark.peers
@pytest.mark.parametrize("top_k", [0, 3, 200])
def test_min_p_keeps_the_tokens_that_transformers_keeps(top_k):
    import transformers

    scores = load(MODEL)[0](tokens_of(MODEL, PROMPTS[0])[None]).logits[:, -1] / 0.8
    scores = transformers.MinPLogitsWarper(0.4)(None, transformers.TopKLogitsWarper(top_k or 10**6)(None, scores))
    kept = set(scores[0].isfinite().nonzero().flatten().tolist())
    ours = generate(PROMPTS[:1], temperature=0.8, top_k=top_k, min_p=0.4, max_new_tokens=1, num_generations=1000)
    assert {ids[0] for ids in ids_of(ours)} == kept and 1 < len(kept) < 200


def test_a_tuned_model_gives_the_chosen_answer_and_stops(tmp_path):
    rows = write_lines(tmp_path / "rows", [{"prompt": "why:", "chosen": " good model", "rejected": " bad"}])
    train(tmp_path / "run", dataset_name=rows, max_steps=30, adam_epsilon=1e-8)
    greedy = {"model_name_or_path": tmp_path / "run", "temperature": 0}
    answer, _ = generate(["why:", "slow queue"], **greedy)
    assert answer["completion"] == " good model"
    assert answer["completion_ids"][-1] == 1
    assert run("generate", prompt="why:", **OPTIONS | greedy).stdout == " good model\n"


def test_each_line_is_answered_without_waiting_for_the_next():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command("generate", **OPTIONS), env=ENVIRONMENT, **pipes) as program:
        for prompt, expected in zip(PROMPTS, alone("plain"), strict=True):
            print(json.dumps({"prompt": prompt}), file=program.stdin, flush=True)
            assert json.loads(program.stdout.readline()) == expected


@pytest.mark.parametrize("line", ["{", '{"text": "a"}', '{"prompt": [{"role": "user", "content": "a"}]}'])
def test_a_bad_line_is_named(line):
    assert "line 2" in the_error(run("generate", status=2, stdin=f"\n{line}\n", **OPTIONS))


@pytest.mark.parametrize(("key", "value"), [("stop_token_id", "301"), ("stop_token_id", "eos"), ("min_new_tokens", 13)])
def test_a_setting_that_cannot_be_met_is_named(key, value):
    assert key in the_error(run("generate", status=2, prompt="a", **OPTIONS | {key: value}))
