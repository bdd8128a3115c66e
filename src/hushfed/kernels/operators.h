/* Single operators for a block of clients. Each takes one struct, as operators.py packs it. */

#pragma once

#include "losses.h" /* For `where`. */

/* A matrix for each client. `next` is the distance to the next one's, and 0 where they share it. */
typedef struct {
    Matrix first;
    Size next;
} Matrices;

INLINE Matrix of_client(Matrices m, Size client) {
    return (Matrix){m.first.at + client * m.next, m.first.down, m.first.across};
}

static float *zeros(Size count) {
    float *memory = aligned_alloc(64, (count / 16 + 1) * 64);
    return memory ? memset(memory, 0, count * sizeof(float)) : 0;
}

/* As `copy_out`, for small matrices, into lines that are padded to whole vectors. */
static void pack(Matrix to, Matrix m, Size lines, Size columns) {
    if (m.across == 1) {
        for (Size i = 0; i < lines; i++)
            for (Size j = 0; j < columns; j += LANES)
                VECTOR(from(to, i, j).at) = load(from(m, i, j).at, columns - j);
    } else if (m.down == 1) {
        for (Size j = 0; j < columns; j += LANES)
            for (Size i = 0; i < lines; i += LANES) {
                Vector v[LANES];
                UNROLLED for (int k = 0; k < LANES; k++)
                    v[k] = j + k < columns ? load(from(m, i, j + k).at, lines - i) : (Vector){0};
                transpose_vectors(v);
                UNROLLED for (int k = 0; k < LANES; k++)
                    if (i + k < lines) VECTOR(from(to, i + k, j).at) = v[k];
            }
    } else {
        copy_out(to, m, lines, columns);
    }
}

typedef struct {
    Matrices c, a, b, bias; /* The lines of c and of the bias are contiguous. That may be null. */
    Size clients, lines, columns, depth, adds;
    Size heads, next_a, next_b; /* A client may have several products, and c has them in a row. */
    double scale;
} Products;

/* c = start + a b. */
APART void new_product(Matrix c, Matrix a, Matrix b, Matrix start, Size lines, Size columns,
                       Size depth) {
    product(c, a, b, start, lines, columns, depth);
}

/* c = bias + scale a b, or c += scale a b if it `adds`. Each b must fit in the cache. */
int multiply_each(const Products *p) {
    const Size columns = p->columns, wide = whole_vectors(columns);
    const float scale = p->scale;
    const int packs = p->b.first.across != 1 || columns != wide || scale != 1;
    const Matrix packed = {zeros((packs * p->depth + 1) * wide), wide, 1};
    const Matrix nothing = {packed.at + packs * p->depth * wide, 0, 1};
    if (!packed.at) return 0;
    for (Size i = 0; i < p->clients * p->heads; i++) {
        Size client = i / p->heads, head = i % p->heads;
        Matrix c = of_client(p->c, i), a = of_client(p->a, client), b = of_client(p->b, client);
        a.at += head * p->next_a, b.at += head * p->next_b;
        Matrix bias = p->bias.first.at ? of_client(p->bias, client) : nothing;
        if (packs && (!i || p->b.next || p->heads > 1)) {
            pack(packed, b, p->depth, columns);
            for (Size j = 0; scale != 1 && j < p->depth * wide; j += LANES)
                VECTOR(packed.at + j) *= scale;
        }
        b = packs ? packed : b;
        for (Size first = 0; first < p->lines; first += BAND) {
            Size lines = MIN(BAND, p->lines - first);
            Matrix band = from(c, first, 0);
            if (p->adds)
                add_product(band, from(a, first, 0), b, lines, columns, p->depth);
            else
                new_product(band, from(a, first, 0), b, bias, lines, columns, p->depth);
        }
    }
    free(packed.at);
    return 1;
}

typedef struct {
    Matrices weights, biases; /* One contiguous line each. Backwards, the biases are not read. */
    const float *x;
    float *y, *means, *spreads; /* Backwards, y's slopes. A spread is one over a deviation. */
    float *slopes, *of_weights, *of_biases; /* Backwards only, and x's first. */
    Size clients, lines, width;
    double epsilon;
} Normalization;

