"""Writes gradient_errors.json: for each case and 16-bit type, PyTorch's relative error in each first gradient.

That is TRL's trainer with eager attention on a CPU, in mixed precision as accelerate runs it: fp32 weights, the model's
forward pass under autocast, and for fp16 a scaled loss. It needs what tests/conformance/make_cases.py needs.
Given the names of cases, it measures only those.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import peft
import torch
import transformers
import trl
import yaml
from accelerate.utils import convert_outputs_to_fp32

from gradients import CASES, PYTORCH_ERRORS, Case, relative_errors
from harness import CONFORMANCE

sys.path.insert(0, str(CONFORMANCE))
import make_cases

TRAINERS = dict(make_cases.TRAINERS)
AUTO_CLASS = make_cases.auto_class
TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def in_mixed_precision(trainer_class, dtype, loss_scale):
    class Trainer(trainer_class):
        def __init__(self, **arguments):
            super().__init__(**arguments)
            for model in filter(None, [self.model, getattr(self, "ref_model", None)]):
                model.forward = convert_outputs_to_fp32(torch.autocast("cpu", dtype)(model.forward))
            self.accelerator.backward = self.backward

        def backward(self, loss, **_):
            (loss * loss_scale).backward()
            for weight in self.model.parameters():
                if weight.grad is not None:
                    weight.grad /= loss_scale

    return Trainer


def gradient(case, dtype=None, loss_scale=1):
    recipe = yaml.safe_load(case.recipe.read_text()) | case.changes
    trainer, config = TRAINERS[recipe["objective"]]
    make_cases.TRAINERS[recipe["objective"]] = (
        in_mixed_precision(trainer, dtype, loss_scale) if dtype else trainer,
        config,
    )
    # A model with a tower is loaded whole, so that an adapter's modules have the names that it was saved with.
    config_of_model = transformers.AutoConfig.from_pretrained(case.root / recipe["model_name_or_path"])
    has_tower = hasattr(config_of_model, "vision_config")
    make_cases.auto_class = (lambda _: transformers.AutoModelForImageTextToText) if has_tower else AUTO_CLASS
    with tempfile.TemporaryDirectory() as output:
        make_cases.train(case.root, recipe, output)
        return case.gradient_in(Path(output))


def errors_in(case, dtype, exact):
    """fp16's loss scale is the largest that does not overflow, as GradScaler would find it."""
    for loss_scale in [2**power for power in range(16, -1, -2)] if dtype == torch.float16 else [1]:
        errors = relative_errors(gradient(case, dtype, loss_scale), exact)
        if all(error < 1e3 for error in errors.values()):
            return {name: float(f"{error:.3g}") for name, error in errors.items()}
    raise OverflowError(case.recipe)


def main():
    transformers.logging.set_verbosity_error()
    os.chdir(CONFORMANCE)  # An adapter names its base from there.
    known = json.loads(PYTORCH_ERRORS.read_text()) if sys.argv[1:] else {"made_with": {}, "errors": {}}
    versions, errors = known["made_with"], known["errors"]
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            case = Case(name, Path(scratch))
            exact = gradient(case)
            errors[name] = {key: errors_in(case, dtype, exact) for key, dtype in TYPES.items()}
        versions[name] = ", ".join(f"{one.__name__} {one.__version__}" for one in (torch, transformers, trl, peft))
        print(name, {key: max(each.values()) for key, each in errors[name].items()}, flush=True)
    PYTORCH_ERRORS.write_text(json.dumps({"made_with": versions, "errors": errors}, indent=1) + "\n")


if __name__ == "__main__":
    main()
