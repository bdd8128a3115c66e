#include "avx2.h"

#include "clients.h"
#include "factor_sums.h"
