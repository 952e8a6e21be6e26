"""Writes the files beside it, with PyTorch 2.13 and bitsandbytes 0.50.2."""

import zipfile
from pathlib import Path

import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from safetensors.torch import save_file

HERE = Path(__file__).parent

grid = torch.arange(24.0).reshape(4, 6)
state = torch.nn.Module().state_dict()
state["grid"] = state["tied"] = grid
state["window"] = grid[1:, 2:5]
state["transposed"] = grid.half().T
state["spaced"] = grid.bfloat16()[::2, 1::2]
state["column"] = grid[:, 1]
state["repeated"] = grid[1].expand(2, 6)
state["module.parameter"] = torch.nn.Parameter(grid[3])
state["mask"] = torch.ones(1, 1, 2, 2, dtype=torch.bool)
state["positions"] = torch.arange(3)
state["scalar"] = torch.tensor(1.0)
state["wide"] = torch.zeros(2, dtype=torch.uint16)
state["note"] = 0.5
torch.save(state, HERE / "zip.bin")
torch.save(state, HERE / "legacy.bin", _use_new_zipfile_serialization=False)
torch.save(state, HERE / "zip64.bin", pickle_protocol=4)
with zipfile.ZipFile(HERE / "zip64.bin") as archive:
    members = {name: archive.read(name) for name in archive.namelist()}
zipfile.ZIP64_LIMIT = 0  # Every size and offset goes into a zip64 field, as those beyond 4 GiB do.
with zipfile.ZipFile(HERE / "zip64.bin", "w") as archive:
    for name, data in members.items():
        archive.writestr(zipfile.ZipInfo(name), data)

torch.manual_seed(0)
tensors, expected = {"norm": torch.ones(2, dtype=torch.float16)}, {}
for name, shape, settings in [
    ("odd", (5, 27), {}),
    ("as_bf16", (2, 64), {"quant_storage": torch.bfloat16}),
    ("nested", (331, 50), {"compress_statistics": True}),  # Its last four rows reach into a second group of scales.
]:
    packed, quant_state = quantize_4bit(torch.randn(shape), blocksize=64, quant_type="nf4", **settings)
    tensors[name] = packed
    tensors |= {f"{name}.{key}": value.clone() for key, value in quant_state.as_dict(packed=True).items()}
    expected[name] = dequantize_4bit(packed, quant_state)[-5:].clone()
save_file(tensors, HERE / "nf4.safetensors")
save_file(expected, HERE / "nf4-last-rows.safetensors")
