"""TRL's side of tools/benchmark: trains a preftune recipe, given as JSON, and writes metrics.jsonl as preftune does.

The settings are the fastest of those tried; docs/performance.md lists the others.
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
    "grpo": ("num_generations", "max_completion_length"),
}
# A CPU is saturated by one pair, and a second only adds padding. GRPO's samples are shorter, and all of one length.
CPU_MICRO_BATCH = {"orpo": 1, "dpo": 1, "reward": 1, "grpo": 4}


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


class StepTimer(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self) -> None:
        self.start = 0.0
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.start = now()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(now() - self.start)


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
            self.sampler = type(self.model).from_pretrained(self.model.name_or_path, dtype=torch.bfloat16)
            self.sampler.to(self.accelerator.device)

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
    return {key: recipe[key] for key in SHARED_KEYS + OBJECTIVE_KEYS[recipe["objective"]]} | {
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": recipe["global_batch_size"] // micro_batch,
        "train_sampling_strategy": "sequential",
        "bf16": recipe["precision"] == "bf16",
        "use_cpu": on_cpu,
        "gradient_checkpointing": False,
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
        case _:
            generation = {"use_cache": True, "min_new_tokens": recipe["min_new_tokens"]}
            config = trl.GRPOConfig(**settings, shuffle_dataset=False, generation_kwargs=generation)
            return TimedGRPOTrainer, {"args": config, "reward_funcs": reward_function(recipe["reward_command"])}


def main() -> None:
    recipe = json.loads(Path(sys.argv[1]).read_text())
    trainer_type, arguments = trainer_for(recipe)
    folder, timer = recipe["model_name_or_path"], StepTimer()
    adapter = adapter_config(recipe)
    # A frozen base needs no master weights. PEFT keeps the adapters in fp32.
    dtype = torch.bfloat16 if adapter and recipe["precision"] == "bf16" else torch.float32
    scalar = recipe["objective"] == "reward"
    model_type = transformers.AutoModelForSequenceClassification if scalar else transformers.AutoModelForCausalLM
    trainer = trainer_type(
        model=model_type.from_pretrained(folder, dtype=dtype, attn_implementation="sdpa"),
        train_dataset=datasets.Dataset.from_json(recipe["dataset_name"], cache_dir=recipe["output_dir"]),
        processing_class=transformers.AutoTokenizer.from_pretrained(folder),
        callbacks=[timer],
        peft_config=adapter,
        **arguments,
    )
    # PEFT would widen each adapter's input to fp32, only for autocast to narrow it again.
    with disable_input_dtype_casting(trainer.model):
        trainer.train()

    steps = [line for line in trainer.state.log_history if "loss" in line]
    for line, seconds in zip(steps, timer.seconds, strict=True):
        line["step_seconds"] = seconds
    steps[0]["versions"] = f"TRL {trl.__version__}, PyTorch {torch.__version__}"
    if adapter:
        steps[0]["versions"] += f", PEFT {peft.__version__}"
    if isinstance(trainer, TimedDPOTrainer):
        steps[0]["reference_seconds"] = trainer.reference_seconds
    Path(recipe["output_dir"], "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in steps))


if __name__ == "__main__":
    main()
