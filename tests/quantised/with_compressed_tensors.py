"""Checkpoints that compressed-tensors writes, and those of DeepSeek's `fp8` made from them."""

import json
import zlib

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file

from tests import oracle
from tests.quantised.models import PROMPTS, record, unquantised

_ALWAYS_IGNORED = ["lm_head", "re:.*weights_proj"]


def write(folder, family, preset, ignore=(), **sizes):
    model = unquantised(folder, family, **sizes)
    peaks = _input_peaks(model)
    config = QuantizationConfig(
        config_groups={preset: ["Linear"]}, ignore=[*_ALWAYS_IGNORED, *ignore]
    )
    apply_quantization_config(model, config)
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            _calibrate(module.weight_scale, _weight_peaks(module, scheme.weights), scheme.weights)
            if hasattr(module, "input_scale"):
                _calibrate(module.input_scale, peaks[module], scheme.input_activations)
    return _export(folder, model)


def write_int4(folder, family, ignore=("lm_head",), sizes=None, **weights):
    """Only the releases that have a g_idx can write `actorder="group"`."""
    model = unquantised(folder, family, **sizes or {})
    weights = {"num_bits": 4, "type": "int", "strategy": "group"} | weights
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=list(ignore)))
    for name, module in model.named_modules():
        if scheme := getattr(module, "quantization_scheme", None):
            inputs = module.weight.shape[1]
            size, by_group = scheme.weights.group_size or inputs, torch.arange(inputs)
            if "actorder" in weights:
                by_group = random_order(name, inputs)
                module.weight_g_idx.data = by_group.argsort().int() // size
            lowest, highest = module.weight[:, by_group].unflatten(1, (-1, size)).aminmax(dim=-1)
            scale, zero_point = calculate_qparams(lowest, highest, scheme.weights)
            module.weight_scale.data = scale.detach().half().float()  # GPTQ can hold these too
            if not scheme.weights.symmetric:
                module.weight_zero_point.data = zero_point.detach()
            # Left between two codes, a weight would round another way in the oracle's bf16 run.
            rounded = module(torch.eye(inputs)) - module(torch.zeros(1, inputs))
            module.weight.data = rounded.detach().T.contiguous()
    return _export(folder, model)


def random_order(module, inputs):
    """Calibration gives one order to all that have the same input. Here k_proj has its own."""
    seed = zlib.crc32(module.replace("up_proj", "gate_proj").replace("v_proj", "q_proj").encode())
    return torch.randperm(inputs, generator=torch.Generator().manual_seed(seed))


def _export(folder, model):
    record(folder, model)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save_file(
        {n: x.contiguous() for n, x in model.state_dict().items()}, folder / "model.safetensors"
    )
    compressor.update_config(folder)
    return folder


def respell_as_fp8(folder, static=False, ignored=()):
    """By DeepSeek-V3's README_WEIGHTS.md for blocks, and by vLLM's FP8 guide for whole tensors."""
    config, tensors = folder / "config.json", load_file(folder / "model.safetensors")
    method = {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": [*ignored]}
    if not static:
        method |= {"activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
        tensors = {n.replace("weight_scale", "weight_scale_inv"): x for n, x in tensors.items()}
    save_file({name: x.clone() for name, x in tensors.items()}, folder / "model.safetensors")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": method}))
    return folder


def _input_peaks(model):
    peaks = {}

    def note(module, inputs):
        peaks[module] = inputs[0].abs().max()

    linears = (each for each in model.modules() if isinstance(each, torch.nn.Linear))
    hooks = [each.register_forward_pre_hook(note) for each in linears]
    oracle.logits(model, PROMPTS[0] + PROMPTS[1] + PROMPTS[2])
    for hook in hooks:
        hook.remove()
    return peaks


def _weight_peaks(module, args):
    outputs, inputs = module.weight.shape
    block = {"tensor": (outputs, inputs), "channel": (1, inputs), "group": (1, args.group_size)}
    size = block.get(args.strategy) or args.block_structure
    return torch.nn.functional.max_pool2d(module.weight.abs()[None], size, ceil_mode=True)[0]


def _calibrate(scale, peaks, args):
    scale.data = calculate_qparams(-peaks, peaks, args)[0].detach().reshape(scale.shape)
