// Registers the ops and their kernels with the TensorFlow that the process has loaded.
#define _GNU_SOURCE  // for RTLD_NOLOAD
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "call.h"
#include "kernels.h"
#include "program.h"

#define EXPORTED __attribute__((visibility("default")))
#define LENGTH(array) (sizeof(array) / sizeof *(array))

TensorFlowApi tf;

typedef struct {
  const char *name;
  const char *attribute, *further_input, *output;  // NULL where it has none of its own
} Op;

static const Op OPS[OP_COUNT] = {
    [LOOKUP] = {"GraphfixLookup", "result_count: int >= 1", NULL, "rows: result_count * T"},
    [UPDATE] = {"GraphfixUpdate", NULL, NULL, "totals: double"},
    [SWEEP] = {"GraphfixSweep", NULL, "idle_rows_change: bool", "totals: double"},
    [FLUSH] = {"GraphfixFlush", NULL, "range: int64", NULL},
};

static const char *const COMMON_ATTRIBUTES[] = {
    "T: {float, double}",       "id_types: list({int32, int64}) >= 0", "variable_count: int >= 1",
    "gradient_count: int >= 0", "threads: int >= 1",
};

static const char *const COMMON_INPUTS[] = {
    "variables: variable_count * resource",
    "ids: id_types",
    "gradients: gradient_count * T",
    "scalars: T",
    "history: double",
    "clock: double",
    "plan: int64",
};

static void *create_kernel(TF_OpKernelConstruction *construction) {
  TF_Status *status = tf.NewStatus();
  Attributes *attributes = calloc(1, sizeof(Attributes));
  if (attributes) {
    tf.OpKernelConstruction_GetAttrInt32(construction, "variable_count", &attributes->variable_count, status);
    tf.OpKernelConstruction_GetAttrInt32(construction, "gradient_count", &attributes->gradient_count, status);
    tf.OpKernelConstruction_GetAttrInt32(construction, "threads", &attributes->threads, status);
  } else {
    tf.SetStatus(status, TF_RESOURCE_EXHAUSTED, "graphfix: out of memory");
  }
  if (tf.GetCode(status) != TF_OK) tf.OpKernelConstruction_Failure(construction, status);
  tf.DeleteStatus(status);
  return attributes;
}

static void define_op(const Op *op, TF_Status *status) {
  TF_OpDefinitionBuilder *builder = tf.NewOpDefinitionBuilder(op->name);
  for (size_t i = 0; i < LENGTH(COMMON_ATTRIBUTES); i++) tf.OpDefinitionBuilderAddAttr(builder, COMMON_ATTRIBUTES[i]);
  for (size_t i = 0; i < LENGTH(COMMON_INPUTS); i++) tf.OpDefinitionBuilderAddInput(builder, COMMON_INPUTS[i]);
  if (op->attribute) tf.OpDefinitionBuilderAddAttr(builder, op->attribute);
  if (op->further_input) tf.OpDefinitionBuilderAddInput(builder, op->further_input);
  if (op->output) tf.OpDefinitionBuilderAddOutput(builder, op->output);
  tf.OpDefinitionBuilderSetIsStateful(builder, true);
  tf.OpDefinitionBuilderSetShapeInferenceFunction(builder, tf.ShapeInferenceContextSetUnknownShape);
  tf.RegisterOpDefinition(builder, status);
}

static void add_kernel(int op, const Kernels *kernels, TF_Status *status) {
  TF_KernelBuilder *builder = tf.NewKernelBuilder(OPS[op].name, "CPU", create_kernel, kernels->compute[op], free);
  tf.KernelBuilder_TypeConstraint(builder, "T", kernels->type, status);
  if (tf.GetCode(status) == TF_OK) tf.RegisterKernelBuilder(OPS[op].name, builder, status);
}

static bool find(void *library, const char *name, void *function) {
  void *address = dlsym(library, name);
  memcpy(function, &address, sizeof address);
  return address != NULL;
}

// Changes whenever the plan or the ops do, so that a stale build in a checkout is noticed.
EXPORTED int graphfix_interface_version(void) { return 1; }

EXPORTED const char *graphfix_opcode_names(void) { return OPCODE_NAMES; }

// `path` is that of TensorFlow's library, which must be loaded already. Returns NULL, or the name of what failed.
EXPORTED const char *graphfix_register(const char *path) {
  void *library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
  if (!library) return "dlopen";
#define FIND(result, name, ...)                                                                                        \
  if (!find(library, "TF_" #name, &tf.name)) return "TF_" #name;
  TENSORFLOW_FUNCTIONS(FIND)

  const char *failed = NULL;
  TF_Status *status = tf.NewStatus();
  for (int op = 0; op < OP_COUNT && !failed; op++) {
    define_op(&OPS[op], status);
    if (tf.GetCode(status) == TF_OK) add_kernel(op, &FLOAT32_KERNELS, status);
    if (tf.GetCode(status) == TF_OK) add_kernel(op, &FLOAT64_KERNELS, status);
    if (tf.GetCode(status) != TF_OK) failed = OPS[op].name;
  }
  tf.DeleteStatus(status);
  return failed;
}
