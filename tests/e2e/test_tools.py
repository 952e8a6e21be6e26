"""Episodes with Python tools and environments, against TRL's own loop and with real chat templates."""

import importlib.resources
import json
import re
import runpy
import sys

import pytest

from episodes import ROWS, environment, episode_words, model_with_tokens, play
from harness import PLAIN_TEMPLATE, RECIPE, ROOT, execute, read_lines, steps_of, the_error, write_lines
from online import assert_same_rounds, program, samples_of

TEMPLATE = ROOT / "inputs/warehouse/tools.jinja"
CODE = '''
import json, random

def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One.
        b: The other.
    """
    return a + b

class Counter:
    def reset(self, size, **kwargs):
        self.count = size
        return f" from {size}"

    async def bump(self) -> int:
        """Counts on."""
        self.count += 1
        return self.count

    def get_reward(self):
        return self.count / 2

class Dice(Counter):
    def reset(self, **kwargs):
        return super().reset(size=random.randrange(100))

class Unpaid:
    def reset(self, **kwargs): pass

def record(completions, completion_ids, environments, **kwargs):
    with open("sampled.jsonl", "a") as file:
        print(json.dumps(completion_ids), file=file)
    samples = zip(completions, environments, completion_ids)
    return [len(messages) + one.count % 2 + ids[0] % 3 for messages, one, ids in samples]
'''


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def with_tools(folder, malformed=(), **options):
    """The options of a run whose model often says a whole call, or ends its turn, in one token."""
    (folder / "mine.py").write_text(CODE)
    calls = [call("add", a=a, b=2) for a in range(8)] + [call("bump") + " " * i for i in range(8)]
    ends = ["<|im_end|>"] + [f"<|end_{i}|>" for i in range(19)]
    ids = model_with_tokens(
        folder / "model", [*calls, call("absent"), call("add", a=1), *malformed], [*ends, "<|im_start|>"]
    )
    return {
        "model_name_or_path": folder / "model",
        "chat_template": TEMPLATE,
        "stop_token_id": ",".join(str(ids[end]) for end in ends),
        "environment_command": None,
        "tools": "mine.add",
        "environment_factory": "mine.Counter",
        "reward_funcs": "mine.record",
        "python": f"{sys.executable} -S",
        "max_reset_length": 1200,
        "max_completion_length": 200,
        "max_turns": 3,
        "max_steps": 2,
    } | options


def test_tools_are_called_and_any_layout_gives_the_same_run(tmp_path):
    options = with_tools(tmp_path, ["<tool_call>{oops", "<tool_call>[1]</tool_call>"], environment_factory="mine.Dice")
    play(tmp_path, output="one", **options)
    samples = samples_of(tmp_path / "one")
    results = [message for sample in samples for message in sample["messages"] if message["role"] == "tool"]
    assert {"add", "bump", "unknown"} <= {result["name"] for result in results}
    for sample in samples:
        start = int(sample["messages"][0]["content"].rpartition(" from ")[2])
        bumps = [int(one["content"]) for one in sample["messages"] if one.get("name") == "bump"]
        assert bumps == list(range(start + 1, start + 1 + len(bumps)))
        assert sample["rewards"]["Dice"] >= (start + len(bumps)) / 2
        assert sample["messages"][-1]["role"] == "assistant"
    first = steps_of(tmp_path / "one")[0]
    assert first["tools/call_frequency"] > 0.5 and 0 < first["tools/failure_frequency"] < 1
    for layout in ("3x1", "2x2"):
        play(tmp_path, output=layout, layout=layout, reward_workers=2, **options)
        assert_same_rounds(tmp_path / layout, tmp_path / "one")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chat_template": PLAIN_TEMPLATE}, "the chat template does not show them"),
        ({"tools": "mine.record"}, "mine.record"),
        ({"environment_factory": "mine.Unpaid", "reward_funcs": None}, "mine.Unpaid has no get_reward"),
        ({"environment_factory": None, "reward_funcs": None}, "needs a reward"),
    ],
)
def test_tools_that_cannot_work_are_refused(tmp_path, options, message):
    assert message in the_error(play(tmp_path, status=2, **with_tools(tmp_path, **options)))


def trl_template(name):
    return importlib.resources.files("trl") / "chat_templates" / f"{name}.jinja"


def run_trl(folder, options, settings):
    """TRL's own loop calls the tools and renders their results. Only its turns are those that preftune sampled."""
    import datasets
    import transformers
    import trl

    tokenizer = transformers.AutoTokenizer.from_pretrained(options["model_name_or_path"], eos_token="<|im_end|>")
    tokenizer.chat_template = options["chat_template"].read_text()
    ends = [int(token) for token in options["stop_token_id"].split(",")]
    rounds, texts = read_lines(folder / "sampled.jsonl"), []

    def turn_in(ids):
        return ids[: next((i + 1 for i, token in enumerate(ids) if token in ends), len(ids))]

    class Given(trl.GRPOTrainer):
        def _generate_single_turn(self, prompts, images, num_generations):
            if num_generations > 1:
                texts[:] = [prompt + ids for prompt, ids in zip(prompts, rounds.pop(0), strict=True)]
            rests = [next(text[len(prompt) :] for text in texts if text[: len(prompt)] == prompt) for prompt in prompts]
            if num_generations > 1:
                rests = [text[len(prompt) :] for text, prompt in zip(texts, prompts, strict=True)]
            return [turn_in(rest) for rest in rests], None, None

    config = trl.GRPOConfig(
        output_dir="theirs",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
        save_strategy="no",
        logging_steps=1,
        max_steps=2,
        per_device_train_batch_size=12,
        num_generations=4,
        max_completion_length=options["max_completion_length"],
        shuffle_dataset=False,
        lr_scheduler_type="constant",
        learning_rate=RECIPE["learning_rate"],
        adam_epsilon=RECIPE["adam_epsilon"],
        **settings,
    )
    code = runpy.run_path("mine.py")
    model = transformers.AutoModelForCausalLM.from_pretrained(options["model_name_or_path"], dtype="float32")
    model.config.max_position_embeddings = 4096
    trainer = Given(
        model,
        reward_funcs=code["record"],
        args=config,
        train_dataset=datasets.Dataset.from_list(ROWS[:3]),
        processing_class=tokenizer,
        tools=[code["add"]],
        environment_factory=code["Counter"],
    )
    trainer.eos_token_ids = ends
    trainer.train()
    return [line for line in trainer.state.log_history if "loss" in line]


