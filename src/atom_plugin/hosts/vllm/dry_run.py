"""Takes `vllm serve` as far as its resolved config. See hosts/dry_run.py."""

import functools
import os
import tempfile
from collections.abc import Sequence
from typing import Any

import torch

from atom_plugin import activation
from atom_plugin.contract import AttentionSpec, KVCache
from atom_plugin.hosts import dry_run, hand_over
from atom_plugin.hosts.cards import Card
from atom_plugin.hosts.seams import Seam
from atom_plugin.hosts.vllm import HOST
from atom_plugin.kernels.selection import on_gpu

_CHECKED = "a dry run checks the flags as the server does"
_ARGUMENTS = "vllm.entrypoints.common.cli_args"
SERVE = Seam("vllm.entrypoints.cli.serve:ServeSubcommand", _CHECKED)
LOAD_PARSERS = Seam(f"{_ARGUMENTS}:init_parser_plugin", _CHECKED, ("args",))
CHECK_PARSERS = Seam(f"{_ARGUMENTS}:validate_api_server_args", _CHECKED, ("args",))
REASONING_TOKENS = Seam(
    "vllm.config.reasoning:ReasoningConfig.initialize_token_ids", "a dry run may have no tokenizer"
)
INSPECT_APART = Seam(
    "vllm.model_executor.models.registry:_run_in_subprocess",
    "a new process would not see a dry run's card",
    ("fn",),
)
SEAMS = (
    SERVE,
    LOAD_PARSERS,
    CHECK_PARSERS,
    REASONING_TOKENS,
    INSPECT_APART,
    Seam("vllm.config:CacheConfig.resolved_gpu_memory_utilization", "a dry run sizes the cache"),
)


def import_host(card: Card | None) -> None:
    HOST.check(SEAMS)
    if card:
        from vllm.platforms import current_platform

        # vLLM would ask amdsmi. Its default batch sizes follow from these.
        current_platform.get_device_name = lambda device_id=0: card.name
        current_platform.get_device_total_memory = lambda device_id=0: card.memory
        INSPECT_APART.replace(lambda inspect: inspect())
    _parser()  # which loads the plugin
    import vllm.model_executor.layers.quantization  # noqa: F401


def parse(model: str, words: Sequence[str]) -> dict[str, Any]:
    return vars(_parser().parse_args(["serve", model, *words]))


def configure(model: str, words: Sequence[str]) -> dry_run.Resolved:
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext

    args = _parser().parse_args(["serve", model, *words])
    args.model = args.model_tag
    for check in (SERVE.resolve()().validate, LOAD_PARSERS.resolve(), CHECK_PARSERS.resolve()):
        check(args)
    dry_run.do_without_other_files(args, args.hf_config_path or args.model)
    if args.skip_tokenizer_init:
        REASONING_TOKENS.replace(lambda *_: None)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["VLLM_CACHE_ROOT"] = scratch  # It keeps what it learns of a model class there.
        engine_args = AsyncEngineArgs.from_cli_args(args)
        config = engine_args.create_engine_config(UsageContext.OPENAI_API_SERVER)
    served = config.model_config
    if activation.mode() == "full" and hand_over.is_ours(served.hf_config):
        return _serving(config)
    return dry_run.Resolved(
        served.model, served.revision, config.parallel_config.world_size_across_dp
    )


def meta_cache(spec: AttentionSpec, blocks: int, block_size: int) -> KVCache:
    shape = blocks, spec.kv_heads, block_size, spec.cached_dim
    return KVCache.within(torch.empty(shape, dtype=spec.cache_dtype, device="meta"), spec)


def _serving(config: Any) -> dry_run.Serving:
    from vllm.platforms import current_platform

    from atom_plugin.hosts.vllm.model.attention import limits_of
    from atom_plugin.hosts.vllm.model.wrapper import served_fields
    from atom_plugin.hosts.vllm.startup import parallelism
    from atom_plugin.hosts.vllm.startup.speculation import asked_of
    from atom_plugin.hosts.vllm.startup.uses import uses_of

    model, cache = config.model_config, config.cache_config
    if on_gpu():
        fraction = cache.resolved_gpu_memory_utilization
    else:
        fraction = cache.gpu_memory_utilization
        current_platform.update_block_size_for_backend(config)
    blocks, sizes = cache.num_gpu_blocks_override, parallelism.parallelism_of(config)
    return dry_run.Serving(
        path=model.model,
        revision=model.revision,
        fields=served_fields(model),
        dtype=model.dtype,
        kv_dtype=cache.cache_dtype,
        limits=limits_of(config),
        ranks=sizes.local_processes,
        parallelism=sizes,
        stage_layers=parallelism.stage_layers(config),
        block_size=cache.block_size,
        memory_fraction=fraction,
        kv_bytes=cache.kv_cache_memory_bytes,
        kv_tokens=blocks and blocks * cache.block_size,
        lowers_context=model.original_max_model_len == -1,
        speculation=asked_of(config),
        uses=uses_of(config),
    )


@functools.cache
def _parser() -> Any:
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser(prog="vllm")
    SERVE.resolve()().subparser_init(parser.add_subparsers(dest="subparser"))
    return parser
