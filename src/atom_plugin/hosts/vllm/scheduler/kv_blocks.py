"""Takes KV that is unwritten or faulty out of vLLM's prefix cache."""

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.request import Request


def evict_from(manager: KVCacheManager, request: Request, first_token: int) -> None:
    """Take the blocks of `request` out of the prefix cache, from the one holding `first_token`."""
    for group in manager.coordinator.single_type_managers:
        blocks = group.req_to_blocks.get(request.request_id, [])[first_token // group.block_size :]
        manager.evict_blocks({block.block_id for block in blocks if block.block_hash})


def evict_prefix(manager: KVCacheManager, request: Request) -> None:
    """Take every cached prefix of `request` out of the cache, even if it has freed its blocks."""
    for group in range(len(manager.coordinator.single_type_managers)):
        for block_hash in request.block_hashes:
            while blocks := manager.block_pool.get_cached_block(block_hash, [group]):
                manager.evict_blocks({blocks[0].block_id})
