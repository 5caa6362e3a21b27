"""Lays out what compressed-tensors wrote in INT4 as the other formats would.

Their own libraries are too slow for the quick tests. The slow ones hold our readers to them.
"""

import shutil

import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from safetensors.torch import load_file, save_file

from tests.models.families import edit_config
from tests.quantised.with_compressed_tensors import random_order

_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def respelt(source, folder, layout, **method):
    """`layout` makes one module's tensors of its name, and its signed codes, scales and zeros."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    tensors = load_file(source / "model.safetensors")
    for module in [name.rpartition(".")[0] for name in tensors if name.endswith("_packed")]:
        parts = "packed", "scale", "zero_point", "shape"
        words, scales, zeros, shape = (tensors.pop(f"{module}.weight_{x}", None) for x in parts)
        codes = unpack_from_int32(words, 4, shape)
        if zeros is None:
            zeros = torch.zeros_like(scales, dtype=torch.int8)
        else:
            zeros = unpack_from_int32(zeros, 4, scales.shape, packed_dim=0)
        for part, tensor in layout(module, codes, scales, zeros).items():
            tensors[f"{module}.{part}"] = tensor.contiguous()
    save_file(tensors, folder / "model.safetensors")
    return edit_config(folder, quantization_config=method or None)


def gptq_v2(_module, codes, scales, zeros):
    inputs = codes.shape[1]
    return {
        "qweight": pack_to_int32(codes, 4).T,
        "scales": scales.T.half(),
        "qzeros": pack_to_int32(zeros.T, 4),
        "g_idx": torch.arange(inputs, dtype=torch.int32) // (inputs // scales.shape[1]),
    }


def gptq(*module):
    tensors = gptq_v2(*module)
    return tensors | {"qzeros": tensors["qzeros"] - 0x11111111}


def gptq_in_act_order(module, codes, scales, zeros):
    """Another model, whose columns are shuffled. Each takes its group with it."""
    order = random_order(module, codes.shape[1])
    tensors = gptq(module, codes[:, order], scales, zeros)
    return tensors | {"g_idx": tensors["g_idx"][order]}


def awq(_module, codes, scales, zeros):
    def packed(x):
        return pack_to_int32(x.T.unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1), 4)

    return {"qweight": packed(codes), "scales": scales.T.half(), "qzeros": packed(zeros)}


def floats_in_act_order(module, codes, scales, zeros):
    """The values of `gptq_in_act_order`."""
    values = (codes.unflatten(1, (scales.shape[1], -1)) - zeros[..., None]) * scales[..., None]
    return {"weight": values.flatten(1)[:, random_order(module, codes.shape[1])]}
