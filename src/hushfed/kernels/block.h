/* A block's clients, with their inputs in memory or in a file. */

#pragma once

#include <errno.h>
#include <fcntl.h>
#include <sys/uio.h>
#include <unistd.h>

#include "products.h"

typedef struct {
    const float *x; /* Null where the inputs are in `file`, from `offset` on. */
    const void *y;
    const Size *order, *firsts, *sizes; /* As in data/clients.py's Groups. `order` may be null. */
    const uint64_t *seeds;
    Size clients, longest, row_bytes, file, offset;
} Block;

INLINE Size row_of(const Block *block, Size client, Size position) {
    Size slot = block->firsts[client] + position;
    return block->order ? block->order[slot] : slot;
}

INLINE Size place_of(const Block *block, Size client) {
    return block->offset + block->firsts[client] * block->row_bytes;
}

/* At the first client that Linux has not cached, the disk is asked for all the rest at once. */
static int read_inputs(const Block *block, Size client, char *to, int *asked) {
    Size left = block->sizes[client] * block->row_bytes, place = place_of(block, client);
#ifdef RWF_NOWAIT
    if (!*asked && preadv2(block->file, &(struct iovec){to, left}, 1, place, RWF_NOWAIT) == left)
        return 1;
    for (Size later = client; !*asked && later < block->clients; later++)
        posix_fadvise(block->file, place_of(block, later), block->sizes[later] * block->row_bytes,
                      POSIX_FADV_WILLNEED);
    *asked = 1;
#endif
    while (left) {
        Size count = pread(block->file, to, left, place);
        if (count < 0 && errno == EINTR) continue;
        if (count <= 0) return 0;
        to += count, place += count, left -= count;
    }
    return 1;
}
