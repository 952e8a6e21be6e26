"""The jobs that are timed, from random weights. A rehearsal has the same jobs at tiny sizes."""

import json
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lib.gpu_check.host import Host
from lib.programs import ROOT

TOKENIZER = ROOT / "tests/conformance/models/llama"
TINY = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": 523,
}
TINY_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "head_dim": 32}
TINY_DELTA_NET = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
LORA = {"use_peft": True, "lora_r": 16, "lora_alpha": 32, "lora_dropout": 0.0, "lora_target_modules": "all-linear"}
NF4 = {"load_in_4bit": True}
# A random model's answers are all alike to a real reward, and equal rewards leave nothing to learn.
REWARD = """import random, sys
def reward(*_): return random.random()
if __name__ == "__main__":
    for _ in sys.stdin: print(reward(), flush=True)
"""


@dataclass(frozen=True)
class Workload:
    key: str  # For file names.
    title: str
    recipe: dict[str, Any]
    # The peer's micro-batches, tried in turn until one fits. With none, it is compared with the workload before it.
    peer_attempts: tuple[dict[str, Any], ...] = ()


def micro_batches(*sizes: int) -> tuple[dict[str, Any], ...]:
    """The last resort is the smallest with gradient checkpointing."""
    attempts: list[dict[str, Any]] = [{"micro_batch": size} for size in sizes]
    return (*attempts, attempts[-1] | {"gradient_checkpointing": True})


def model_folder(host: Host, shape: str) -> Path:
    """That config from inputs/, with the tiny tokenizer and a chat template."""
    folder = host.scratch / shape
    folder.mkdir(exist_ok=True)
    for file in TOKENIZER.glob("tokenizer*.json"):
        shutil.copyfile(file, folder / file.name)
    shutil.copyfile(ROOT / "inputs/plain-chat.jinja", folder / "chat_template.jinja")
    config = json.loads((ROOT / "inputs" / shape / "config.json").read_text())
    if host.emulated:
        config |= TINY | (TINY_EXPERTS if "num_experts" in config else {})
        config |= TINY_DELTA_NET if "linear_num_key_heads" in config else {}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def text_of(tokens: int, row: int) -> str:
    """The tiny tokenizer makes one token of each of these digits."""
    return "".join("06789"[(i * i + row * i + row) % 5] for i in range(tokens))


def write_rows(host: Host, name: str, rows: list[dict[str, Any]]) -> str:
    file = host.scratch / f"{name}.jsonl"
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(file)


