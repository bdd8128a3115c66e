/* Trains a block's clients. Any number of threads may call it at once with one `Work`. */

#include "block.h"
#include "shuffling.h"
#include "training.h"

/* A piece is so many neighbouring clients. It is one thread's, so no sum depends on the threads. */
typedef struct {
    Size next_piece, next_added, unread, piece;
    double clip;
    float *lines; /* Each piece's clipped sum or, without `weights`, each client's change. */
    const double *weights;
    double *norms, *total;
    char *ready; /* For each piece and one more: whether its line waits to be added. */
} Work;

/* Leaves the client's change in `weights`. `x` begins at row `skipped`. */
static void train_client(const Recipe *recipe, const Block *block, Size client, const float *x,
                         Size skipped, const float *start, float *weights, Scratch *s, Size *rows) {
    Size size = block->sizes[client], batch = recipe->batch;
    Size coming = client + 1 < block->clients ? MIN(block->sizes[client + 1], 2 * batch) : 0;
    memcpy(weights, start, recipe->size * sizeof(float));
    for (Size epoch = 0; epoch < recipe->epochs; epoch++) {
        order_rows(rows, block, client, epoch, batch);
        for (Size i = 0; i < coming; i++) rows[size + i] = row_of(block, client + 1, i);
        for (Size first = 0; first < size; first += batch) {
            Size count = MIN(batch, size - first), left = size - first - count;
            Size ahead = left ? MIN(batch, left) : coming;
            step(recipe, (Batch){x, block->y, rows + first, count, ahead, skipped}, weights,
                 start, s);
        }
    }
    for (Size i = 0; i < recipe->size; i++) weights[i] -= start[i];
}

/* Each square is exact in float64. The values are padded with zeros to whole vectors. */
static double norm_of(const float *values, Size count) {
    double sums[LANES] = {0}, sum = 0;
    for (Size i = 0; i < count; i += LANES)
        for (int j = 0; j < LANES; j++) sums[j] += (double)values[i + j] * values[i + j];
    for (int j = 0; j < LANES; j++) sum += sums[j];
    return __builtin_sqrt(sum);
}

/* As Bound.tally in updates/bounding.py, which the tests hold it to. */
static void add_clipped(float *total, const float *change, Size count, Work *work, Size client) {
    double norm = work->norms[client] = norm_of(change, count);
    if (!__builtin_isfinite(norm)) return;
    double exact = work->weights[client] * (norm > work->clip ? work->clip / norm : 1);
    union {
        float value;
        uint32_t bits;
    } factor = {exact};
    factor.bits -= factor.value > exact; /* Towards zero. */
    for (Size i = 0; i < count; i++) total[i] += factor.value * change[i];
}

/* Pieces join the total in order. One that ends early is added by the thread that ends the gap. */
static void add_in_turn(Work *work, Size piece, Size size) {
    __atomic_store_n(work->ready + piece, 1, __ATOMIC_SEQ_CST);
    for (;;) {
        Size due = __atomic_load_n(&work->next_added, __ATOMIC_SEQ_CST);
        if (!__atomic_exchange_n(work->ready + due, 0, __ATOMIC_SEQ_CST)) return;
        for (Size i = 0; i < size; i++) work->total[i] += work->lines[due * size + i];
        __atomic_store_n(&work->next_added, due + 1, __ATOMIC_SEQ_CST);
    }
}

int train(const Recipe *recipe, const Block *block, Work *work, const Matrix *starts) {
    Size size = recipe->size, piece;
    Scratch scratch;
    float *values[recipe->depth + 1], *weights = allocate(recipe, values, &scratch);
    Size *rows = malloc((3 * block->longest + 2 * recipe->batch) * sizeof(Size));
    char *inputs = malloc(block->x ? 1 : block->longest * block->row_bytes);
    int able = weights && rows && inputs, asked = 0;
    while (able && (piece = take(&work->next_piece)) * work->piece < block->clients) {
        Size first = piece * work->piece, end = MIN(first + work->piece, block->clients);
        if (work->weights) memset(work->lines + piece * size, 0, size * sizeof(float));
        for (Size client = first; client < end; client++) {
            if (!block->x && !read_inputs(block, client, inputs, &asked)) {
                take(&work->unread);
                continue;
            }
            train_client(recipe, block, client, block->x ? block->x : (float *)inputs,
                         block->x ? 0 : block->firsts[client], from(*starts, client, 0).at, weights,
                         &scratch, rows);
            if (work->weights) add_clipped(work->lines + piece * size, weights, size, work, client);
            else memcpy(work->lines + client * size, weights, size * sizeof(float));
        }
        if (work->weights) add_in_turn(work, piece, size);
    }
    free(weights), free(rows), free(inputs);
    return able;
}
