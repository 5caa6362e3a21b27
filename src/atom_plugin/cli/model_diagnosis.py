"""What `doctor` finds out about a model, from its config and its safetensors headers."""

import re
import shlex
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from atom_plugin import machine
from atom_plugin.cli import meta_model
from atom_plugin.cli.diagnosis import Report, gib
from atom_plugin.contract import AttentionSpec, Limits, Mesh
from atom_plugin.errors import AtomError
from atom_plugin.hosts import hand_over, images
from atom_plugin.hosts.features import Feature, refuse
from atom_plugin.kernels import selection
from atom_plugin.models.config import Config
from atom_plugin.models.config_file import architecture_of, read_fields, read_raw, text_architecture
from atom_plugin.models.config_values import check_values
from atom_plugin.models.loading import Source
from atom_plugin.models.registry import ARCHITECTURES
from atom_plugin.weights.files import NoSafetensors, OnlyPickles
from atom_plugin.weights.index import Stored, read_index
from atom_plugin.weights.sharding import possible_sizes
from atom_plugin.weights.tokenizer_files import check_tokenizer

_OTHER_MODEL = "choose a checkpoint that docs/features.md lists as served"
# The command, and its flag for tensor parallelism.
_COMMANDS = {
    "vllm": ("vllm serve", "--tensor-parallel-size"),
    "sglang": ("python -m sglang.launch_server --model-path", "--tp-size"),
}
# Config fields that give away what a model of the host's would ask of us.
_TELLTALES = {
    Feature.MULTIMODAL: "vision_config|audio_config",
    Feature.ENCODER: "is_encoder_decoder",
    Feature.RECURRENT_STATE: "mamba_.*|state_size|linear_conv_kernel_dim|conv_L_cache",
    Feature.LATENT_ATTENTION: "kv_lora_rank",
    Feature.SOFT_CAPPING: "attn_logit_softcapping",
    Feature.ALIBI: "alibi",
    Feature.ATTENTION_VARIANT: "attention_chunk_size",
}


def examine_model(report: Report, model: str) -> None:
    facts = report.facts["model"] = {"name": model}
    try:
        _examine(report, model)
    except AtomError as error:
        facts["support"] = "refused"
        report.refusal(error)


def _examine(report: Report, model: str) -> None:
    facts, fields = report.facts["model"], read_raw(model)
    facts["architecture"] = architecture = architecture_of(fields)
    stored = fields.get("quantization_config")
    with_tower = images.can_serve(fields, model, None)
    if (text := text_architecture(fields)) and (with_tower or not selection.on_gpu()):
        if not with_tower:
            report.warn(f"only its text model, a {text}, will be served", "send it no images")
        architecture, stored = text, stored or fields["text_config"].get("quantization_config")
    facts["format"] = format_name(fields)
    handed_over = hand_over.reason_for(architecture, stored, asked=None)
    ours = architecture in ARCHITECTURES and not handed_over
    if ours:
        check_values(fields)
    if not handed_over:
        fields = read_fields(model)
        _refuse_as_start_up_would(architecture, fields)
    index = _index(report, model, ours)
    specs = _check_load(report, fields, index) if ours else []
    hosts = list(report.facts["hosts"])
    if ours:
        check_tokenizer(model)
    else:
        hosts = hosts_that_have(hosts, architecture)
        outcome = "as without the plugin, on our scheduler" if handed_over else "more slowly"
        report.warn(f"the host's own {architecture} will serve it, {outcome}", _OTHER_MODEL)
    facts["support"] = "supported" if ours else "fallback"
    ranks = _check_memory(report, fields, index, specs)
    facts["command"] = [
        f"{command} {shlex.quote(model)} --plugin atom" + f" {flag} {ranks}" * (ranks > 1)
        for command, flag in map(_COMMANDS.__getitem__, hosts)
    ]


def format_name(fields: Mapping[str, Any]) -> str:
    match fields:
        case {"quantization_config": {"quant_method": str() as method}}:
            return method
    return fields.get("dtype") or fields.get("torch_dtype") or "unquantised"


