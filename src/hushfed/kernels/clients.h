/* Trains a block's clients. Any number of threads may call it at once with one `Work`. */

#include "block.h"
#include "shuffling.h"
#include "summing.h"
#include "training.h"

enum { MOST_PIECES = 64 }; /* As in training.py. */

/* A piece is so many neighbouring clients. It is one thread's, so no sum depends on the threads. */
typedef struct {
    Size next_piece, next_added, unread, piece, size;
    double clip;
    float *changes; /* A line for each client. If it is null, the clipped sum is made instead. */
    const double *weights;
    double *norms, *total;
    float *copies[MOST_PIECES]; /* Of the pieces' clipped sums that wait to join the total. */
    char ready[MOST_PIECES + 1];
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

static void add_clipped(float *total, const float *change, Size count, Work *work, Size client) {
    double norm = work->norms[client] = norm_of(change, count);
    if (!__builtin_isfinite(norm)) return;
    float factor = clipped_weight(work->weights[client], norm, work->clip);
    for (Size i = 0; i < count; i++) total[i] += factor * change[i];
}

static void add_line(Work *work, const float *line) {
    for (Size i = 0, size = work->size; i < size; i++) work->total[i] += line[i];
}

static void add_copy(void *context, Size piece) {
    Work *work = context;
    if (work->copies[piece]) add_line(work, work->copies[piece]);
    free(work->copies[piece]);
}

/* Only a line that must wait for its turn is copied, so a lone thread needs no more memory. */
static int hand_in(Work *work, Size piece, const float *line) {
    if (__atomic_load_n(&work->next_added, __ATOMIC_SEQ_CST) == piece) {
        add_line(work, line);
        __atomic_store_n(&work->next_added, piece + 1, __ATOMIC_SEQ_CST);
        add_waiting(&work->next_added, work->ready, add_copy, work);
        return 1;
    }
    float *copy = work->copies[piece] = malloc(work->size * sizeof(float));
    int able = copy && memcpy(copy, line, work->size * sizeof(float));
    add_in_turn(&work->next_added, work->ready, piece, add_copy, work);
    return able;
}

int train(const Recipe *recipe, const Block *block, Work *work, const Matrix *starts) {
    Size size = recipe->size, piece;
    Scratch scratch;
    float *values[recipe->depth + 1], *weights = allocate(recipe, values, &scratch);
    float *line = malloc(work->changes ? 1 : size * sizeof(float));
    Size *rows = malloc((3 * block->longest + 2 * recipe->batch) * sizeof(Size));
    char *inputs = malloc(block->x ? 1 : block->longest * block->row_bytes);
    int able = weights && line && rows && inputs, asked = 0;
    while (able && (piece = take(&work->next_piece)) * work->piece < block->clients) {
        Size first = piece * work->piece, end = MIN(first + work->piece, block->clients);
        if (!work->changes) memset(line, 0, size * sizeof(float));
        for (Size client = first; client < end; client++) {
            if (!block->x && !read_inputs(block, client, inputs, &asked)) {
                take(&work->unread);
                continue;
            }
            train_client(recipe, block, client, block->x ? block->x : (float *)inputs,
                         block->x ? 0 : block->firsts[client], from(*starts, client, 0).at, weights,
                         &scratch, rows);
            if (work->changes) memcpy(work->changes + client * size, weights, size * sizeof(float));
            else add_clipped(line, weights, size, work, client);
        }
        if (!work->changes) able = hand_in(work, piece, line);
    }
    free(weights), free(line), free(rows), free(inputs);
    return able;
}
