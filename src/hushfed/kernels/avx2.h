/* 16 registers of 8 floats. */
#define LANES 8
#define REGISTERS 16
#define ZIP_LOW 0, 8, 1, 9, 2, 10, 3, 11
#define ZIP_HIGH 4, 12, 5, 13, 6, 14, 7, 15

#include <immintrin.h>

#define FIRST(count) \
    _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))
#define LOAD_FIRST(at, count) _mm256_maskload_ps(at, FIRST(count))
#define STORE_FIRST(at, count, v) _mm256_maskstore_ps(at, FIRST(count), v)
