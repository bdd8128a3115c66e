/* 16 registers of 8 floats. */
#define LANES 8
#define REGISTERS 16
#define ZIP_LOW 0, 8, 1, 9, 2, 10, 3, 11
#define ZIP_HIGH 4, 12, 5, 13, 6, 14, 7, 15

#include "clients.h"
#include "factor_sums.h"
