// Registers the ops and their kernels with the TensorFlow that the process has loaded.
#define _GNU_SOURCE  // for RTLD_NOLOAD
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "call.h"
#include "kernels.h"
#include "program.h"

#define EXPORTED __attribute__((visibility("default")))

TensorFlowApi tf;

enum { MOST_PARTS = 10 };

// Each list ends at its first NULL.
typedef struct {
  const char *name;
  bool takes_tables;
  const char *attributes[MOST_PARTS], *inputs[MOST_PARTS], *outputs[MOST_PARTS];
} Op;

#define ATTRIBUTES "T: {float, double}", "threads: int >= 1"
#define TABLE_ATTRIBUTES                                                                                               \
  ATTRIBUTES, "id_types: list({int32, int64}) >= 0", "variable_count: int >= 1", "gradient_count: int >= 0"
#define TABLE_INPUTS                                                                                                   \
  "variables: variable_count * resource", "ids: id_types", "gradients: gradient_count * T", "scalars: T",              \
      "history: double", "clock: double", "plan: int64"

static const Op OPS[OP_COUNT] = {
    [LOOKUP] = {"GraphfixLookup", true, {TABLE_ATTRIBUTES, "result_count: int >= 1"}, {TABLE_INPUTS},
                {"rows: result_count * T"}},
    [UPDATE] = {"GraphfixUpdate", true, {TABLE_ATTRIBUTES}, {TABLE_INPUTS}, {"totals: double"}},
    [SWEEP] = {"GraphfixSweep", true, {TABLE_ATTRIBUTES}, {TABLE_INPUTS, "idle_rows_change: bool"}, {"totals: double"}},
    [FLUSH] = {"GraphfixFlush", true, {TABLE_ATTRIBUTES}, {TABLE_INPUTS, "range: int64"}, {NULL}},
    [MERGE] = {"GraphfixMerge", false, {ATTRIBUTES, "id_type: {int32, int64}"}, {"ids: id_type", "rows: T"},
               {"distinct: id_type", "places: int32", "sums: T"}},
};

static void *create_kernel(TF_OpKernelConstruction *construction, bool takes_tables) {
  TF_Status *status = tf.NewStatus();
  Attributes *attributes = calloc(1, sizeof(Attributes));
  if (attributes && takes_tables) {
    tf.OpKernelConstruction_GetAttrInt32(construction, "variable_count", &attributes->variable_count, status);
    tf.OpKernelConstruction_GetAttrInt32(construction, "gradient_count", &attributes->gradient_count, status);
  }
  if (attributes) {
    tf.OpKernelConstruction_GetAttrInt32(construction, "threads", &attributes->threads, status);
  } else {
    tf.SetStatus(status, TF_RESOURCE_EXHAUSTED, "graphfix: out of memory");
  }
  if (tf.GetCode(status) != TF_OK) tf.OpKernelConstruction_Failure(construction, status);
  tf.DeleteStatus(status);
  return attributes;
}

static void *create_with_tables(TF_OpKernelConstruction *construction) { return create_kernel(construction, true); }

static void *create_without(TF_OpKernelConstruction *construction) { return create_kernel(construction, false); }

static void define_op(const Op *op, TF_Status *status) {
  TF_OpDefinitionBuilder *builder = tf.NewOpDefinitionBuilder(op->name);
  for (const char *const *part = op->attributes; *part; part++) tf.OpDefinitionBuilderAddAttr(builder, *part);
  for (const char *const *part = op->inputs; *part; part++) tf.OpDefinitionBuilderAddInput(builder, *part);
  for (const char *const *part = op->outputs; *part; part++) tf.OpDefinitionBuilderAddOutput(builder, *part);
  tf.OpDefinitionBuilderSetIsStateful(builder, op->takes_tables);
  tf.OpDefinitionBuilderSetShapeInferenceFunction(builder, tf.ShapeInferenceContextSetUnknownShape);
  tf.RegisterOpDefinition(builder, status);
}

static void add_kernel(int op, const Kernels *kernels, TF_Status *status) {
  CreateKernel create = OPS[op].takes_tables ? create_with_tables : create_without;
  TF_KernelBuilder *builder = tf.NewKernelBuilder(OPS[op].name, "CPU", create, kernels->compute[op], free);
  tf.KernelBuilder_TypeConstraint(builder, "T", kernels->type, status);
  if (tf.GetCode(status) == TF_OK) tf.RegisterKernelBuilder(OPS[op].name, builder, status);
}

static bool find(void *library, const char *name, void *function) {
  void *address = dlsym(library, name);
  memcpy(function, &address, sizeof address);
  return address != NULL;
}

// Changes whenever the plan or the ops do, so that a stale build in a checkout is noticed.
EXPORTED int graphfix_interface_version(void) { return 2; }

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
