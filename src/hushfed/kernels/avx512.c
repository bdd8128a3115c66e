#include "avx512.h"

#include "clients.h"
#include "factor_sums.h"
