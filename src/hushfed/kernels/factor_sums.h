/* The clipped sum of factors.h's clients, made while their factors are still in the cache.
 *
 * A slab is a few clients. One thread trains and clips it, and then it joins each strip of the
 * total in turn. Any number of threads may call `sum_factors` at once with one `Summing`.
 */

#include <float.h>

#include "factors.h"
#include "summing.h"

typedef struct {
    Size rows; /* Of its longest client, to which the others are padded. */
    Factors layers[];
} Slab;

typedef struct {
    Size next_slab, slab, strip;
    double clip, cancellation, largest; /* The last two as in updates/factored.py. */
    const double *weights;
    double *norms; /* NaN for a client that must be multiplied out, and is not in the total. */
    float *total;
    Slab **slabs;
    Size *added;      /* For each slab, the strips that it has joined. */
    Size *next_added; /* For each strip. */
    char *ready;
} Summing;

/* Each layer's factors follow the table of them in one allocation. */
static Slab *new_slab(const Recipe *recipe, const Factoring *job, Size clients) {
    const Size rows = clients * job->rows, grams = padded_width(4 * rows * job->rows);
    Size floats = 16;
    for (Size i = 0; i < recipe->depth; i++)
        floats += grams + rows * padded_width(width_at(recipe, i)) +
                  (rows + clients) * padded_width(width_at(recipe, i + 1));
    Slab *slab = malloc(sizeof(Slab) + recipe->depth * sizeof(Factors) + floats * sizeof(float));
    if (!slab) return 0;
    slab->rows = job->rows;
    float *at = (float *)(((uintptr_t)(slab->layers + recipe->depth) + 63) / 64 * 64);
    for (Size i = 0; i < recipe->depth; i++) {
        Size outputs = padded_width(width_at(recipe, i + 1));
        Factors *f = slab->layers + i;
        *f = job->layers[i];
        f->grams = (double *)at;
        f->steps = at += grams;
        f->biases = at += rows * outputs;
        f->inputs = at += clients * outputs;
        at += rows * padded_width(width_at(recipe, i));
    }
    return slab;
}

/* As FactoredUpdates.norms, margins included, or NaN where that would multiply the factors out. */
static double factored_norm(const double *steps, const double *inputs, Size down, Size rows,
                            Size widths, const Summing *sum) {
    double squared = 0, mass = 0;
    for (Size i = 0; i < rows; i++) {
        for (Size j = i * down; j < i * down + rows; j++) squared += steps[j] * inputs[j];
        double step = __builtin_sqrt(steps[i * down + i]);
        double input = __builtin_sqrt(inputs[i * down + i]);
        if (!(step < sum->largest && input < sum->largest)) return __builtin_nan("");
        mass += step * input;
    }
    double norm = __builtin_sqrt(squared + (widths + rows * rows) * DBL_EPSILON * mass * mass);
    if (!(mass <= sum->cancellation * __builtin_sqrt(rows) * norm)) return __builtin_nan("");
    return norm + (rows + 2) * (double)FLT_EPSILON / 2 * mass;
}

static double client_norm(const Recipe *recipe, const Block *block, const Factoring *job,
                          Size client, const Summing *sum) {
    const Size gram = job->rows * job->rows, filled = recipe->epochs * block->sizes[client];
    double squared = 0;
    for (Size i = 0; i < recipe->depth; i++) {
        const Layer *layer = recipe->layers + i;
        const double *steps = job->layers[i].grams + client * gram;
        double norm = factored_norm(steps, steps + block->clients * gram, job->rows, filled,
                                    layer->inputs + layer->outputs, sum);
        squared += norm * norm;
        const float *biases = job->layers[i].biases + client * layer->outputs;
        for (Size o = 0; layer->biases >= 0 && o < layer->outputs; o++)
            squared += (double)biases[o] * biases[o];
    }
    return __builtin_sqrt(squared);
}

static void scale(float *values, Size count, float factor) {
    if (!factor) memset(values, 0, count * sizeof(float)); /* It may be there to hide a NaN. */
    else for (Size i = 0; i < count; i++) values[i] *= factor;
}

