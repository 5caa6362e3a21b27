// A step's attention: cuts its rows into groups, and gives each to one thread or to several.
#pragma once
#include "attention_split.h"

// A group of few rows is split if it is more than a quarter of a thread's share of the step. With
// more rows its partials outweigh its keys, so it must be more than a whole share.
enum { FEW_ROWS = 32, GROUPS_A_THREAD = 4 };

typedef struct {
    const Attention *job;
    const Group *groups;
    i64 count;
} Groups;

// How many of a sequence's rows may be grouped. Tokens that select their keys have none in common.
INLINE i64 rows_alike(const Layer *layer, Sequence sequence) {
    return (layer->index_topk ? 1 : sequence.tokens) * layer->heads / layer->kv_heads;
}

static i64 count_groups(const Layer *layer) {
    i64 count = 0;
    for (i64 s = 0; s < layer->step->sequences; s++) {
        Sequence sequence = sequence_at(layer->step, s);
        i64 groups = ceil_div(rows_alike(layer, sequence), GROUP_ROWS) * layer->kv_heads;
        count += groups * (layer->index_topk ? sequence.tokens : 1);
    }
    return count;
}

static void list_groups(const Layer *layer, Group *groups) {
    for (i64 s = 0; s < layer->step->sequences; s++) {
        Sequence sequence = sequence_at(layer->step, s);
        i64 rows = sequence.tokens * layer->heads / layer->kv_heads;
        for (i64 head = 0; head < layer->kv_heads; head++)
            for (i64 r = 0, end; r < rows; r = end) {
                end = min(r + GROUP_ROWS, round_up(r + 1, rows_alike(layer, sequence)));
                *groups++ = (Group){s, head, sequence.first_token, sequence.cached, {r, end}, false};
            }
    }
}

INLINE i64 group_cost(const Attention *job, const Group *group) {
    return length(segments_seen(job, group)) * segment_cost(group);
}

// Moves those that are worth splitting to `split`, and returns how many are left.
static i64 take_long_groups(const Attention *job, Group *groups, i64 count, Group *split) {
    i64 total = 0, left = 0;
    for (i64 i = 0; i < count; i++) total += group_cost(job, &groups[i]);
    for (i64 i = 0; i < count; i++) {
        const i64 parts = (length(groups[i].rows) <= FEW_ROWS ? GROUPS_A_THREAD : 1) * pool_threads();
        const bool is_long = group_cost(job, &groups[i]) * parts > total;
        if (is_long && length(segments_seen(job, &groups[i])) > 1) *split++ = groups[i];
        else groups[left++] = groups[i];
    }
    return left;
}

static void attend_whole(const void *data, i64 index) {
    const Groups *all = data;
    const Group *group = &all->groups[index];
    Next next = {0};
    if (index + 1 < all->count) next = (Next){group + 1, segments_seen(all->job, group + 1).first};
    if (!attend_rows(all->job, group, next)) attend_token_by_token(all->job, *group);
}

static void mend_if_poisoned(const void *data, i64 index) {
    const Groups *all = data;
    if (all->groups[index].is_poisoned) attend_token_by_token(all->job, all->groups[index]);
}

static Error attend(const void *arguments) {
    const Attend *call = arguments;
    const Layer *layer = &call->layer;
    Error error = check_step(layer, call->tokens, layer->index_topk ? 0 : layer->sliding_window);
    if (!error && layer->index_topk) error = check_selected(layer, call->selected);
    if (error) return error;
    const i64 count = count_groups(layer);
    if (!count) return NULL;

    Attention job = {.call = call, .heads_per_kv = layer->heads / layer->kv_heads,
                     .features = round_up(layer->value_dim, CHUNK)};
    job.partial_bytes = sizeof(Partial) + job.features * 4;
    const i64 most_split = min(count, GROUPS_A_THREAD * pool_threads());
    const i64 groups_bytes = round_up((count + most_split) * sizeof(Group), CACHE_LINE);
    char *workspace = pool_workspace(groups_bytes + split_workspace_bytes(&job, most_split));
    if (!workspace) return OUT_OF_MEMORY;

    Group *const groups = (Group *)workspace, *const split = groups + count;
    list_groups(layer, groups);
    const i64 whole = pool_threads() > 1 ? take_long_groups(&job, groups, count, split) : count;
    pool_run(attend_whole, &(Groups){&job, groups, whole}, whole);
    attend_split(&job, split, count - whole, workspace + groups_bytes);
    for (i64 i = 0; i < count - whole; i++)
        if (split[i].is_poisoned) {
            pool_run(mend_if_poisoned, &(Groups){&job, split, count - whole}, count - whole);
            break;
        }
    return NULL;
}
