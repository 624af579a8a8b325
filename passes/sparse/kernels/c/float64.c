// The kernels for float64.
typedef double Real;
#define REAL_TYPE TF_DOUBLE
#define KERNELS FLOAT64_KERNELS

#include "ops.h"
