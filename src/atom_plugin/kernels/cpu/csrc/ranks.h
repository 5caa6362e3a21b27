// Passes data between the ranks of one machine, through the memory that they share.
//
// In a round, each rank fills its outbox, meets the others, and reads theirs. A rank has two boxes
// and uses them in turn: nobody gets past a meeting while another still reads the round before.
#pragma once
#include "abi.h"

enum { BYTES_PER_TASK = 16 << 10 };

i64 ranks_box_bytes(const Ranks *ranks);
char *ranks_outbox(const Ranks *ranks);

// Ends a round once every rank has. All must be in a collective of the same `total` bytes.
Error ranks_meet(const Ranks *ranks, i64 total);
// Fills the outbox, and meets.
Error ranks_send(const Ranks *ranks, const char *from, i64 bytes, i64 total);

// What each rank sent in the round that has just ended.
Rows ranks_inboxes(const Ranks *ranks);
// Puts `bytes` together, of which rank r's inbox holds those from r * `each` on, in their place.
void ranks_collect(const Ranks *ranks, char *to, i64 bytes, i64 each);

Error join_ranks(const void *arguments);
Error all_gather(const void *arguments);
