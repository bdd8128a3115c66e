/* Float32 matrix products on one thread, in tiles that stay in the vector registers.
 *
 * An entry point gives 0 where it lacks the memory.
 */

#pragma once

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
/* Inlined into a long function, a tile loses registers to it, and a third of its speed. */
#define APART static __attribute__((noinline))
#define UNROLLED _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (Places){__VA_ARGS__})
#endif

enum {
    SUMS = REGISTERS * 3 / 4, /* A tile's registers. The rest hold its operands. */
    MOST_VECTORS = REGISTERS / 8,
    PANEL = MOST_VECTORS * LANES,
    DEPTH = 256, /* Of a panel that is copied out, so that it stays in the cache. */
    BAND = 96,   /* The lines that go past all of a strip's panels together. */
};

typedef int64_t Size;
typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Places __attribute__((vector_size(4 * LANES)));

/* `down` and `across` are the distances to the next line and the next column. */
typedef struct {
    float *at;
    Size down, across;
} Matrix;

#define VECTOR(pointer) (*(Vector *)(pointer))

INLINE Size whole_vectors(Size count) { return (count + LANES - 1) / LANES * LANES; }

INLINE Size take(Size *next) { return __atomic_fetch_add(next, 1, __ATOMIC_RELAXED); }

INLINE Matrix from(Matrix m, Size line, Size column) {
    return (Matrix){m.at + line * m.down + column * m.across, m.down, m.across};
}

/* Up to a vector of values, of which `left` remain in their line. The other lanes are zero. */
INLINE Vector load(const float *values, Size left) {
    if (left >= LANES) return VECTOR(values);
    return LOAD_FIRST(values, left);
}

INLINE void store(float *values, Size left, Vector v) {
    if (left >= LANES)
        VECTOR(values) = v;
    else
        STORE_FIRST(values, left, v);
}

INLINE void transpose_vectors(Vector v[LANES]) {
    Vector zipped[LANES];
    UNROLLED for (int width = LANES; width > 1; width /= 2) {
        UNROLLED for (int k = 0; k < LANES / 2; k++) {
            zipped[2 * k] = SHUFFLE(v[k], v[k + LANES / 2], ZIP_LOW);
            zipped[2 * k + 1] = SHUFFLE(v[k], v[k + LANES / 2], ZIP_HIGH);
        }
        UNROLLED for (int k = 0; k < LANES; k++) v[k] = zipped[k];
    }
}

INLINE float lane_sum(Vector v) {
    UNROLLED for (int width = LANES; width > 1; width /= 2)
        v = SHUFFLE(v, v, ZIP_LOW) + SHUFFLE(v, v, ZIP_HIGH);
    return v[0];
}

/* Both counts are whole vectors. */
static void transpose(Matrix to, Matrix m, Size lines, Size columns) {
    for (Size i = 0; i < lines; i += LANES)
        for (Size j = 0; j < columns; j += LANES) {
            Vector v[LANES];
            UNROLLED for (int k = 0; k < LANES; k++) v[k] = VECTOR(m.at + (i + k) * m.down + j);
            transpose_vectors(v);
            UNROLLED for (int k = 0; k < LANES; k++) VECTOR(to.at + (j + k) * to.down + i) = v[k];
        }
}

/* The sums start from zero, so that a small step is not lost in a large weight's rounding. */
INLINE void tile(int lines, int vectors, Matrix c, Matrix a, Matrix b, Matrix start, Size columns,
                 Size depth) {
    Vector sums[8][MOST_VECTORS];
    UNROLLED for (int i = 0; i < lines; i++) UNROLLED for (int j = 0; j < vectors; j++) {
        sums[i][j] = (Vector){0};
        __builtin_prefetch(c.at + i * c.down + j * LANES + LANES - 1, 1);
    }
    for (Size k = 0; k < depth; k++, a.at += a.across, b.at += b.down)
        UNROLLED for (int i = 0; i < lines; i++) UNROLLED for (int j = 0; j < vectors; j++)
            sums[i][j] += a.at[i * a.down] * VECTOR(b.at + j * LANES);
    UNROLLED for (int i = 0; i < lines; i++) UNROLLED for (int j = 0; j < vectors; j++) {
        Size left = j < vectors - 1 ? LANES : columns - j * LANES;
        Vector sum = load(start.at + i * start.down + j * LANES, left) + sums[i][j];
        store(c.at + i * c.down + j * LANES, left, sum);
    }
}