static void scale_client(const Recipe *recipe, const Factoring *job, Size client, float factor) {
    for (Size i = 0; i < recipe->depth; i++) {
        const Factors *f = job->layers + i;
        Size outputs = width_at(recipe, i + 1);
        Matrix steps = own(job, f->steps, client, outputs);
        Matrix inputs = own(job, f->inputs, client, width_at(recipe, i));
        scale(steps.at, job->rows * steps.down, factor);
        scale(f->biases + client * outputs, outputs, factor);
        if (!factor) scale(inputs.at, job->rows * inputs.down, 0);
    }
}

/* Gives null where it lacks the memory. */
static Slab *train_slab(const Recipe *recipe, Block block, Factoring job, Summing *sum, Size first,
                        Band *band) {
    block.firsts += first, block.sizes += first, block.seeds += first;
    block.clients = MIN(sum->slab, block.clients - first);
    job.rows = 0;
    for (Size client = 0; client < block.clients; client++)
        job.rows = MAX(job.rows, recipe->epochs * block.sizes[client]);
    Slab *slab = new_slab(recipe, &job, sum->slab);
    if (!slab) return 0;
    job.layers = slab->layers;
    for (Size client = 0; client < block.clients; client++) {
        if (client % job.piece == 0 && !factor_piece(recipe, &block, &job, client, band))
            return free(slab), (Slab *)0;
        double norm = sum->norms[first + client] = client_norm(recipe, &block, &job, client, sum);
        float factor = clipped_weight(sum->weights[first + client], norm, sum->clip);
        scale_client(recipe, &job, client, __builtin_isnan(norm) ? 0 : factor);
    }
    return slab;
}

typedef struct {
    Summing *sum;
    const Layer *layer;
    Size place, first;    /* The layer's, and the first of its inputs. */
    Size clients, strips; /* The block's. */
    float *memory;
} Strip;

static void add_slab(void *context, Size number) {
    const Strip *s = context;
    Summing *sum = s->sum;
    const Size inputs = s->layer->inputs, outputs = s->layer->outputs;
    const Size clients = MIN(sum->slab, s->clients - number * sum->slab);
    Slab *slab = sum->slabs[number];
    if (!slab) return;
    const Factors *f = slab->layers + s->place;
    add_strip((Matrix){sum->total + s->layer->weights + s->first, inputs, 1},
              (Matrix){f->steps, 1, padded_width(outputs)},
              (Matrix){f->inputs + s->first, padded_width(inputs), 1}, outputs,
              MIN(sum->strip, inputs - s->first), clients * slab->rows, s->memory, 0);
    for (Size client = 0; !s->first && s->layer->biases >= 0 && client < clients; client++)
        for (Size o = 0; o < outputs; o++)
            sum->total[s->layer->biases + o] += f->biases[client * outputs + o];
    if (__atomic_add_fetch(sum->added + number, 1, __ATOMIC_ACQ_REL) == s->strips) free(slab);
}

int sum_factors(const Recipe *recipe, const Block *block, const Factoring *job, Summing *sum) {
    const Size slabs = (block->clients + sum->slab - 1) / sum->slab;
    Strip strip = {sum, .clients = block->clients};
    for (Size i = 0; i < recipe->depth; i++)
        strip.strips += (width_at(recipe, i) + sum->strip - 1) / sum->strip;
    Band band;
    int able = open_band(recipe, block, job, &band) & !!(strip.memory = strip_memory(sum->strip));
    for (Size number; able && (number = take(&sum->next_slab)) < slabs;) {
        sum->slabs[number] = train_slab(recipe, *block, *job, sum, number * sum->slab, &band);
        able = !!sum->slabs[number];
        Size turn = 0;
        for (strip.place = 0; strip.place < recipe->depth; strip.place++) {
            strip.layer = recipe->layers + strip.place;
            for (strip.first = 0; strip.first < strip.layer->inputs; strip.first += sum->strip) {
                add_in_turn(sum->next_added + turn, sum->ready + turn * (slabs + 1), number,
                            add_slab, &strip);
                turn++;
            }
        }
    }
    close_band(&band), free(strip.memory);
    return able;
}
