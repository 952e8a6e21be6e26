"""The first gradient of each tensor in a conformance case, and how far one in 16 bits is from the one in fp32."""

import array
import json
import math
import struct
from pathlib import Path

from harness import CONFORMANCE, MODEL, command, copy_model, execute, read_weights

# PyTorch's own errors, from measure_gradient_errors.py.
PYTORCH_ERRORS = Path(__file__).with_name("gradient_errors.json")
# With so large an epsilon, AdamW's first update is -16 times the gradient. So the written weights give the gradient.
ONE_LINEAR_STEP = {
    "max_steps": 1,
    "warmup_steps": 0,
    "lr_scheduler_type": "constant",
    "learning_rate": 16e6,
    "adam_epsilon": 1e6,
    "weight_decay": 0.0,
    "max_grad_norm": 0.0,
}
# A gradient that is zero but for rounding, such as that of a bias under a pairwise loss, has no relative error. So a
# tensor's root mean square counts as at least this share of the largest tensor's.
SMALLEST_SIZE = 0.01
# Towers and buffers have no gradient.
UNTRAINED = ("vision_tower.", "multi_modal_projector.", "embed_vision.", "visual.", "layer_scalar")
# These have 4 values each, and the ratio of two such errors is often above 2 by chance. So they are judged as one.
POOLED = (".A_log", ".dt_bias")


def stored_tensors(file):
    """Each tensor's entry in the header, and its bytes."""
    raw = file.read_bytes()
    start = 8 + struct.unpack_from("<Q", raw)[0]
    entries = {name: entry for name, entry in json.loads(raw[8:start]).items() if name != "__metadata__"}
    return {name: (entry, raw[start:][slice(*entry["data_offsets"])]) for name, entry in entries.items()}


def values_of(entry, data):
    if entry["dtype"] == "BF16":
        return array.array("f", array.array("I", (half << 16 for half in array.array("H", data))).tobytes())
    code = {"F16": "e", "F32": "f"}[entry["dtype"]]
    return struct.unpack(f"<{math.prod(entry['shape'])}{code}", data)


def write_phi3(folder):
    """Phi-3 has no conformance case. This one has the tiny Llama's weights, with their projections fused."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
    copy_model(folder, model_type="phi3", architectures=["Phi3ForCausalLM"], rope_parameters=rope, sliding_window=24)
    tensors = stored_tensors(MODEL / "model.safetensors")
    for fused, parts in {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}.items():
        for name in [name for name in tensors if parts[0] in name]:
            entries, data = zip(*(tensors.pop(name.replace(parts[0], part)) for part in parts), strict=True)
            shape = [sum(entry["shape"][0] for entry in entries), entries[0]["shape"][1]]
            tensors[name.replace(parts[0], fused)] = (entries[0] | {"shape": shape}, b"".join(data))
    return store_tensors(folder, tensors)


def store_tensors(folder, tensors):
    """The reverse of stored_tensors()."""
    header, body = {"__metadata__": {"format": "pt"}}, b""
    for name, (entry, data) in tensors.items():
        header[name] = entry | {"data_offsets": [len(body), len(body) + len(data)]}
        body += data
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + body)
    return folder


def write_dense_mixtral(folder):
    """Every token takes all four experts, so rounding cannot change its choice."""
    return copy_model(folder, "mixtral", num_experts_per_tok=4)


def write_dense_qwen3_next(folder):
    return copy_model(folder, CONFORMANCE / "current/models/qwen3_next", num_experts_per_tok=6)


# Each is a conformance case with another model.
VARIANTS = {"orpo-phi3": ("orpo-llama", write_phi3), "orpo-all-experts": ("orpo-mixtral", write_dense_mixtral)}
VARIANTS["dpo-all-and-shared-experts"] = ("dpo-qwen3_next", write_dense_qwen3_next)
CURRENT = sorted(case.stem for case in CONFORMANCE.glob("current/cases/*.yaml"))
CASES = [*sorted(case.stem for case in CONFORMANCE.glob("cases/*.yaml")), *VARIANTS]
# Rounding may change a student's samples, and with them its gradient. test_distill.py has its 16 bits.
CASES += [name for name in CURRENT if not name.startswith("distill")]


class Case:
    """`recipe` and `changes` are its settings, with paths from `root`."""

    def __init__(self, name, scratch):
        self.scratch, self.changes = scratch, dict(ONE_LINEAR_STEP)
        original, write_model = VARIANTS.get(name, (name, None))
        self.root = CONFORMANCE / "current" if original in CURRENT else CONFORMANCE
        self.recipe = self.root / f"cases/{original}.yaml"
        start = self.root / json.loads(self.recipe.with_suffix(".json").read_text())["start"]
        if write_model:
            self.changes["model_name_or_path"] = str(write_model(scratch / "model"))
            start = scratch / "model/model.safetensors"
        self.start = {
            name: values_of(*tensor)
            for name, tensor in stored_tensors(start).items()
            if not any(part in name for part in UNTRAINED)
        }

    def gradient_in(self, output):
        """Up to a factor that all share."""
        weights = read_weights(output)
        gradient = {}
        for name, start in self.start.items():
            judged_as = "the delta nets' A_log and dt_bias" if name.endswith(POOLED) else name
            gradient.setdefault(judged_as, []).extend(a - b for a, b in zip(start, weights[name], strict=True))
        return gradient

    def gradient(self, name, **options):
        """preftune's, from a run of this name."""
        options |= self.changes | {"global_batch_size": 8, "per_device_train_batch_size": 3, "save_strategy": "no"}
        execute([*command("train", output_dir=self.scratch / name, **options), self.recipe], cwd=self.root)
        return self.gradient_in(self.scratch / name)


def sizes_of(gradient):
    """Each tensor's length as a vector, by which its errors are divided."""
    typical = {name: math.hypot(*values) / math.sqrt(len(values)) for name, values in gradient.items()}
    smallest = SMALLEST_SIZE * max(typical.values())
    return {name: max(typical[name], smallest) * math.sqrt(len(values)) for name, values in gradient.items()}


def relative_errors(rounded, exact):
    return {name: math.dist(rounded[name], exact[name]) / size for name, size in sizes_of(exact).items()}


def scale_errors(rounded, exact):
    """The part of each tensor's error that lies along its exact gradient: 0.05 if it is 5% too large or too small."""
    return {
        name: abs(sum((ours - true) * true for ours, true in zip(rounded[name], exact[name], strict=True))) / size**2
        for name, size in sizes_of(exact).items()
    }