INLINE void panel(int vectors, Matrix c, Matrix a, Matrix b, Matrix start, Size lines, Size columns,
                  Size depth) {
    const int heights[] = {MIN(8, SUMS / vectors), 4, 2, 1};
    Size i = 0;
    UNROLLED for (int h = 0; h < 4; h++)
        for (; i + heights[h] <= lines; i += heights[h])
            tile(heights[h], vectors, from(c, i, 0), from(a, i, 0), b, from(start, i, 0), columns,
                 depth);
}

/* c = start + a b. All lines but a's are contiguous, and b's can be read up to a whole vector. */
INLINE void product(Matrix c, Matrix a, Matrix b, Matrix start, Size lines, Size columns,
                    Size depth) {
    for (Size j = 0; j < columns; j += PANEL) {
        Size width = MIN(PANEL, columns - j);
        UNROLLED for (int vectors = 1; vectors <= MOST_VECTORS; vectors++)
            if (whole_vectors(width) == vectors * LANES)
                panel(vectors, from(c, 0, j), a, from(b, 0, j), from(start, 0, j), lines, width,
                      depth);
    }
}

APART void add_product(Matrix c, Matrix a, Matrix b, Size lines, Size columns, Size depth) {
    product(c, a, b, c, lines, columns, depth);
}

/* c += a bᵀ, where the lines of a and b are contiguous and `depth` is many whole vectors. */
APART void add_dot_products(Matrix c, Matrix a, Matrix b, Size lines, Size columns, Size depth) {
    enum { TALL = 4, WIDE = REGISTERS == 32 ? 4 : 3 };
    for (Size i = 0; i < lines; i += TALL)
        for (Size j = 0; j < columns; j += WIDE) {
            Vector sums[TALL][WIDE] = {0};
            for (Size k = 0; k < depth; k += LANES)
                UNROLLED for (int m = 0; m < TALL; m++) UNROLLED for (int n = 0; n < WIDE; n++)
                    sums[m][n] += VECTOR(a.at + MIN(i + m, lines - 1) * a.down + k) *
                                  VECTOR(b.at + MIN(j + n, columns - 1) * b.down + k);
            UNROLLED for (int m = 0; m < TALL; m++) UNROLLED for (int n = 0; n < WIDE; n++)
                if (i + m < lines && j + n < columns)
                    *from(c, i + m, j + n).at += lane_sum(sums[m][n]);
        }
}

/* Into contiguous lines. The loads run far apart, so the processor would not fetch them ahead. */
static void copy_out(Matrix to, Matrix m, Size lines, Size columns) {
    Size whole = columns / LANES * LANES, done = 0;
    if (m.across == 1) {
        for (; done < lines; done++)
            for (Size j = 0; j < whole; j += LANES) {
                __builtin_prefetch(from(m, done + 8, j).at, 0, 2);
                VECTOR(from(to, done, j).at) = VECTOR(from(m, done, j).at);
            }
    } else if (m.down == 1) {
        done = lines / LANES * LANES;
        for (Size j = 0; j < whole; j += LANES) {
            for (Size ahead = j + LANES; ahead < j + 2 * LANES; ahead++)
                for (Size i = 0; i < lines; i += 16) __builtin_prefetch(from(m, i, ahead).at, 0, 2);
            transpose(from(to, 0, j), (Matrix){from(m, 0, j).at, m.across, 1}, LANES, done);
        }
    }
    for (Size i = 0; i < lines; i++)
        for (Size j = i < done ? whole : 0; j < columns; j++)
            *from(to, i, j).at = *from(m, i, j).at;
}

/* One after another, each of `depth` lines. The last is padded with zeros. */
static void to_panels(float *panels, Matrix m, Size depth, Size columns) {
    if (columns % PANEL)
        memset(panels + columns / PANEL * PANEL * depth, 0, PANEL * depth * sizeof(float));
    for (Size j = 0; j < columns; j += PANEL)
        copy_out((Matrix){panels + j * depth, PANEL, 1}, from(m, 0, j), depth,
                 MIN(PANEL, columns - j));
}

