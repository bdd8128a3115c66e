/* The order in which a client goes through its rows: that of learning/batches.py. */

#pragma once

#include "block.h"

static uint64_t key_of(uint64_t seed, Size epoch, Size position) {
    uint64_t key = seed + (((uint64_t)epoch << 32) + position + 1) * 0x9E3779B97F4A7C15;
    key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9;
    return (key ^ key >> 27) * 0x94D049BB133111EB;
}

INLINE Size bucket_of(uint64_t key, Size buckets) { return (key >> 32) * buckets >> 32; }

/* The keys are uniform, so buckets leave little to sort. `spare` has two places a position. */
static void shuffle(Size *positions, Size size, uint64_t seed, Size epoch, Size *spare) {
    uint64_t *keys = (uint64_t *)spare;
    Size *ends = memset(spare + size, 0, size * sizeof(Size));
    for (Size i = 0; i < size; i++) ends[bucket_of(keys[i] = key_of(seed, epoch, i), size)]++;
    for (Size i = 1; i < size; i++) ends[i] += ends[i - 1];
    for (Size i = 0; i < size; i++) positions[--ends[bucket_of(keys[i], size)]] = i;
    for (Size i = 1, j; i < size; i++) {
        Size moved = positions[i];
        for (j = i; j && keys[positions[j - 1]] > keys[moved]; j--) positions[j] = positions[j - 1];
        positions[j] = moved;
    }
}

/* One batch is never shuffled. `rows` has three places for each of the client's. */
static void order_rows(Size *rows, const Block *block, Size client, Size epoch, Size batch) {
    Size size = block->sizes[client];
    if (size > batch) shuffle(rows, size, block->seeds[client], epoch, rows + size);
    for (Size i = 0; i < size; i++) rows[i] = row_of(block, client, size > batch ? rows[i] : i);
}
