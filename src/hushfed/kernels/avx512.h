/* 32 registers of 16 floats. */
#define LANES 16
#define REGISTERS 32
#define ZIP_LOW 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define ZIP_HIGH 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31

#include <immintrin.h>

#define LOAD_FIRST(at, count) _mm512_maskz_loadu_ps((1 << (count)) - 1, at)
#define STORE_FIRST(at, count, v) _mm512_mask_storeu_ps(at, (1 << (count)) - 1, v)
