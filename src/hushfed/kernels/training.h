/* A step of plain SGD on one client's batch.
 *
 * Activations lie as (channels, length, rows), with the rows padded to whole vectors. So a tap is a
 * shift of one matrix, flattening moves nothing, and the weights keep torch's order. A step writes
 * each value before it uses it, so nothing passes from one client to the next.
 */

#pragma once

#include "losses.h"

/* A convolution with a stride of 1. A dense layer is one of length 1. */
typedef struct {
    Size weights, biases; /* Places in the flat vector. Without biases, -1. */
    Size inputs, outputs, taps, dilation, length, relu; /* `length` is the input's. */
} Layer;

typedef struct {
    const Layer *layers;
    Size depth, size, loss, batch, epochs;
    double lr, pull;
} Recipe;

typedef struct {
    const float *x;
    const void *y; /* A class as int64, or a float for each output. */
    const Size *rows;
    Size count, ahead; /* The batch's rows are followed by `ahead` that will be wanted next. */
    Size skipped; /* The rows before the first in `x`. */
} Batch;

typedef struct {
    float **values; /* Each layer's input, and then the output. */
    float *gradient, *earlier, *by_row;
} Scratch;

static Size output_length(const Layer *layer) {
    return layer->length - (layer->taps - 1) * layer->dilation;
}

/* How many values of one row go into the layer at this place, or come out of the last. */
static Size width_at(const Recipe *recipe, Size place) {
    const Layer *layer = recipe->layers + MIN(place, recipe->depth - 1);
    return place < recipe->depth ? layer->inputs * layer->length
                                 : layer->outputs * output_length(layer);
}

/* A layer as a sum of products: one for each tap or each input channel, whichever are fewer. */
typedef struct {
    Size count, depth, span; /* `span` is the values of one output channel. */
    Size next_weights, next_input;
    Matrix weights, input;
} Products;

static Products products_of(const Layer *layer, float *weights, float *input, Size rows) {
    Size taps = layer->taps, inputs = layer->inputs, span = output_length(layer) * rows;
    Size channel = layer->length * rows, tap = layer->dilation * rows;
    weights += layer->weights;
    if (taps <= inputs)
        return (Products){
            taps, inputs, span, 1, tap, {weights, inputs * taps, taps}, {input, channel, 1}};
    return (Products){inputs,         taps, span, taps, channel, {weights, inputs * taps, 1},
                      {input, tap, 1}};
}

static void advance(Products *p) {
    p->weights.at += p->next_weights;
    p->input.at += p->next_input;
}

static void forward(const Layer *layer, float *weights, float *input, float *output, Size rows) {
    Products p = products_of(layer, weights, input, rows);
    for (Size o = 0; o < layer->outputs; o++) {
        float bias = layer->biases < 0 ? 0 : weights[layer->biases + o];
        for (Size i = 0; i < p.span; i += LANES)
            VECTOR(output + o * p.span + i) = bias - (Vector){0};
    }
    for (Size n = 0; n < p.count; n++, advance(&p))
        add_product((Matrix){output, p.span, 1}, p.weights, p.input, layer->outputs, p.span,
                    p.depth);
    if (layer->relu)
        for (Size i = 0; i < layer->outputs * p.span; i++)
            output[i] = output[i] < 0 ? 0 : output[i];
}

static void backward(const Layer *layer, float *weights, float *gradient, float *earlier,
                     Size rows) {
    Products p = products_of(layer, weights, earlier, rows);
    memset(earlier, 0, layer->inputs * layer->length * rows * sizeof(float));
    for (Size n = 0; n < p.count; n++, advance(&p)) {
        Matrix turned = {p.weights.at, p.weights.across, p.weights.down};
        add_product(p.input, turned, (Matrix){gradient, p.span, 1}, p.depth, p.span,
                    layer->outputs);
    }
}

