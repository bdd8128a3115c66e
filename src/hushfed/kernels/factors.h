/* Trains a dense network's clients on the weights that they share, as stack/dense.py's factors do.
 *
 * A piece's clients step together, with their batches stacked in one band that stays in the cache.
 * Any number of threads may call `train_factors` at once with one `Factoring`.
 */

#pragma once

#include "block.h"
#include "shuffling.h"
#include "training.h"

/* Of one layer. The factors lie as (clients, rows, padded width), and the padding is zero. */
typedef struct {
    float *forward, *backward; /* The weights as panels, turned and not. */
    float *steps, *inputs, *biases;
    double *grams; /* Every client's of the steps, then of the inputs. It may be null. */
} Factors;

typedef struct {
    Size next_piece, piece, rows;
    const Factors *layers;
    float *start;
} Factoring;

/* One client's batch: `count` rows of the band from `place` on, after `earlier` of its factors. */
typedef struct {
    Size client, place, count, earlier;
    const Size *picked;
} Member;

typedef struct {
    Member *members;
    Size count, rows;
    Matrix *values, *gradients; /* At each layer's input, and then at the output. */
    float *memory, *spare;
    Size *orders; /* `longest` places for each client and two more. Each shuffles in the next's. */
} Band;

INLINE Size padded_width(Size width) { return (width + 15) / 16 * 16; }

INLINE Matrix own(const Factoring *job, float *factor, Size client, Size width) {
    return (Matrix){factor + client * job->rows * padded_width(width), padded_width(width), 1};
}

int lay_out_weights(const Recipe *recipe, const Factoring *job) {
    for (Size i = 0; i < recipe->depth; i++) {
        const Layer *layer = recipe->layers + i;
        float *weights = job->start + layer->weights;
        Size inputs = layer->inputs, outputs = layer->outputs;
        to_panels(job->layers[i].forward, (Matrix){weights, 1, inputs}, inputs, outputs);
        if (i) to_panels(job->layers[i].backward, (Matrix){weights, inputs, 1}, outputs, inputs);
    }
    return 1;
}

/* c += (a nearᵀ + bias) far: what the client's change so far adds. A bias is an input of one. */
static void add_own(Matrix c, Matrix a, Matrix near, Matrix far, Size columns, float bias,
                    const Member *m, float *spare) {
    if (!m->earlier) return;
    Matrix overlaps = {spare, m->earlier, 1};
    for (Size i = 0; i < m->count * m->earlier; i++) spare[i] = bias;
    add_dot_products(overlaps, from(a, m->place, 0), near, m->count, m->earlier, near.down);
    add_product(from(c, m->place, 0), overlaps, far, m->count, columns, m->earlier);
}

static void keep(Matrix factor, Matrix values, const Member *m) {
    memcpy(from(factor, m->earlier, 0).at, from(values, m->place, 0).at,
           m->count * factor.down * sizeof(float));
}

static void band_forward(const Layer *layer, const Factoring *job, const Band *band, Size i) {
    const Factors *f = job->layers + i;
    Matrix input = band->values[i], output = band->values[i + 1];
    for (Size r = 0; r < band->rows; r++)
        for (Size o = 0; o < layer->outputs; o++)
            output.at[r * output.down + o] = layer->biases < 0 ? 0 : job->start[layer->biases + o];
    add_panels(output, input, f->forward, band->rows, layer->outputs, layer->inputs);
    for (const Member *m = band->members; m < band->members + band->count; m++) {
        Matrix inputs = own(job, f->inputs, m->client, layer->inputs);
        add_own(output, input, inputs, own(job, f->steps, m->client, layer->outputs),
                layer->outputs, layer->biases >= 0, m, band->spare);
        keep(inputs, input, m);
    }
    for (Size j = 0, end = layer->relu * band->rows * output.down; j < end; j++)
        output.at[j] = output.at[j] < 0 ? 0 : output.at[j];
}

static void band_backward(const Layer *layer, const Factoring *job, const Band *band, Size i,
                          float pull) {
    const Factors *f = job->layers + i;
    Matrix gradient = band->gradients[i + 1], before = band->gradients[i];
    for (Size j = 0, end = layer->relu * band->rows * gradient.down; j < end; j++)
        gradient.at[j] = band->values[i + 1].at[j] <= 0 ? 0 : gradient.at[j];
    if (i) {
        memset(before.at, 0, band->rows * before.down * sizeof(float));
        add_panels(before, gradient, f->backward, band->rows, layer->inputs, layer->outputs);
    }
    for (const Member *m = band->members; m < band->members + band->count; m++) {
        Matrix steps = own(job, f->steps, m->client, layer->outputs);
        if (i)
            add_own(before, gradient, steps, own(job, f->inputs, m->client, layer->inputs),
                    layer->inputs, 0, m, band->spare);
        for (Size j = 0; pull && j < m->earlier * steps.down; j++) steps.at[j] *= 1 - pull;
        keep(steps, gradient, m);
    }
}