@pytest.mark.peers
@pytest.mark.parametrize(
    "settings", [{"beta": 0.1}, {"beta": 0.0, "loss_type": "grpo", "mask_truncated_completions": True}]
)
def test_two_steps_on_given_episodes_match_trl(tmp_path, monkeypatch, settings):
    monkeypatch.chdir(tmp_path)
    settings = settings | {"max_tool_calling_iterations": 2}
    options = with_tools(
        tmp_path, chat_template=trl_template("qwen2_5"), max_turns=None, num_iterations=1, shuffle=False
    )
    rows = write_lines(tmp_path / "three.jsonl", ROWS[:3])
    play(tmp_path, dataset_name=rows, lr_scheduler_type="constant", **options | settings)
    keys = ["loss", "grad_norm", "entropy", "reward", "reward_std", "rewards/Counter/mean", "completions/mean_length"]
    keys += ["completions/clipped_ratio", "tools/call_frequency", "tools/failure_frequency"] + ["kl"] * (
        settings["beta"] > 0
    )
    for ours, theirs in zip(steps_of(tmp_path / "run"), run_trl(tmp_path, options, settings), strict=True):
        assert {key: ours[key] for key in keys} == pytest.approx({key: theirs[key] for key in keys}, rel=1e-3, abs=1e-5)
        assert ours["completions/mean_turns"] > 1.3 and ours["grad_norm"] > 0


# The token that ends the model's call, and all that must follow it up to the model's next turn.
AFTER_A_CALL = {
    "qwen3": (
        "<|im_end|>",
        "\n<|im_start|>user\n<tool_response>\n42\n</tool_response><|im_end|>\n<|im_start|>assistant\n",
    ),
    "qwen3_5_think": (
        "<|im_end|>",
        "\n<|im_start|>user\n<tool_response>\n42\n</tool_response><|im_end|>\n<|im_start|>assistant\n<think>\n",
    ),
    "llama3_1": (
        "<|eom_id|>",
        '<|start_header_id|>ipython<|end_header_id|>\n\n"42"<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n',
    ),
    "mistral_nemo": ("</s>", '[TOOL_RESULTS]{"content": 42, "call_id": "call00000"}[/TOOL_RESULTS]'),
    "gemma4": ("<|tool_response>", 'response:add{value:<|"|>42<|"|>}<tool_response|>'),
    "gptoss": (
        "<|call|>",
        '<|start|>functions.add to=assistant<|channel|>commentary<|message|>"42"<|end|><|start|>assistant',
    ),
}


@pytest.mark.peers
@pytest.mark.parametrize("name", AFTER_A_CALL)
def test_a_result_follows_the_call_as_the_familys_template_has_it(tmp_path, name):
    import tokenizers

    end, expected = AFTER_A_CALL[name]
    source = trl_template(name).read_text()
    found = re.findall(r"<\|[a-z_\"]+\|?>|<[a-z_]+\|>|\[/?[A-Z_]{4,}\]", source)
    ids = model_with_tokens(tmp_path / "model", special=sorted({*found, end} - {"</s>"})) | {"</s>": 1}
    result = "{'id': episode, 'messages': [{'role': 'tool', 'name': 'add', 'content': '42'}]}"
    options = {"environment_command": environment(result), "max_turns": 2, "max_completion_length": 500, "max_steps": 1}
    options |= {
        "model_name_or_path": tmp_path / "model",
        "chat_template": trl_template(name),
        "stop_token_id": ids[end],
    }
    judge = program("(open('judged.jsonl', 'a').write(line), 0)[1]")
    words = episode_words(tmp_path, reward_command=judge, **options)
    script = tmp_path / "environment.py"
    script.write_text(re.sub(r', "messages": .*world.*', "}", script.read_text()))
    execute(words, cwd=tmp_path)

    tokenizer = tokenizers.Tokenizer.from_file(str(tmp_path / "model/tokenizer.json"))
    turns = [one["completion_ids"] for one in read_lines(tmp_path / "requests.jsonl") if one["type"] == "step"]
    between = set()
    for whole in (line["completion_ids"] for line in read_lines(tmp_path / "judged.jsonl")):
        first = max((turn for turn in turns if whole[: len(turn)] == turn), key=len)
        if rest := whole[len(first) :]:
            second = max((turn for turn in turns if rest[-len(turn) :] == turn), key=len)
            between.add(tokenizer.decode(rest[: -len(second)], skip_special_tokens=False))
    assert between == {expected}
