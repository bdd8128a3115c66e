/* All time steps of a GRU or an LSTM layer, as learning/traced/recurrent.py writes them out. */

#include "operators.h"

enum { GRU = 3, LSTM = 4, ROWS = 8 }; /* A layer's kind is its number of gates. */

/* Each array is contiguous, with axes (clients, rows, steps, values) or (clients, rows, values). */
typedef struct {
    Matrices weights, biases;
    float *inputs, *first, *outputs, *last; /* Backwards, their slopes. */
    float *before, *saved;
    float *hidden; /* Backwards only: the slopes of the hidden product. An LSTM's are `inputs`. */
    Size clients, rows, steps, width, gates;
} Recurrence;

/* e^x for x up to 0 is power (1 + rest). Kept apart, they also give e^x - 1 to full precision. */
INLINE Vector exponential_rest(Vector x, Vector *power) {
    const float whole = 0x1.8p23f;
    x = where(x < -87, (Vector){0} - 87, x);
    Vector shifted = x * 1.44269504f + whole, n = shifted - whole;
    Vector r = x - n * 0.693359375f + n * 2.12194440e-4f;
    Vector series = ((r * (1.0f / 5040) + 1.0f / 720) * r + 1.0f / 120) * r + 1.0f / 24;
    *power = (Vector)(((Places)shifted + 127) << 23);
    return ((series * r + 1.0f / 6) * r + 0.5f) * r * r + r;
}

INLINE Vector below_zero(Vector x) { return (Vector)((Places)x | INT32_MIN); }

INLINE Vector sigmoid(Vector x) {
    Vector power, rest = exponential_rest(below_zero(x), &power), e = power * rest + power;
    return where(x < 0, e, (Vector){0} + 1) / (1 + e);
}

INLINE Vector hyperbolic_tangent(Vector x) {
    Vector power, rest = exponential_rest(2 * below_zero(x), &power);
    Vector less_one = power * rest + (power - 1), size = -less_one / (2 + less_one);
    return where(x < 0, -size, size);
}

/* A few rows go through all steps together. Their lines here are padded to whole vectors. */
typedef struct {
    Matrix weights, gates, state, cells;
    float *biases;
} Band;

static Band new_band(const Recurrence *r, int backwards) {
    Size wide = whole_vectors(r->width), all = r->gates * wide;
    float *at = zeros((wide + ROWS + 1) * all + 2 * ROWS * wide);
    if (!at) return (Band){0};
    float *gates = at + wide * all, *state = gates + ROWS * all, *cells = state + ROWS * wide;
    return (Band){{at, backwards ? wide : all, 1}, {gates, all, 1}, {state, wide, 1},
                  {cells, wide, 1}, cells + ROWS * wide};
}

/* Between the band and `states`, whose line has the hidden state and then an LSTM's cells. */
static void move_states(const Recurrence *r, Band band, float *states, Size count, int outwards) {
    for (Size i = 0; i < count; i++)
        for (Size part = 0; part < r->gates - 2; part++, states += r->width) {
            float *own = from(part ? band.cells : band.state, i, 0).at;
            memcpy(outwards ? states : own, outwards ? own : states, r->width * sizeof(float));
        }
}

/* `place` counts steps from the arrays' start. */
INLINE void step_forwards(const Recurrence *r, int gates, Band band, Size i, Size place) {
    const Size width = r->width, wide = band.state.down;
    const float *inputs = r->inputs + place * gates * width;
    float *saved = r->saved + place * (gates + 1) * width;
    float *outputs = r->outputs + place * width, *before = r->before + place * width;
    for (Size j = 0; j < width; j += LANES) {
        Size left = width - j;
        Vector x[LSTM], h[LSTM], kept[LSTM + 1], state = VECTOR(from(band.state, i, j).at);
        UNROLLED for (int g = 0; g < gates; g++) {
            x[g] = load(inputs + g * width + j, left);
            h[g] = VECTOR(from(band.gates, i, g * wide + j).at);
            VECTOR(from(band.gates, i, g * wide + j).at) = VECTOR(band.biases + g * wide + j);
        }
        store(before + j, left, state);
        kept[0] = sigmoid(x[0] + h[0]), kept[1] = sigmoid(x[1] + h[1]);
        if (gates == GRU) {
            kept[2] = hyperbolic_tangent(x[2] + kept[0] * h[2]), kept[3] = h[2];
            state = kept[2] + kept[1] * (state - kept[2]);
        } else {
            kept[2] = hyperbolic_tangent(x[2] + h[2]), kept[3] = sigmoid(x[3] + h[3]);
            kept[4] = VECTOR(from(band.cells, i, j).at);
            Vector cell = VECTOR(from(band.cells, i, j).at) = kept[1] * kept[4] + kept[0] * kept[2];
            state = kept[3] * hyperbolic_tangent(cell);
        }
        UNROLLED for (int g = 0; g <= gates; g++) store(saved + g * width + j, left, kept[g]);
        store(outputs + j, left, VECTOR(from(band.state, i, j).at) = state);
    }
}