static void band_step(const Recipe *recipe, const Block *block, const Factoring *job,
                      const Band *band) {
    const Size depth = recipe->depth, outputs = width_at(recipe, depth);
    const Member *end = band->members + band->count;
    for (const Member *m = band->members; m < end; m++)
        for (Size r = 0; r < m->count; r++)
            memcpy(from(band->values[0], m->place + r, 0).at,
                   (const char *)block->x + m->picked[r] * block->row_bytes, block->row_bytes);
    for (Size i = 0; i < depth; i++) band_forward(recipe->layers + i, job, band, i);
    for (const Member *m = band->members; m < end; m++) {
        Matrix output = from(band->values[depth], m->place, 0);
        Size rows = whole_vectors(m->count);
        float *turned = band->spare, *slopes = turned + outputs * rows;
        memset(turned, 0, outputs * rows * sizeof(float));
        copy_out((Matrix){turned, rows, 1}, (Matrix){output.at, 1, output.down}, outputs, m->count);
        loss_gradient(recipe->loss, slopes, turned, outputs, block->y, m->picked, m->count,
                      -recipe->lr);
        copy_out(from(band->gradients[depth], m->place, 0), (Matrix){slopes, 1, rows}, m->count,
                 outputs);
    }
    for (Size i = depth; i--;) band_backward(recipe->layers + i, job, band, i, recipe->pull);
}

static void train_piece(const Recipe *recipe, const Block *block, const Factoring *job, Size first,
                        Size end, Band *band) {
    const Size batch = recipe->batch, longest = block->longest;
    for (Size epoch = 0; epoch < recipe->epochs; epoch++)
        for (Size done = 0; done < longest; done += batch) {
            band->count = band->rows = 0;
            for (Size client = first; client < end; client++) {
                Size size = block->sizes[client], *rows = band->orders + (client - first) * longest;
                if (size <= done) continue;
                if (!done) order_rows(rows, block, client, epoch, batch);
                Size count = MIN(batch, size - done);
                band->members[band->count++] =
                    (Member){client, band->rows, count, epoch * size + done, rows + done};
                band->rows += count;
            }
            if (band->count) band_step(recipe, block, job, band);
        }
}

/* Zeroes the rows that the clients did not fill, and measures the rest while it is in the cache. */
static int finish_piece(const Recipe *recipe, const Block *block, const Factoring *job, Size first,
                        Size end, Size place) {
    const Factors *f = job->layers + place;
    const Size rows = job->rows, outputs = width_at(recipe, place + 1);
    for (Size client = first; client < end; client++) {
        Size filled = recipe->epochs * block->sizes[client];
        Matrix sides[] = {own(job, f->steps, client, outputs),
                          own(job, f->inputs, client, width_at(recipe, place))};
        float *biases = memset(f->biases + client * outputs, 0, outputs * sizeof(float));
        for (Size r = 0; r < filled; r++)
            for (Size o = 0; o < outputs; o++) biases[o] += *from(sides[0], r, o).at;
        for (Size side = 0; side < 2; side++) {
            Matrix m = sides[side];
            Size gram = (side * block->clients + client) * rows * rows;
            memset(from(m, filled, 0).at, 0, (rows - filled) * m.down * sizeof(float));
            if (f->grams && !gram_matrices(f->grams + gram, m.at, 1, rows, m.down)) return 0;
        }
    }
    return 1;
}

static int factor_piece(const Recipe *recipe, const Block *block, const Factoring *job, Size first,
                        Band *band) {
    Size end = MIN(first + job->piece, block->clients);
    train_piece(recipe, block, job, first, end, band);
    for (Size i = 0; i < recipe->depth; i++)
        if (!finish_piece(recipe, block, job, first, end, i)) return 0;
    return 1;
}

/* It must be closed, also if it fails. */
static int open_band(const Recipe *recipe, const Block *block, const Factoring *job, Band *band) {
    const Size depth = recipe->depth, rows = job->piece * recipe->batch;
    Size widths = 0;
    for (Size i = 0; i <= depth; i++) widths += padded_width(width_at(recipe, i));
    Size spare = whole_vectors(recipe->batch) * (job->rows + 2 * width_at(recipe, depth));
    size_t bytes = padded_width(2 * widths * rows + spare) * sizeof(float);
    *band = (Band){.members = malloc(job->piece * sizeof(Member)),
                   .values = malloc(2 * (depth + 1) * sizeof(Matrix)),
                   .memory = aligned_alloc(64, bytes),
                   .orders = malloc((job->piece + 2) * block->longest * sizeof(Size))};
    if (!(band->members && band->values && band->memory && band->orders)) return 0;
    band->gradients = band->values + depth + 1;
    band->spare = memset(band->memory, 0, bytes);
    for (Size i = 0; i <= depth; i++) {
        band->values[i] = (Matrix){band->spare, padded_width(width_at(recipe, i)), 1};
        band->gradients[i] = from(band->values[i], rows, 0);
        band->spare = from(band->gradients[i], rows, 0).at;
    }
    return 1;
}

static void close_band(Band *band) {
    free(band->members), free(band->values), free(band->memory), free(band->orders);
}

int train_factors(const Recipe *recipe, const Block *block, Factoring *job) {
    Band band;
    int able = open_band(recipe, block, job, &band);
    for (Size first; able && (first = take(&job->next_piece) * job->piece) < block->clients;)
        able = factor_piece(recipe, block, job, first, &band);
    close_band(&band);
    return able;
}
