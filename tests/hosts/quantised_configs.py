"""What both hosts must make of a quantised config, or of a flag that asks for quantisation."""

import pytest

from tests.hosts.forks import config_only

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}
FOREIGN = AWQ | {"version": "gemv"}
LLAMA, GPT2 = ("LlamaForCausalLM", "llama"), ("GPT2LMHeadModel", "gpt2")

each_refusal = pytest.mark.parametrize(
    "family, method, flags, cause",
    [
        (LLAMA, FOREIGN, "", "format awq with version='gemv' is not supported"),
        (LLAMA, AWQ, "--quantization gptq_marlin", "already in awq"),
        (LLAMA, None, "--quantization gptq", "no quantization_config.* quantize_config.json"),
        (LLAMA, None, "--quantization fp8", "only to atom_int8.* drop --quantization fp8"),
        (LLAMA, FP8, "--quantization atom_int8", "already in fp8"),
        (GPT2, FP8, "", "we have no GPT2LMHeadModel"),
        (GPT2, None, "--quantization atom_int8", "we have no GPT2LMHeadModel"),
        (GPT2, None, "--kv-cache-dtype fp8", "drop --kv-cache-dtype"),
    ],
)


def quantised(folder, family, method):
    fields = {"quantization_config": method} if method else {}
    return config_only(folder, *family, dtype="float16", **fields)