static void add_panels(Matrix c, Matrix a, float *panels, Size lines, Size columns, Size depth) {
    for (Size k = 0; k < depth; k += DEPTH)
        for (Size j = 0; j < columns; j += PANEL)
            add_product(from(c, 0, j), from(a, 0, k),
                        (Matrix){panels + j * depth + k * PANEL, PANEL, 1}, lines,
                        MIN(PANEL, columns - j), MIN(DEPTH, depth - k));
}

static float *strip_memory(Size strip) {
    return aligned_alloc(64, (BAND * (DEPTH + LANES) + DEPTH * (strip + PANEL)) * sizeof(float));
}

/* c += a b, or c = a b if it is `fresh`. Each part of a and b is fetched from memory once. */
static void add_strip(Matrix c, Matrix a, Matrix b, Size lines, Size columns, Size depth,
                      float *memory, int fresh) {
    const Matrix band = {memory, DEPTH + LANES, 1};
    float *panels = from(band, BAND, 0).at;
    for (Size k = 0; k < depth; k += DEPTH) {
        Size deep = MIN(DEPTH, depth - k);
        to_panels(panels, from(b, k, 0), deep, columns);
        for (Size i = 0; i < lines; i += BAND) {
            Size tall = MIN(BAND, lines - i);
            copy_out(band, from(a, i, k), tall, deep);
            for (Size line = i; fresh && !k && line < i + tall; line++)
                memset(from(c, line, 0).at, 0, columns * sizeof(float));
            add_panels(from(c, i, 0), band, panels, tall, columns, deep);
        }
    }
}

/* c = a b, for large matrices. Only c need be contiguous. Threads take strips in turn. */
int multiply(float *c, const Matrix *a, const Matrix *b, Size lines, Size columns, Size depth,
             Size strip, Size *next_strip) {
    float *memory = strip_memory(strip);
    if (!memory) return 0;
    for (Size first; (first = take(next_strip) * strip) < columns;)
        add_strip((Matrix){c + first, columns, 1}, *a, from(*b, 0, first), lines,
                  MIN(strip, columns - first), depth, memory, 1);
    free(memory);
    return 1;
}

/* For each of so many contiguous matrices, m mᵀ in float64, where each term is exact. */
int gram_matrices(double *grams, const float *m, Size count, Size lines, Size depth) {
    typedef double Wide __attribute__((vector_size(sizeof(Vector)), may_alias));
    enum { SIDE = REGISTERS == 32 ? 4 : 3 };
    Size padded = whole_vectors(depth), vectors = padded / (LANES / 2), height = lines + SIDE;
    Wide *wide = aligned_alloc(sizeof(Wide), height * vectors * sizeof(Wide));
    if (!wide) return 0;
    memset(wide + lines * vectors, 0, SIDE * vectors * sizeof(Wide));
    for (; count--; grams += lines * lines) {
        for (Size i = 0; i < lines; i++)
            for (Size k = 0; k < depth; k++) ((double *)wide)[i * padded + k] = *m++;
        for (Size i = 0; i < lines; i++)
            for (Size k = depth; k < padded; k++) ((double *)wide)[i * padded + k] = 0;
        for (Size i = 0; i < lines; i += SIDE)
            for (Size j = 0; j <= i; j += SIDE) {
                Wide sums[SIDE][SIDE] = {0};
                for (Size k = 0; k < vectors; k++)
                    UNROLLED for (int a = 0; a < SIDE; a++) UNROLLED for (int b = 0; b < SIDE; b++)
                        sums[a][b] += wide[(i + a) * vectors + k] * wide[(j + b) * vectors + k];
                UNROLLED for (int a = 0; a < SIDE; a++) UNROLLED for (int b = 0; b < SIDE; b++) {
                    double sum = 0;
                    UNROLLED for (int lane = 0; lane < LANES / 2; lane++) sum += sums[a][b][lane];
                    if (i + a < lines && j + b < lines)
                        grams[(i + a) * lines + j + b] = grams[(j + b) * lines + i + a] = sum;
                }
            }
    }
    free(wide);
    return 1;
}
