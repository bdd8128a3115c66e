/* What the kernels' clipped sums share. */

#pragma once

#include "products.h"

/* As Bound.tally in updates/bounding.py, which the tests hold it to. */
INLINE float clipped_weight(double weight, double norm, double clip) {
    double exact = weight * (norm > clip ? clip / norm : 1);
    union {
        float value;
        uint32_t bits;
    } factor = {exact};
    factor.bits -= factor.value > exact; /* Towards zero. */
    return factor.value;
}

/* Pieces join a sum in order. One that ends early is added by the thread that ends the gap.
 * `ready` says, for each piece and one more, whether it waits to be added. */
typedef void Add(void *sum, Size piece);

INLINE void add_waiting(Size *next, char *ready, Add *add, void *sum) {
    for (;;) {
        Size due = __atomic_load_n(next, __ATOMIC_SEQ_CST);
        if (!__atomic_exchange_n(ready + due, 0, __ATOMIC_SEQ_CST)) return;
        add(sum, due);
        __atomic_store_n(next, due + 1, __ATOMIC_SEQ_CST);
    }
}

INLINE void add_in_turn(Size *next, char *ready, Size piece, Add *add, void *sum) {
    __atomic_store_n(ready + piece, 1, __ATOMIC_SEQ_CST);
    add_waiting(next, ready, add, sum);
}