/* The band's state and cells hold their slopes. The hidden product's share is added afterwards. */
INLINE void step_backwards(const Recurrence *r, int gates, Band band, Size i, Size place) {
    const Size width = r->width, wide = band.state.down;
    const float *saved = r->saved + place * (gates + 1) * width;
    const float *outputs = r->outputs + place * width, *before = r->before + place * width;
    float *inputs = r->inputs + place * gates * width, *hidden = r->hidden + place * gates * width;
    for (Size j = 0; j < width; j += LANES) {
        Size left = width - j;
        Vector kept[LSTM + 1], slopes[LSTM];
        Vector state = VECTOR(from(band.state, i, j).at) + load(outputs + j, left);
        UNROLLED for (int g = 0; g <= gates; g++) kept[g] = load(saved + g * width + j, left);
        if (gates == GRU) {
            slopes[2] = state * (1 - kept[1]) * (1 - kept[2] * kept[2]);
            slopes[1] = state * (load(before + j, left) - kept[2]) * kept[1] * (1 - kept[1]);
            slopes[0] = slopes[2] * kept[3] * kept[0] * (1 - kept[0]);
            VECTOR(from(band.state, i, j).at) = state * kept[1];
        } else {
            Vector shown = hyperbolic_tangent(kept[1] * kept[4] + kept[0] * kept[2]);
            Vector cell = VECTOR(from(band.cells, i, j).at) + state * kept[3] * (1 - shown * shown);
            slopes[0] = cell * kept[2] * kept[0] * (1 - kept[0]);
            slopes[1] = cell * kept[4] * kept[1] * (1 - kept[1]);
            slopes[2] = cell * kept[0] * (1 - kept[2] * kept[2]);
            slopes[3] = state * shown * kept[3] * (1 - kept[3]);
            VECTOR(from(band.cells, i, j).at) = cell * kept[1];
            VECTOR(from(band.state, i, j).at) = (Vector){0};
        }
        UNROLLED for (int g = 0; g < gates; g++) {
            store(inputs + g * width + j, left, slopes[g]);
            if (gates == GRU && g == 2) slopes[g] *= kept[0];
            if (gates == GRU) store(hidden + g * width + j, left, slopes[g]);
            VECTOR(from(band.gates, i, g * wide + j).at) = slopes[g];
        }
    }
}

/* Rows of several clients may share a band. Nothing of one stays in it, not even in its padding. */
static void clear_band(const Recurrence *r, Band band) {
    memset(band.state.at, 0, 2 * ROWS * band.state.down * sizeof(float));
    for (Size i = 0; i < ROWS; i++)
        memcpy(from(band.gates, i, 0).at, band.biases, band.gates.down * sizeof(float));
}

int recur(const Recurrence *r) {
    const Size width = r->width, wide = whole_vectors(width), states = (r->gates - 2) * width;
    const Band band = new_band(r, 0);
    if (!band.biases) return 0;
    for (Size client = 0; client < r->clients; client++) {
        for (Size g = 0; g < r->gates; g++) {
            Matrix own = from(of_client(r->weights, client), g * width, 0);
            Matrix transposed = {own.at, own.across, own.down};
            pack(from(band.weights, 0, g * wide), transposed, width, width);
            pack((Matrix){band.biases + g * wide, 0, 1},
                 from(of_client(r->biases, client), 0, g * width), 1, width);
        }
        for (Size row = client * r->rows, end = row + r->rows; row < end; row += ROWS) {
            Size count = MIN(ROWS, end - row);
            clear_band(r, band);
            move_states(r, band, r->first + row * states, count, 0);
            for (Size t = 0; t < r->steps; t++) {
                add_product(band.gates, band.state, band.weights, count, band.gates.down, width);
                for (Size i = 0; i < count; i++)
                    if (r->gates == GRU)
                        step_forwards(r, GRU, band, i, (row + i) * r->steps + t);
                    else
                        step_forwards(r, LSTM, band, i, (row + i) * r->steps + t);
            }
            move_states(r, band, r->last + row * states, count, 1);
        }
    }
    free(band.weights.at);
    return 1;
}

int recur_backwards(const Recurrence *r) {
    const Size width = r->width, wide = whole_vectors(width), states = (r->gates - 2) * width;
    const Band band = new_band(r, 1);
    if (!band.biases) return 0;
    for (Size client = 0; client < r->clients; client++) {
        for (Size g = 0; g < r->gates; g++)
            pack(from(band.weights, g * wide, 0),
                 from(of_client(r->weights, client), g * width, 0), width, width);
        for (Size row = client * r->rows, end = row + r->rows; row < end; row += ROWS) {
            Size count = MIN(ROWS, end - row);
            clear_band(r, band);
            move_states(r, band, r->last + row * states, count, 0);
            for (Size t = r->steps; t--;) {
                for (Size i = 0; i < count; i++)
                    if (r->gates == GRU)
                        step_backwards(r, GRU, band, i, (row + i) * r->steps + t);
                    else
                        step_backwards(r, LSTM, band, i, (row + i) * r->steps + t);
                add_product(band.state, band.gates, band.weights, count, wide, band.gates.down);
            }
            move_states(r, band, r->first + row * states, count, 1);
        }
    }
    free(band.weights.at);
    return 1;
}
