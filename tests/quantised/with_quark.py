"""Checkpoints that AMD Quark writes. It runs in an environment of its own, which ci/env makes.

Usage: python -m tests.quantised.with_quark FOLDER
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import save_file

from tests.quantised.libraries import written_by
from tests.quantised.models import PROMPTS, record, unquantised

_UNCOMMON = ["lm_head", "*weights_proj"]
# Family, scheme, and what it excludes, where that is not Quark's default for the family.
CHECKPOINTS = {
    "glm-mxfp4": ("glm_moe_dsa", "mxfp4", None),
    "glm-mxfp4-attention": ("glm_moe_dsa", "mxfp4", [*_UNCOMMON, "*shared_experts*"]),
    "llama-mxfp4-weights": ("llama", "mxfp4_weight_only", None),
    "llama-fp8": ("llama", "fp8", None),
    "deepseek-fp8-channels": ("deepseek_v3", "ptpc_fp8", _UNCOMMON),
    "gpt-oss-mxfp4-fp8": ("gpt_oss", "mxfp4_fp8", ["lm_head", "*router*", "*self_attn*"]),
    "gpt-oss-fp8": ("gpt_oss", "fp8", None),
    "qwen3-next-mxfp4": ("qwen3_next", "mxfp4", ["lm_head", "*mlp.gate", "*shared_expert_gate"]),
}
# With the order in which a word holds its codes.
INT4 = {
    "llama-int4": ("llama", "int4_wo_32", None, "reorder"),
    "llama-int4-channels": ("llama", "int4_wo_per_channel", None, "reorder"),
    "llama-uint4-channels": ("llama", "uint4_wo_per_channel", None, "order"),
    "deepseek-uint4": ("deepseek_v3", "uint4_wo_64", _UNCOMMON, "reorder"),
    "gpt-oss-uint4": ("gpt_oss", "uint4_wo_128", None, "order"),
}
BLOCKS, AT_LOAD = "deepseek-fp8-blocks", "deepseek-for-mxfp4-at-load"


def written():
    return written_by("quark")


def write(folder, family, scheme, excluded, pack_method="reorder"):
    from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors
    from quark.torch.utils.llm.model_preparation import preprocess_for_quantization

    model = unquantised(folder, family)
    if family == "gpt_oss":  # Quark takes its experts apart.
        preprocess_for_quantization(model)
    options = {"kv_cache_scheme": "fp8"} if scheme == "fp8" else {}
    config = LLMTemplate.get(family).get_config(scheme, exclude_layers=excluded, **options)
    quantiser = ModelQuantizer(config)
    calibration = torch.utils.data.DataLoader(torch.tensor(PROMPTS[:2]))
    static = scheme in ("fp8", "mxfp4_fp8")
    model = quantiser.freeze(quantiser.quantize_model(model, calibration if static else None))
    for name, module in model.named_modules():
        if hasattr(module, "fake_quantize_func"):  # Its default for MXFP4 needs a GPU.
            module.fake_quantize_func, module.fake_quantize_func_kwargs = module.fake_quantize, {}
        if name.endswith("_output_quantizer"):  # The oracle's KV cache stays unquantised.
            module.forward = lambda x: x
    record(folder, model)
    export_safetensors(model, folder, pack_method=pack_method)


def write_at_load(folder):
    """A 16-bit model, and the record of what Quark's MXFP4 makes of it."""
    write(folder, "deepseek_v3", "mxfp4", [*_UNCOMMON, "*mlp.gate", "*kv_b_proj"])
    plain = unquantised(folder, "deepseek_v3")
    save_file(
        {n: x.bfloat16() for n, x in plain.state_dict().items()}, folder / "model.safetensors"
    )


def write_blocks(folder):
    """Quark makes no blocks itself. It passes on those of another library, in its own words."""
    from quark.torch.export.prequantized_config_converter import FP8LinearConfigConverter

    from tests.quantised import with_compressed_tensors

    with_compressed_tensors.write(folder, "deepseek_v3", "FP8_BLOCK")
    layer = SimpleNamespace(weight=torch.zeros(1).to(torch.float8_e4m3fn), block_size=[128, 128])
    method = {"quant_method": "quark", "exclude": _UNCOMMON}
    method["global_quant_config"] = FP8LinearConfigConverter().convert(layer).to_dict()
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": method}))


def write_codes(path):
    """What Quark makes of every byte of MXFP4."""
    from quark.torch.utils.pack import create_pack_method

    codes = torch.arange(256, dtype=torch.uint8).view(16, 16)
    values = create_pack_method("per_group", "fp4").unpack(codes, False)
    save_file({"codes": codes, "values": values.float()}, path)


if __name__ == "__main__":
    for name, recipe in (CHECKPOINTS | INT4).items():
        write(Path(sys.argv[1], name), *recipe)
    write_blocks(Path(sys.argv[1], BLOCKS))
    write_at_load(Path(sys.argv[1], AT_LOAD))
    write_codes(Path(sys.argv[1], "codes.record"))
