"""Spares vLLM's KV cache manager the work of most decode steps."""

from typing import Any

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.request import Request, RequestStatus


def install(manager: KVCacheManager) -> None:
    """Skip allocation and publishing for a running request that crosses no block boundary.

    That is most requests in most steps, and vLLM spends much of a step finding that they need
    nothing. Other kinds of KV group have work to do within a block, so they get no shortcut.
    """
    groups = manager.coordinator.single_type_managers
    if [type(group) for group in groups] != [FullAttentionManager]:
        return
    block_size = groups[0].block_size
    if block_size != manager.block_pool.hash_block_size:
        return
    owned, published = groups[0].req_to_blocks, groups[0].num_cached_block
    caching, no_blocks = manager.enable_caching, manager.empty_kv_cache_blocks
    stock_allocate, stock_cache = manager.allocate_slots, manager.cache_blocks
    running = RequestStatus.RUNNING

    def allocate_slots(
        request: Request, num_new_tokens: int, *, num_lookahead_tokens: int = 0, **kwargs: Any
    ) -> Any:
        if request.status is running and not kwargs:
            end = request.num_computed_tokens + num_new_tokens
            if end + num_lookahead_tokens <= len(owned[request.request_id]) * block_size and (
                not caching or end // block_size <= published.get(request.request_id, 0)
            ):
                return no_blocks
        return stock_allocate(
            request, num_new_tokens, num_lookahead_tokens=num_lookahead_tokens, **kwargs
        )

    def cache_blocks(request: Request, num_computed_tokens: int) -> None:
        if num_computed_tokens // block_size > published.get(request.request_id, 0):
            stock_cache(request, num_computed_tokens)

    manager.allocate_slots = allocate_slots
    manager.cache_blocks = cache_blocks
