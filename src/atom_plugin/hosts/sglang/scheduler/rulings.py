"""How SGLang is made to act on the ledger's rulings, as a step lands."""

from http import HTTPStatus

from sglang.srt.managers.schedule_batch import FINISH_ABORT, Req, ScheduleBatch

from atom_plugin.hosts.sglang.seams import BEFORE_1_0
from atom_plugin.log import logger
from atom_plugin.scheduling.ledger import Ruling


def has_no_slot(batch: ScheduleBatch, req: Req, middle_chunks_ahead: int) -> bool:
    """Whether SGLang will take this row for a middle chunk, and discard its token."""
    if BEFORE_1_0:
        return bool(req.inflight_middle_chunks > middle_chunks_ahead)
    return req is batch.chunked_req


def back_fill(batch: ScheduleBatch, req: Req) -> None:
    if BEFORE_1_0:
        req.inflight_middle_chunks = 0
    elif batch.chunked_req is req:
        batch.chunked_req = None


def drop_middle_chunk(batch: ScheduleBatch, req: Req) -> None:
    if BEFORE_1_0:
        req.inflight_middle_chunks = max(req.inflight_middle_chunks, 1)
    else:
        batch.chunked_req = req


def fail(req: Req, ruling: Ruling) -> None:
    if ruling.bad_request:
        req.to_finish = FINISH_ABORT(ruling.reason, HTTPStatus.BAD_REQUEST, "BadRequestError")
        return
    logger.error("atom: request %s failed: %s", req.rid, ruling.reason)
    message = f"atom: request failed: {ruling.reason}"
    req.to_finish = FINISH_ABORT(message, HTTPStatus.INTERNAL_SERVER_ERROR, "InternalServerError")
    req.skip_radix_cache_insert = True  # its KV may be what is wrong with it


def end_without_token(req: Req) -> None:
    """SGLang ends `req` and frees its KV as this step lands, but would first emit the token."""
    if req.beam_group is None:
        req.discard_output_reason = req.to_finish  # read for a prefill row
        req.finished_len = len(req.output_ids)  # cuts off what a decode row appends
