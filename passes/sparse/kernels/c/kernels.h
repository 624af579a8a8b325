// The kernels for each floating type.
#pragma once

#include "tensorflow_api.h"

enum { LOOKUP, UPDATE, SWEEP, FLUSH, MERGE, OP_COUNT };

typedef struct {
  TF_DataType type;
  ComputeKernel compute[OP_COUNT];
} Kernels;

extern const Kernels FLOAT32_KERNELS, FLOAT64_KERNELS;