/* The lanes past the line's end stay zero. */
INLINE Vector centred(const float *x, Size left, float mean) {
    Vector means = (Vector){0} + mean;
    return load(x, left) - load((float *)&means, left);
}

int normalize(const Normalization *n) {
    const Size width = n->width;
    const float share = 1.0f / width, epsilon = n->epsilon;
    for (Size client = 0; client < n->clients; client++) {
        const float *weights = of_client(n->weights, client).at;
        const float *biases = of_client(n->biases, client).at;
        for (Size line = client * n->lines, end = line + n->lines; line < end; line++) {
            const float *x = n->x + line * width;
            Vector sum = {0}, squares = {0};
            for (Size j = 0; j < width; j += LANES) sum += load(x + j, width - j);
            float mean = n->means[line] = lane_sum(sum) * share;
            for (Size j = 0; j < width; j += LANES)
                squares += centred(x + j, width - j, mean) * centred(x + j, width - j, mean);
            float variance = lane_sum(squares) * share;
            float spread = n->spreads[line] = 1 / __builtin_sqrtf(variance + epsilon);
            for (Size j = 0, left = width; left > 0; j += LANES, left -= LANES)
                store(n->y + line * width + j, left,
                      centred(x + j, left, mean) * spread * load(weights + j, left) +
                          load(biases + j, left));
        }
    }
    return 1;
}

/* The slopes of the weights and the biases are added to. */
int normalize_backwards(const Normalization *n) {
    const Size width = n->width;
    const float share = 1.0f / width;
    for (Size client = 0; client < n->clients; client++) {
        const float *weights = of_client(n->weights, client).at;
        float *of_weights = n->of_weights + client * width;
        float *of_biases = n->of_biases + client * width;
        for (Size line = client * n->lines, end = line + n->lines; line < end; line++) {
            const float *x = n->x + line * width, *y = n->y + line * width;
            const float mean = n->means[line], spread = n->spreads[line];
            Vector sum = {0}, products = {0};
            for (Size j = 0, left = width; left > 0; j += LANES, left -= LANES) {
                Vector slope = load(y + j, left), normal = centred(x + j, left, mean) * spread;
                store(of_weights + j, left, load(of_weights + j, left) + slope * normal);
                store(of_biases + j, left, load(of_biases + j, left) + slope);
                slope *= load(weights + j, left);
                sum += slope, products += slope * normal;
            }
            float level = lane_sum(sum) * share, tilt = lane_sum(products) * share * spread;
            for (Size j = 0, left = width; left > 0; j += LANES, left -= LANES) {
                Vector slope = load(y + j, left) * load(weights + j, left);
                store(n->slopes + line * width + j, left,
                      (slope - level - centred(x + j, left, mean) * tilt) * spread);
            }
        }
    }
    return 1;
}

typedef struct {
    float *masks;
    const uint64_t *seeds, *lines;
    Size clients, count, width, site, threshold;
    double scale;
} Masks;

typedef uint32_t Bits __attribute__((vector_size(sizeof(Vector))));

INLINE uint64_t mixed(uint64_t key) {
    key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9u;
    key = (key ^ key >> 27) * 0x94D049BB133111EBu;
    return key ^ key >> 31;
}

/* As learning/dropout.py draws them, to the bit. */
int dropout_masks(const Masks *m) {
    const Vector scale = (Vector){0} + (float)m->scale;
    const uint32_t threshold = m->threshold;
    const Size width = m->width;
    Bits lanes;
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;
    float *to = m->masks;
    for (Size client = 0; client < m->clients; client++) {
        uint64_t seed = mixed(mixed(m->seeds[client]) + m->site);
        for (Size line = 0; line < m->count; line++, to += width) {
            uint64_t key = mixed(seed + m->lines[line]);
            for (Size j = 0; j < width; j += LANES) {
                Bits bits = lanes + (uint32_t)(key + j);
                bits = (bits ^ bits >> 16) * 0x7FEB352Du ^ (uint32_t)(key >> 32);
                bits = (bits ^ bits >> 15) * 0x846CA68Bu;
                bits = (bits ^ bits >> 16) * 0x7FEB352Du;
                store(to + j, width - j, where((Places)(bits < threshold), scale, (Vector){0}));
            }
        }
    }
    return 1;
}
