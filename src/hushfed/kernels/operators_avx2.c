#include "avx2.h"

#include "operators.h"
#include "recurrence.h"
