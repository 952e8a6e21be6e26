"""The main job on a pretrained model and real pairs: ORPO in 16 bits, with a resume and a merge, beside the CPU."""

import json
from pathlib import Path

from lib.gpu_check.checker import Checker
from lib.programs import write_recipe
from lib.runs import CheckError, compare_weights, expect

MOST_LOSS_ERROR = 0.02
# Its arguments are the merged model and the one that the job wrote.
LOAD_IN_TRANSFORMERS = """import sys, torch, transformers
load = transformers.AutoModelForCausalLM.from_pretrained
(merged, problems), (written, _) = (load(folder, output_loading_info=True) for folder in sys.argv[1:])
assert not any(problems.values()), problems
torch.testing.assert_close(merged.state_dict(), written.state_dict(), rtol=0, atol=0)
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
ids = tokenizer("The capital of France is Paris.", return_tensors="pt").input_ids
loss = merged(ids, labels=ids).loss.item()
assert loss < 0.7 * torch.tensor(merged.config.vocab_size).log(), f"its loss of {loss} is near that of a guess"
print(f"transformers {transformers.__version__} loads it, with a loss of {loss:.2f} on a sentence")
"""


def losses_in(folder: Path) -> list[float]:
    return [
        line["loss"] for line in map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()) if "loss" in line
    ]


def main_job(checker: Checker) -> None:
    host = checker.host
    assert host.data is not None
    steps, rows, length = (2, 1, 96) if host.emulated else (200, 2, 512)
    recipe = {
        "objective": "orpo",
        "model_name_or_path": str(Path(host.model).resolve()) if Path(host.model).exists() else host.model,
        "dataset_name": str(host.data.resolve()),
        "precision": host.half,
        "save_dtype": "fp32",
        "global_batch_size": rows,
        "max_length": length,
        "max_steps": steps,
        "save_steps": steps // 2,
        "learning_rate": 8e-6,
        "logging_steps": 1,
    }
    on_gpu, resumed, on_cpu, merged = (host.scratch / name for name in ("gpu", "resumed", "cpu", "merged"))

    def train(name: str, folder: Path, **settings: object) -> bool:
        command = [host.bin / "preftune", "train", write_recipe(recipe | settings, folder)]
        return checker.check(name, command, quote=["GPU check"])

    if not train(f"{steps} steps of ORPO on {host.model}", on_gpu, device="cuda"):
        return
    middle = on_gpu / f"checkpoint-{steps // 2}"
    if train(f"the same from {middle.name}", resumed, device="cuda", resume_from_checkpoint=str(middle)):
        try:
            expect(losses_in(resumed) == losses_in(on_gpu)[steps // 2 :], "it has other losses")
            compare_weights(resumed, on_gpu, exactly=True)
            checker.record("ok", "the resumed run ends on the same bits")
        except CheckError as difference:
            checker.record("FAILED", f"the resumed run differs: {difference}")
        merge = [host.bin / "preftune-merge", resumed / f"checkpoint-{steps}", merged, "--save_dtype", "fp32"]
        name = "the merged model in transformers"
        if checker.check("its merge", merge) and checker.python_has(name, "transformers"):
            checker.check(name, [host.python, "-c", LOAD_IN_TRANSFORMERS, merged, on_gpu], quote=["loads it"])
    if train("the same on the CPU", on_cpu, device="cpu", save_strategy="no", save_final_model=False):
        both = list(zip(losses_in(on_gpu), losses_in(on_cpu), strict=True))
        error = max(abs(ours / theirs - 1) for ours, theirs in both)
        text = f"the losses are within {error:.2%} of the CPU's; the last are {both[-1][0]:.4f} and {both[-1][1]:.4f}"
        checker.record("ok" if error <= MOST_LOSS_ERROR else "FAILED", text)
