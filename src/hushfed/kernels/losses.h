/* The built-in losses' gradients, on outputs that lie as (outputs, rows). */

#pragma once

#include "products.h"

enum { CROSS_ENTROPY, MSE, MAE };

INLINE Vector where(Places condition, Vector yes, Vector no) {
    return (Vector)((condition & (Places)yes) | (~condition & (Places)no));
}

/* e^x for x up to 0, as 2^n e^r with |r| at most ln(2) / 2. NaN stays NaN. */
INLINE Vector exponential(Vector x) {
    const float whole = 0x1.8p23f; /* Adding it leaves the nearest integer in the lowest bits. */
    Vector shifted = x * 1.44269504f + whole, n = shifted - whole, series = {0};
    Vector r = x - n * 0.693359375f + n * 2.12194440e-4f; /* ln(2), in two parts. */
    UNROLLED for (int k = 8; k > 0; k--) series = 1 + series * r * (1.0f / k);
    return where(x < -87, (Vector){0}, series * (Vector)(((Places)shifted + 127) << 23));
}

static void softmax(float *values, Size outputs, Size rows) {
    Vector most = VECTOR(values), sum = {0};
    float *end = values + outputs * rows;
    for (float *v = values; v < end; v += rows) most = where(most > VECTOR(v), most, VECTOR(v));
    for (float *v = values; v < end; v += rows) sum += VECTOR(v) = exponential(VECTOR(v) - most);
    for (float *v = values; v < end; v += rows) VECTOR(v) /= sum;
}

/* `scale` times the gradient of the mean loss over the `picked` rows, and zero for the padding. */
static void loss_gradient(Size loss, float *gradient, const float *output, Size outputs,
                          const void *y, const Size *picked, Size count, float scale) {
    Size rows = whole_vectors(count);
    memcpy(gradient, output, outputs * rows * sizeof(float));
    for (Size r = 0; loss == CROSS_ENTROPY && r < rows; r += LANES)
        softmax(gradient + r, outputs, rows);
    for (Size r = 0; r < count; r++) {
        if (loss != CROSS_ENTROPY) {
            for (Size o = 0; o < outputs; o++)
                gradient[o * rows + r] -= ((const float *)y)[picked[r] * outputs + o];
            continue;
        }
        Size target = ((const Size *)y)[picked[r]];
        int is_class = target >= 0 && target < outputs;
        gradient[is_class * target * rows + r] -= is_class ? 1 : __builtin_nanf("");
    }
    scale *= (loss == MSE ? 2.0 : 1.0) / (loss == CROSS_ENTROPY ? count : count * outputs);
    for (float *line = gradient; line < gradient + outputs * rows; line += rows)
        for (Size r = 0; r < rows; r++) {
            float slope = loss == MAE ? (line[r] > 0) - (line[r] < 0) : line[r];
            line[r] = r < count ? scale * slope : 0;
        }
}