/* The gradient is multiplied by -lr already, so it is the step. */
static void learn(const Layer *layer, float *weights, float *input, Scratch *s, Size count) {
    Size rows = whole_vectors(count);
    Products p = products_of(layer, weights, input, rows);
    Matrix gradient = {s->gradient, p.span, 1};
    if (layer->length == 1) {
        Matrix by_row = {s->by_row, whole_vectors(layer->inputs), 1};
        transpose(by_row, p.input, by_row.down, rows);
        add_product(p.weights, gradient, by_row, layer->outputs, layer->inputs, count);
    } else {
        for (Size n = 0; n < p.count; n++, advance(&p))
            add_dot_products(p.weights, gradient, p.input, layer->outputs, p.depth, p.span);
    }
    for (Size o = 0; layer->biases >= 0 && o < layer->outputs; o++) {
        Vector sum = {0};
        for (Size i = 0; i < p.span; i += LANES) sum += VECTOR(s->gradient + o * p.span + i);
        weights[layer->biases + o] += lane_sum(sum);
    }
}

static void pull_back(float *weights, const float *start, Size first, Size count, float pull) {
    for (Size i = first; first >= 0 && i < first + count; i++)
        weights[i] += pull * (start[i] - weights[i]);
}

static void step(const Recipe *recipe, Batch batch, float *weights, const float *start,
                 Scratch *s) {
    const Size *picked = batch.rows, count = batch.count;
    Size rows = whole_vectors(count), width = width_at(recipe, 0), padded = whole_vectors(width);
    for (Size r = 0; r < count; r++)
        memcpy(s->by_row + r * padded, batch.x + (picked[r] - batch.skipped) * width,
               width * sizeof(float));
    Size outputs = width_at(recipe, recipe->depth);
    Size target = recipe->loss == CROSS_ENTROPY ? sizeof(Size) : outputs * sizeof(float);
    for (Size r = count; r < count + batch.ahead; r++) {
        __builtin_prefetch((const char *)batch.y + picked[r] * target, 0, 2);
        for (Size i = 0; !batch.skipped && i < MIN(width, 64); i += 16)
            __builtin_prefetch(batch.x + picked[r] * width + i, 0, 2);
    }
    memset(s->by_row + count * padded, 0, (rows - count) * padded * sizeof(float));
    transpose((Matrix){s->values[0], rows, 1}, (Matrix){s->by_row, padded, 1}, rows, padded);
    for (Size i = 0; i < recipe->depth; i++)
        forward(recipe->layers + i, weights, s->values[i], s->values[i + 1], rows);
    loss_gradient(recipe->loss, s->gradient, s->values[recipe->depth], outputs, batch.y, picked,
                  count, -recipe->lr);
    for (Size i = recipe->depth; i--;) {
        const Layer *layer = recipe->layers + i;
        float *gradient = s->gradient, *output = s->values[i + 1];
        for (Size j = 0, end = layer->relu * width_at(recipe, i + 1) * rows; j < end; j++)
            gradient[j] = output[j] <= 0 ? 0 : gradient[j];
        if (i) backward(layer, weights, gradient, s->earlier, rows);
        if (recipe->pull) {
            pull_back(weights, start, layer->weights, layer->outputs * layer->inputs * layer->taps,
                      recipe->pull);
            pull_back(weights, start, layer->biases, layer->outputs, recipe->pull);
        }
        learn(layer, weights, s->values[i], s, count);
        s->gradient = s->earlier;
        s->earlier = gradient;
    }
}

/* Gives the place for the weights, at the start of one allocation that is all zeros. */
static float *allocate(const Recipe *recipe, float **values, Scratch *s) {
    Size rows = whole_vectors(recipe->batch), widest = 0, total = 0;
    for (Size i = 0; i <= recipe->depth; i++) {
        Size width = whole_vectors(width_at(recipe, i));
        total += width;
        widest = width > widest ? width : widest;
    }
    size_t bytes = ((total + 3 * widest) * rows + whole_vectors(recipe->size)) * sizeof(float);
    float *weights = aligned_alloc(sizeof(Vector), bytes);
    if (!weights) return 0;
    float *memory = (float *)memset(weights, 0, bytes) + whole_vectors(recipe->size);
    *s = (Scratch){values, memory, memory + widest * rows, memory + 2 * widest * rows};
    values[0] = memory + 3 * widest * rows;
    for (Size i = 0; i < recipe->depth; i++)
        values[i + 1] = values[i] + whole_vectors(width_at(recipe, i)) * rows;
    return weights;
}
