"""Copies of a checkpoint in FP8 and MXFP4, each beside a copy with the same values in f32."""

import json
import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

LARGEST_FP8 = 448


def copy_with(source, tensors, quantization=None, parent="."):
    folder = Path(tempfile.mkdtemp(dir=parent))
    shutil.copytree(source, folder, dirs_exist_ok=True)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def fp8(source, block, parent="."):
    """`block` is a size, as Qwen has it, "tensor", as Mistral has it, or "channel", as compressed-tensors has it."""
    wide = load_file(Path(source) / "model.safetensors")
    narrow = dict(wide)
    for name, weight in wide.items():
        if ".layers." not in name or weight.dim() < 2 or any(kept in name for kept in ("conv1d", "gate.", "router")):
            continue
        rows, columns = weight.shape[-2:]
        size = {"tensor": (rows, columns), "channel": (1, columns)}.get(str(block), block)
        scales = torch.nn.functional.max_pool2d(weight.abs()[None], size, ceil_mode=True)[0] / LARGEST_FP8
        spread = scales.repeat_interleave(size[0], -2).repeat_interleave(size[1], -1)[..., :rows, :columns]
        narrow[name] = (weight / spread).to(torch.float8_e4m3fn)
        wide[name] = narrow[name].float() * spread
        if block == "tensor":
            narrow[f"{name}_scale_inv"] = scales.squeeze()
            narrow[name.removesuffix("weight") + "activation_scale"] = torch.tensor(0.1)
        else:
            narrow[name + ("_scale" if block == "channel" else "_scale_inv")] = scales
    settings = {"quant_method": "fp8", "weight_block_size": None if block == "tensor" else block}
    if block == "channel":
        settings = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    return copy_with(source, narrow, settings, parent), copy_with(source, wide, parent=parent)


def mxfp4(source, parent="."):
    """gpt-oss's experts get random codes, which transformers widens."""
    wide = load_file(Path(source) / "model.safetensors")
    narrow = dict(wide)
    torch.manual_seed(0)
    for name in [name for name in wide if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = narrow.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(119, 123, blocks.shape[:3], dtype=torch.uint8)
        narrow |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        wide[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return copy_with(source, narrow, {"quant_method": "mxfp4"}, parent), copy_with(source, wide, parent=parent)


@torch.no_grad()
def round_products_to_fp8(network):
    """As `--dtype fp8` does: each row of a layer's weights and of its input has a scale of its own."""

    def rounded(values):
        scales = values.abs().amax(-1, keepdim=True) / LARGEST_FP8
        return (values / scales).to(torch.float8_e4m3fn).float() * scales

    for module in network.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.copy_(rounded(module.weight.bfloat16().float()))
            module.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0]))
