#include "avx512.h"

#include "operators.h"
#include "recurrence.h"
