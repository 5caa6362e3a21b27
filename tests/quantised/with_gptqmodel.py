"""Checkpoints in GPTQ and AWQ that GPTQModel writes, and its own reading of them.

Usage: python -m tests.quantised.with_gptqmodel FOLDER [real]
"""

import os
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from safetensors.torch import load_file, save_file

from tests import oracle
from tests.quantised.libraries import written_by
from tests.quantised.models import PROMPTS, record, unquantised
from tests.quantised.with_compressed_tensors import write_int4

_ACT_ORDER = {"desc_act": True, "act_group_aware": False}
_AWQ = {"method": "awq", "format": "gemm"}
_OVERRIDES = {
    r"-:.*\.0\.self_attn\.k_proj": {},
    r"+:.*\.1\.self_attn\.v_proj": {"group_size": 64, "sym": False},
    r".*\.0\.mlp\.down_proj": {"bits": 8},
}
# The family, and what differs from GPTQModel's default: symmetric, in groups of 128, as version 1.
CHECKPOINTS = {
    "gptq-act-order": ("llama", {"group_size": 32, "sym": False, **_ACT_ORDER}),
    "gptq-v2": ("llama", {"group_size": 64, "sym": False, "format": "gptq_v2"}),
    "gptq-channels": ("phi3", {"group_size": -1, **_ACT_ORDER}),
    "gptq-static-groups": ("llama", {"group_size": 32, "static_groups": True, **_ACT_ORDER}),
    "gptq-overrides": ("granite", {"dynamic": _OVERRIDES, "lm_head": True}),
    "gptq-head": (
        "phi3",
        {"dynamic": {"lm_head": {"group_size": 32}}, "lm_head": True, **_ACT_ORDER},
    ),
    "gptq-experts": ("deepseek_v3", {"group_size": 64, **_ACT_ORDER}),
    "awq": ("llama", {"group_size": 64, "sym": False, **_AWQ}),
    "awq-symmetric": ("llama", _AWQ),
    "awq-experts": ("qwen3_moe", {"sym": False, **_AWQ}),
}
COMPRESSED = "compressed-tensors-act-order"
REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def written():
    return written_by("gptqmodel")


def real_weights():
    return written_by("gptqmodel", "real")


def quantise(source, folder, options, prompts):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    config = QuantizeConfig(bits=4, device="cpu", offload_to_disk=False, **options)
    config.pack_impl = "original"  # The default takes minutes to compile.
    model = GPTQModel.load(str(source), config)
    calibration = [{"input_ids": each, "attention_mask": [1] * len(each)} for each in prompts]
    backend = BACKEND.AWQ_TORCH if options.get("method") == "awq" else BACKEND.GPTQ_TORCH
    model.quantize(calibration, backend=backend)
    model.save(str(folder))
    loaded = GPTQModel.load(str(folder), backend=backend, device="cpu").model
    for name, stored in load_file(folder / "model.safetensors").items():
        if name.endswith(".scales"):  # On a CPU it has rounded them to bf16.
            loaded.get_submodule(name.removesuffix(".scales")).scales = stored.float()
    return loaded


def decoded(loaded):
    """Its tensors in fp32, with each matrix as GPTQModel decodes it."""
    from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm

    tensors = {name: x.float() for name, x in loaded.state_dict().items()}
    for name, module in loaded.named_modules():
        if hasattr(module, "qweight"):
            if "awq" in type(module).__name__.lower():
                packed = module.qweight, module.qzeros, module.scales
                weight = dequantize_gemm(*packed, module.bits, module.group_size)
            else:
                weight = module.dequantize_weight()
            tensors[f"{name}.weight"] = weight.T.float()
    return tensors


def fill(model, tensors):
    for name in model.state_dict().keys() - tensors.keys():  # It takes Phi-3's MLP apart.
        halves = [tensors[name.replace("gate_up", half)] for half in ("gate", "up")]
        tensors[name] = torch.cat(halves)
    model.load_state_dict({name: tensors[name] for name in model.state_dict()})
    return model


def write(folder, family, options):
    with tempfile.TemporaryDirectory() as source:
        sizes = {"vocab_size": 2016}  # It packs 32 outputs at a time.
        if family == "qwen3_moe":  # It expects experts in every layer.
            sizes["mlp_only_layers"] = []
        model = unquantised(Path(source), family, **sizes)
        weights = {name: x.bfloat16() for name, x in model.state_dict().items()}
        save_file(weights, Path(source, "model.safetensors"), {"format": "pt"})
        loaded = quantise(source, folder, options, PROMPTS)
    record(folder, fill(model, decoded(loaded)))


def write_real(folder):
    """With the logits, on other text than it was calibrated with, of the model that it decodes."""
    from huggingface_hub import snapshot_download
    from transformers import AutoTokenizer

    source = snapshot_download(REAL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    encode = AutoTokenizer.from_pretrained(source).encode
    prompts = [
        encode(topics[name])[:512] for name in ("compound", "specialnames", "types", "strings")
    ]
    loaded = quantise(source, folder, {"group_size": 64, "sym": False, **_ACT_ORDER}, prompts)
    prompt, model = encode(topics["assignment"])[:128], oracle.load(source)
    plain = oracle.logits(model, prompt)
    wanted = oracle.logits(fill(model, decoded(loaded)), prompt)
    kept = {"prompt": torch.tensor(prompt), "wanted": wanted, "unquantised": plain}
    save_file(kept, folder / "oracle.record")


if __name__ == "__main__":
    root = Path(sys.argv[1])
    root.mkdir(exist_ok=True)
    os.chdir(root)  # It leaves its logs in the current folder.
    os.environ["GPTQMODEL_CPU_WORKERS"] = "2"  # On two cores it would start too few for itself.
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    if sys.argv[2:] == ["real"]:
        write_real(root)
    else:
        for name, recipe in CHECKPOINTS.items():
            write(root / name, *recipe)
        write_int4(
            root / COMPRESSED, "deepseek_v3", group_size=32, symmetric=False, actorder="group"
        )
