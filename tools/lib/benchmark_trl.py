"""TRL's side of tools/benchmark: trains a preftune recipe, given as JSON, and writes metrics.jsonl as preftune does.

The settings are the fastest of those tried. tools/gpu-check adds keys of its own:
micro_batch, gradient_checkpointing, only_decodes, and profile, which writes the last step's kernels to profile.txt and
leaves that step out of the metrics.
"""

import json
import runpy
import shlex
import sys
import time
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl
from peft.helpers import disable_input_dtype_casting
from trl.experimental.orpo import ORPOConfig, ORPOTrainer
from trl.trainer import grpo_trainer

# Recipe keys that TRL reads under the same name.
SHARED_KEYS = (
    "learning_rate",
    "logging_steps",
    "lr_scheduler_type",
    "max_steps",
    "output_dir",
    "save_strategy",
)
OBJECTIVE_KEYS = {
    "orpo": ("beta", "max_length"),
    "dpo": ("beta", "max_length"),
    "reward": ("max_length",),
    "sft": ("max_length",),
    "grpo": ("num_generations", "max_completion_length"),
}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# A CPU is saturated by one pair, and a second only adds padding. GRPO's samples are shorter, and all of one length.
CPU_MICRO_BATCH = {"orpo": 1, "dpo": 1, "reward": 1, "sft": 1, "grpo": 4}


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def random_model(folder: str, dtype: Any, device: Any) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="sdpa")


class StepTimer(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self, recipe: dict[str, Any]) -> None:
        self.start = 0.0
        self.seconds: list[float] = []
        self.timed_steps = recipe["max_steps"] - bool(recipe.get("profile"))
        self.on_gpu = recipe["device"] == "cuda"
        self.profile = Path(recipe["output_dir"], "profile.txt")
        kind = torch.profiler.ProfilerActivity
        self.profiler = torch.profiler.profile(activities=[kind.CUDA if self.on_gpu else kind.CPU])

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if len(self.seconds) == self.timed_steps:
            self.profiler.start()
        self.start = now()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        seconds = now() - self.start
        if len(self.seconds) < self.timed_steps:
            self.seconds.append(seconds)
            return
        self.profiler.stop()
        order = "self_device_time_total" if self.on_gpu else "self_cpu_time_total"
        self.profile.write_text(
            self.profiler.key_averages().table(sort_by=order, row_limit=60, max_name_column_width=100)
        )


class TimedDPOTrainer(trl.DPOTrainer):  # type: ignore[misc]
    """Times a precomputed reference pass, which runs inside the constructor."""

    reference_seconds = 0.0

    def compute_ref_log_probs(self, *arguments: Any) -> Any:
        start = now()
        scores = super().compute_ref_log_probs(*arguments)
        self.reference_seconds += now() - start
        return scores


class TimedGRPOTrainer(trl.GRPOTrainer):  # type: ignore[misc]
    """Times sampling. In bf16 it samples from a bf16 copy, where TRL would cast every weight for every token."""

    model_wrapped: Any  # What TRL samples from.

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.sampler = self.model
        if self.args.bf16:
            self.sampler = random_model(self.model.name_or_path, torch.bfloat16, self.accelerator.device)
            self.sampler.eval()

    def _generate_single_turn(self, *arguments: Any, **keywords: Any) -> Any:
        start = now()
        if self.sampler is not self.model:
            self.sampler.load_state_dict(self.model.state_dict())
        trained, self.model_wrapped = self.model_wrapped, self.sampler
        samples = super()._generate_single_turn(*arguments, **keywords)
        self.model_wrapped = trained
        self._metrics["train"]["sampling_seconds"].append(now() - start)
        return samples


