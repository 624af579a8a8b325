// One run of a kernel: its tensors, its memory and its first error. All are released together when it ends.
//
// A function that can fail returns false or NULL, and leaves the reason in the call.
#pragma once

#include "tensorflow_api.h"

// The counts are 0 for an op that takes no tables.
typedef struct {
  int32_t variable_count;
  int32_t gradient_count;
  int32_t threads;
} Attributes;

typedef struct Resource Resource;

typedef struct {
  TF_OpKernelContext *context;
  TF_Status *status;
  TF_VariableInputLockHolder *locks;
  Resource *resources;
} Call;

Call begin_call(TF_OpKernelContext *context);
void end_call(Call *call);

bool has_failed(const Call *call);
bool refuse(Call *call, const char *format, ...) __attribute__((format(printf, 2, 3)));

// Memory that is not cleared, and is aligned for any vector instruction.
void *allocate(Call *call, int64_t count, size_t size);

TF_Tensor *any_input(Call *call, int index);
TF_Tensor *input(Call *call, int index, TF_DataType type);
void *output(Call *call, int index, TF_DataType type, size_t element_size, const int64_t *shape, int rank);

// Takes the locks of the first `count` inputs, which are variables, until the call ends.
bool lock_variables(Call *call, int count);

// A locked variable's own tensor, to be changed in place. Whoever read the variable earlier keeps a copy.
TF_Tensor *variable(Call *call, int index, TF_DataType type);