def _refuse_as_start_up_would(architecture: str, fields: Mapping[str, Any]) -> None:
    """Start-up asks the host, which takes too long to import."""
    if architecture in ARCHITECTURES:
        return
    asked = {
        feature: any(value and re.fullmatch(names, name) for name, value in fields.items())
        for feature, names in _TELLTALES.items()
    }
    asked[Feature.ALIBI] |= fields["model_type"] in ("bloom", "mpt")
    generates = architecture.endswith(("ForCausalLM", "LMHeadModel", "ConditionalGeneration"))
    refuse({**asked, Feature.POOLING: not generates})


def _index(report: Report, model: str, ours: bool) -> dict[str, Stored]:
    try:
        index = read_index(model)
    except NoSafetensors as error:
        if ours and not isinstance(error, OnlyPickles):
            raise
        report.warn(f"{model} has no safetensors, so its weights were not checked", str(error.fix))
        return {}
    dtypes = sorted({each.dtype for each in index.values()})
    pickled = any(each.path and each.path.suffix == ".bin" for each in index.values())
    files = "pytorch_model.bin" if pickled else "safetensors"
    report.facts["model"]["format"] = f"{files}, {' and '.join(dtypes)}"
    return index


def _check_load(
    report: Report, fields: Mapping[str, Any], index: Mapping[str, Stored]
) -> list[AttentionSpec]:
    """On a GPU the flags pick the kernels, so there only a dry run names them."""
    limits = Limits(tokens=1, sequences=1, context=Config(fields)["max_position_embeddings"])
    source, backend = Source(fields, index or None), meta_model.reference_backend()
    built = meta_model.build(source, torch.bfloat16, backend, limits, Mesh())
    if not selection.on_gpu():
        report.facts["kernels"] = meta_model.cpu_kernels(built)
    return built.specs


def hosts_that_have(hosts: list[str], architecture: str) -> list[str]:
    having = [host for host in hosts if _host_has(host, architecture)]
    if hosts and not having:
        raise AtomError(f"neither we nor the host have a {architecture}", _OTHER_MODEL)
    return having


def weight_bytes(index: Mapping[str, Stored]) -> int:
    """The hosts serve in 16 bits unless told."""
    return sum(
        each.elements * (4 if each.dtype == "I32" else min(each.itemsize, 2))
        for each in index.values()
    )


def _host_has(host: str, architecture: str) -> bool:
    spec = find_spec(host)
    if spec is None or spec.origin is None:
        return False
    pattern = "model_executor/models/registry.py" if host == "vllm" else "srt/models/*.py"
    named = re.compile(rf'("|class ){re.escape(architecture)}\b'.encode())
    return any(named.search(path.read_bytes()) for path in Path(spec.origin).parent.glob(pattern))


def _check_memory(
    report: Report,
    fields: Mapping[str, Any],
    index: Mapping[str, Stored],
    specs: list[AttentionSpec],
) -> int:
    """Returns the fewest ranks that hold the weights."""
    facts, weights = report.facts["model"], weight_bytes(index)
    if index:
        facts["weights_gib"] = gib(weights)
    if specs:
        facts["context"] = context = fields["max_position_embeddings"]
        facts["kv_bytes_per_token"] = sum(spec.bytes_per_token for spec in specs)
        facts["kv_gib_at_context"] = gib(context * facts["kv_bytes_per_token"])
    on_gpu, ranks = selection.on_gpu(), 1
    free = torch.cuda.mem_get_info()[0] if on_gpu else machine.free_memory()
    if on_gpu and specs:
        sizes = possible_sizes(
            specs[0].heads, specs[0].kv_heads, fields.get("linear_num_key_heads", 0)
        )
        sizes = [size for size in sizes if size <= torch.cuda.device_count()]
        ranks = next((size for size in sizes if weights < 0.8 * free * size), sizes[-1])
    spare = free * ranks - weights
    if spare <= 0:
        cause = f"its weights take {gib(weights)} GiB, and {gib(free * ranks)} GiB are free"
        report.error(cause, "free some memory, or choose a smaller model")
    elif specs and facts["kv_gib_at_context"] > gib(spare * (0.8 if on_gpu else 0.5)):
        outcome = "start-up may stop" if on_gpu else "start-up will lower the limit"
        cause = f"the KV cache cannot hold a request of {context} tokens, so {outcome}"
        report.warn(cause, "set --max-model-len (vLLM) or --context-length (SGLang)")
    return ranks
