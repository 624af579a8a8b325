#include "call.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ALIGNMENT = 64, LONGEST_MESSAGE = 256 };

// The head of one allocation. It may also stand for a tensor that must be deleted.
struct Resource {
  Resource *next;
  TF_Tensor *tensor;
};

Call begin_call(TF_OpKernelContext *context) { return (Call){.context = context, .status = tf.NewStatus()}; }

void end_call(Call *call) {
  // The tensors go before the locks: a variable whose tensor is still held elsewhere is copied by its next writer.
  while (call->resources) {
    Resource *resource = call->resources;
    call->resources = resource->next;
    if (resource->tensor) tf.DeleteTensor(resource->tensor);
    free(resource);
  }
  if (call->locks) tf.ReleaseVariableInputLockHolder(call->locks);
  if (has_failed(call)) tf.OpKernelContext_Failure(call->context, call->status);
  tf.DeleteStatus(call->status);
}

bool has_failed(const Call *call) { return tf.GetCode(call->status) != TF_OK; }

bool refuse(Call *call, const char *format, ...) {
  if (has_failed(call)) return false;
  char message[LONGEST_MESSAGE];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  tf.SetStatus(call->status, TF_INVALID_ARGUMENT, message);
  return false;
}

static Resource *new_resource(Call *call, int64_t count, size_t size) {
  if (has_failed(call)) return NULL;
  size_t bytes;
  bool overflows = __builtin_mul_overflow(count, size, &bytes) || bytes > SIZE_MAX / 2;
  Resource *resource = overflows ? NULL : malloc(sizeof(Resource) + (bytes ? ALIGNMENT + bytes : 0));
  if (!resource) {
    tf.SetStatus(call->status, TF_RESOURCE_EXHAUSTED, "graphfix: out of memory");
    return NULL;
  }
  *resource = (Resource){.next = call->resources};
  return call->resources = resource;
}

void *allocate(Call *call, int64_t count, size_t size) {
  Resource *resource = new_resource(call, count ? count : 1, size ? size : 1);
  if (!resource) return NULL;
  char *start = (char *)(resource + 1);
  return start + (ALIGNMENT - (uintptr_t)start % ALIGNMENT);
}

static TF_Tensor *of_type(Call *call, TF_Tensor *tensor, int index, TF_DataType type) {
  if (tensor && !has_failed(call) && tf.TensorType(tensor) == type) return tensor;
  refuse(call, "graphfix: input %d is missing, or has another type than the step was traced for", index);
  return NULL;
}

TF_Tensor *any_input(Call *call, int index) {
  Resource *resource = new_resource(call, 0, 0);
  if (!resource) return NULL;
  tf.GetInput(call->context, index, &resource->tensor, call->status);
  return has_failed(call) ? NULL : resource->tensor;
}

TF_Tensor *input(Call *call, int index, TF_DataType type) { return of_type(call, any_input(call, index), index, type); }

void *output(Call *call, int index, TF_DataType type, size_t element_size, const int64_t *shape, int rank) {
  size_t bytes = element_size;
  for (int axis = 0; axis < rank; axis++) {
    if (__builtin_mul_overflow(bytes, shape[axis], &bytes)) refuse(call, "graphfix: a result is too large");
  }
  Resource *resource = new_resource(call, 0, 0);
  if (!resource) return NULL;
  resource->tensor = tf.AllocateOutput(call->context, index, type, shape, rank, bytes, call->status);
  return has_failed(call) ? NULL : tf.TensorData(resource->tensor);
}

// TensorFlow calls this once for a variable whose tensor someone else still holds. It hands over both tensors.
static void copy_tensor(TF_OpKernelContext *context, TF_Tensor *from, TF_Tensor *to) {
  (void)context;
  if (tf.TensorByteSize(from)) memcpy(tf.TensorData(to), tf.TensorData(from), tf.TensorByteSize(from));
  tf.DeleteTensor(from);
  tf.DeleteTensor(to);
}

// In TensorFlow's sparse mode, a read of the whole variable makes a copy, so that rows can be written in place.
static const bool SPARSE_MODE = true;

bool lock_variables(Call *call, int count) {
  int *indices = allocate(call, count, sizeof(int));
  if (!indices) return false;
  for (int index = 0; index < count; index++) indices[index] = index;
  bool exclusive = true;
  tf.MaybeLockVariableInputMutexesInOrder(call->context, exclusive, SPARSE_MODE, indices, (size_t)count, copy_tensor,
                                          &call->locks, call->status);
  return !has_failed(call);
}

TF_Tensor *variable(Call *call, int index, TF_DataType type) {
  Resource *resource = new_resource(call, 0, 0);
  if (!resource) return NULL;
  bool is_locked = true, is_variant = false;
  tf.GetInputTensorFromVariable(call->context, index, is_locked, is_variant, SPARSE_MODE, copy_tensor,
                                &resource->tensor, call->status);
  return of_type(call, resource->tensor, index, type);
}