def pairs(host: Host, count: int, longest: int) -> str:
    """Answers have from a half to the whole of `longest`, and a prompt has a quarter."""
    half = longest // 2
    rows = [
        {
            "prompt": [{"role": "user", "content": text_of(half // 2, row)}],
            "chosen": [{"role": "assistant", "content": text_of(half + row * 97 % half, row + 1)}],
            "rejected": [{"role": "assistant", "content": text_of(half + row * 61 % half, row + 2)}],
        }
        for row in range(count)
    ]
    return write_rows(host, f"pairs-{count}-{longest}", rows)


def recipe_for(host: Host, shape: str, data: str, **settings: Any) -> dict[str, Any]:
    return {
        "model_name_or_path": str(model_folder(host, shape)),
        "random_init": True,
        "dataset_name": data,
        "dataset_cache_dir": "off",
        "device": "cuda",
        "precision": host.half,
        "shuffle": False,
        "max_steps": 2 if host.emulated else 5,
        "learning_rate": 1e-6,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "save_strategy": "no",
        "save_final_model": False,
    } | settings


def orpo(host: Host, shape: str, ranks: int = 1) -> dict[str, Any]:
    rows, longest = (4 * ranks, 16) if host.emulated else (16 * ranks, 768)
    data = pairs(host, rows, longest)
    return recipe_for(host, shape, data, objective="orpo", beta=0.1, global_batch_size=rows, max_length=1024)


def training_workloads(host: Host) -> list[Workload]:
    length = 96 if host.emulated else 8192
    # BOS and EOS make up the length.
    texts = write_rows(host, "long", [{"text": text_of(length - 2, row)} for row in range(2)])
    long_rows = recipe_for(host, "qwen2.5-1.5b", texts, objective="sft", global_batch_size=2, max_length=length)
    return [
        Workload(
            "orpo", "ORPO on all weights of Qwen2.5-1.5B's shape", orpo(host, "qwen2.5-1.5b"), micro_batches(4, 2, 1)
        ),
        Workload("lora", "ORPO with LoRA on Llama-3-8B's shape", orpo(host, "llama3-8b") | LORA, micro_batches(2, 1)),
        Workload("qlora", "ORPO with QLoRA on Llama-3-8B's shape", orpo(host, "llama3-8b") | LORA | NF4),
        Workload(
            "long", "SFT on rows of 8,192 tokens, on all weights of Qwen2.5-1.5B's shape", long_rows, micro_batches(1)
        ),
    ]


def expert_workloads(host: Host) -> list[Workload]:
    """A few layers of many experts each. They have no peer."""
    recipe = orpo(host, "qwen3-moe-4-layers") | LORA
    gpt_oss = orpo(host, "gpt-oss-2-layers")
    on_experts = LORA | {"lora_target_modules": "q_proj,v_proj,gate_up_proj,down_proj"}
    in_formats = [
        Workload(key, f"ORPO with LoRA on four layers of Qwen3-30B-A3B's shape, in {name}", recipe | weights)
        for key, name, weights in (
            ("experts", "16 bits", {}),
            ("experts-nf4", "NF4", NF4),
            ("experts-int8", "8 bits", {"load_in_8bit": True}),
        )
    ]
    return [
        *in_formats,
        Workload("gpt-oss", "ORPO on all weights of two layers of gpt-oss's shape", gpt_oss),
        Workload("gpt-oss-mxfp4", "ORPO with LoRA on two layers of gpt-oss's shape, in MXFP4", gpt_oss | on_experts),
    ]


def grpo(host: Host, shape: str) -> dict[str, Any]:
    """Eight samples of each of eight prompts, all decoded at once and to one length."""
    prompts, group, prompt_tokens, new_tokens = (2, 2, 8, 4) if host.emulated else (8, 8, 512, 128)
    rows = [{"prompt": [{"role": "user", "content": text_of(prompt_tokens, row)}]} for row in range(prompts)]
    (reward := host.scratch / "reward.py").write_text(REWARD)
    samples = prompts * group
    settings = {
        "objective": "grpo",
        "global_batch_size": samples,
        "num_generations": group,
        "max_concurrent_samples": samples,
        "max_prompt_length": 1024,
        "max_completion_length": new_tokens,
        "min_new_tokens": new_tokens,
        "reward_command": shlex.join([sys.executable, str(reward)]),
        "max_steps": 2,
    }
    return recipe_for(host, shape, write_rows(host, "prompts", rows), **settings)


def sampling_workloads(host: Host) -> list[Workload]:
    small, large = grpo(host, "qwen2.5-1.5b"), grpo(host, "llama3-8b")
    samples = small["global_batch_size"]
    student = {key: value for key, value in small.items() if key not in ("num_generations", "reward_command")} | {
        "objective": "distill",
        "teacher_model_name_or_path": small["model_name_or_path"],
        "teacher_random_init": True,
        "global_batch_size": samples // small["num_generations"],
        "beta": 0.5,
    }
    return [
        # It has no peer, and comes first so that it is not compared with another's.
        Workload("distill", "distillation with LoRA between two models of Qwen2.5-1.5B's shape", student | LORA),
        Workload(
            "grpo", "a GRPO step on Qwen2.5-1.5B's shape", small, micro_batches(samples // 4, samples // 4 // 2 or 1)
        ),
        Workload("decode", "decoding with LoRA on Llama-3-8B's shape", large | LORA, ({"only_decodes": True},)),
    ]


def delta_net_workloads(host: Host) -> list[Workload]:
    """Three layers with a gated delta net and one with attention. They have no peer."""
    shape, title = "qwen3.5-4-layers", "with LoRA on four layers of Qwen3.5-27B's shape"
    return [
        Workload("delta", f"ORPO {title}", orpo(host, shape) | LORA),
        Workload("delta-grpo", f"a GRPO step {title}", grpo(host, shape) | LORA),
    ]