def reward_function(command: str) -> Any:
    """The `reward` of the program that preftune runs, which TRL calls in its own process."""
    reward = runpy.run_path(shlex.split(command)[-1])["reward"]

    def rewards(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
        return [reward(messages[0]["content"], None) for messages in completions]

    return rewards


def multi_turn_arguments(recipe: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """TRL's own loop over tools, in which every turn is read as a call, since random weights write none."""
    episodes = runpy.run_path(str(Path(__file__).with_name("benchmark_episodes.py")))
    call = {"type": "function", "function": {"name": "look", "arguments": {}}}
    grpo_trainer.parse_response = lambda *_, **__: {"role": "assistant", "content": "", "tool_calls": [call]}

    def rewards(completion_ids: list[list[int]], **_: Any) -> list[float]:
        return [episodes["reward_of"](ids[0]) for ids in completion_ids]

    config = trl.GRPOConfig(**settings, max_tool_calling_iterations=recipe["max_turns"] - 1)
    return {"args": config, "reward_funcs": rewards, "tools": [episodes["look"]]}


def adapter_config(recipe: dict[str, Any]) -> Any:
    if not recipe.get("use_peft"):
        return None
    return peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=recipe["lora_r"],
        lora_alpha=recipe["lora_alpha"],
        lora_dropout=recipe["lora_dropout"],
        target_modules=recipe["lora_target_modules"],
    )


def common_settings(recipe: dict[str, Any]) -> dict[str, Any]:
    on_cpu = recipe["device"] == "cpu"
    # A GPU needs the whole step at once.
    micro_batch = CPU_MICRO_BATCH[recipe["objective"]] if on_cpu else recipe["global_batch_size"]
    micro_batch = recipe.get("micro_batch", micro_batch)
    return {key: recipe[key] for key in SHARED_KEYS + OBJECTIVE_KEYS[recipe["objective"]]} | {
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": recipe["global_batch_size"] // micro_batch,
        "train_sampling_strategy": "sequential",
        "bf16": recipe["precision"] == "bf16",
        "fp16": recipe["precision"] == "fp16",
        "use_cpu": on_cpu,
        "gradient_checkpointing": recipe.get("gradient_checkpointing", False),
        "optim": "adamw_torch_fused",
        "disable_tqdm": True,
        "report_to": "none",
    }


def trainer_for(recipe: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The trainer's class, and the arguments that depend on the objective."""
    settings = common_settings(recipe)
    match recipe["objective"]:
        case "orpo":
            return ORPOTrainer, {"args": ORPOConfig(**settings, remove_unused_columns=False)}
        case "dpo":
            # Precomputing saves a copy of the model, but TRL does it in fp32 whatever the precision.
            return TimedDPOTrainer, {"args": trl.DPOConfig(**settings, precompute_ref_log_probs=not settings["bf16"])}
        case "reward":
            return trl.RewardTrainer, {"args": trl.RewardConfig(**settings)}
        case "sft":
            return trl.SFTTrainer, {"args": trl.SFTConfig(**settings)}
        case _:
            generation = {"use_cache": True, "min_new_tokens": recipe["min_new_tokens"]}
            settings |= {"shuffle_dataset": False, "generation_kwargs": generation}
            if "max_turns" in recipe:
                return TimedGRPOTrainer, multi_turn_arguments(recipe, settings)
            config = trl.GRPOConfig(**settings)
            return TimedGRPOTrainer, {"args": config, "reward_funcs": reward_function(recipe["reward_command"])}


def load_model(recipe: dict[str, Any]) -> Any:
    # A frozen base needs no master weights. PEFT keeps the adapters in fp32.
    dtype = DTYPES[recipe["precision"] if recipe.get("use_peft") else "fp32"]
    if recipe.get("random_init"):
        return random_model(recipe["model_name_or_path"], dtype, recipe["device"])
    scalar = recipe["objective"] == "reward"
    model_type = transformers.AutoModelForSequenceClassification if scalar else transformers.AutoModelForCausalLM
    return model_type.from_pretrained(recipe["model_name_or_path"], dtype=dtype, attn_implementation="sdpa")


def train(recipe: dict[str, Any], timer: StepTimer) -> list[dict[str, Any]]:
    trainer_type, arguments = trainer_for(recipe)
    trainer = trainer_type(
        model=load_model(recipe),
        train_dataset=datasets.Dataset.from_json(recipe["dataset_name"], cache_dir=recipe["output_dir"]),
        processing_class=transformers.AutoTokenizer.from_pretrained(recipe["model_name_or_path"]),
        callbacks=[timer],
        peft_config=adapter_config(recipe),
        **arguments,
    )
    # PEFT would widen each adapter's input to fp32, only for autocast to narrow it again.
    with disable_input_dtype_casting(trainer.model):
        trainer.train()
    steps = [line for line in trainer.state.log_history if "loss" in line]
    if isinstance(trainer, TimedDPOTrainer):
        steps[0]["reference_seconds"] = trainer.reference_seconds
    return steps


def decode(recipe: dict[str, Any], timer: StepTimer) -> list[dict[str, Any]]:
    """A step samples GRPO's answers with transformers' generate, from the base alone, as if the adapter were merged."""
    model = load_model(recipe).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(recipe["model_name_or_path"])
    prompt = json.loads(Path(recipe["dataset_name"]).read_text().splitlines()[0])["prompt"]
    ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)
    prompts = torch.tensor([ids] * recipe["global_batch_size"], device=recipe["device"])

    def seconds_for(tokens: int) -> float:
        start = now()
        settings = {
            "do_sample": True,
            "top_k": 0,
            "min_new_tokens": tokens,
            "max_new_tokens": tokens,
            "pad_token_id": 0,
        }
        model.generate(prompts, attention_mask=torch.ones_like(prompts), **settings)
        return now() - start

    steps = []
    for step in range(recipe["max_steps"]):
        # Reading the profile of a whole answer would take minutes.
        tokens = recipe["min_new_tokens"] if step < timer.timed_steps else min(recipe["min_new_tokens"], 16)
        prefill = seconds_for(1)
        timer.on_step_begin()
        steps.append({"decode_seconds": seconds_for(tokens) - prefill, "decode_steps": tokens - 1})
        timer.on_step_end()
    return steps


def main() -> None:
    recipe = json.loads(Path(sys.argv[1]).read_text())
    Path(recipe["output_dir"]).mkdir(exist_ok=True)
    timer = StepTimer(recipe)
    steps = (decode if recipe.get("only_decodes") else train)(recipe, timer)[: timer.timed_steps]
    for line, seconds in zip(steps, timer.seconds, strict=True):
        line["step_seconds"] = seconds
        if timer.on_gpu:
            line["peak_memory_bytes"] = torch.cuda.max_memory_allocated()
    steps[0]["versions"] = f"TRL {trl.__version__}, PyTorch {torch.__version__}"
    if recipe.get("use_peft"):
        steps[0]["versions"] += f", PEFT {peft.__version__}"
    Path(recipe["output_dir"], "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in steps))


if __name__ == "__main__":
    main()
