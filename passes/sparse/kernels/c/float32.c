// The kernels for float32.
typedef float Real;
#define REAL_TYPE TF_FLOAT
#define KERNELS FLOAT32_KERNELS

#include "ops.h"
