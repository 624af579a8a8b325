// The part of TensorFlow's C API that the kernels use.
//
// Its functions are looked up at run time. So building needs neither TensorFlow's headers nor its library, and one
// binary serves every release.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct TF_KernelBuilder TF_KernelBuilder;
typedef struct TF_OpDefinitionBuilder TF_OpDefinitionBuilder;
typedef struct TF_OpKernelConstruction TF_OpKernelConstruction;
typedef struct TF_OpKernelContext TF_OpKernelContext;
typedef struct TF_ShapeInferenceContext TF_ShapeInferenceContext;
typedef struct TF_Status TF_Status;
typedef struct TF_Tensor TF_Tensor;
typedef struct TF_VariableInputLockHolder TF_VariableInputLockHolder;

typedef enum { TF_FLOAT = 1, TF_DOUBLE = 2, TF_INT32 = 3, TF_INT64 = 9, TF_BOOL = 10 } TF_DataType;
typedef enum { TF_OK = 0, TF_INVALID_ARGUMENT = 3, TF_RESOURCE_EXHAUSTED = 8 } TF_Code;

typedef void *(*CreateKernel)(TF_OpKernelConstruction *);
typedef void (*ComputeKernel)(void *, TF_OpKernelContext *);
typedef void (*DeleteKernel)(void *);
typedef void (*CopyTensor)(TF_OpKernelContext *, TF_Tensor *, TF_Tensor *);
typedef void (*InferShapes)(TF_ShapeInferenceContext *, TF_Status *);

// Each entry has the result, the name without its prefix "TF_", and the parameters.
#define TENSORFLOW_FUNCTIONS(F)                                                                                        \
  F(TF_Status *, NewStatus, void)                                                                                      \
  F(void, DeleteStatus, TF_Status *)                                                                                   \
  F(TF_Code, GetCode, const TF_Status *)                                                                               \
  F(void, SetStatus, TF_Status *, TF_Code, const char *)                                                               \
  F(void, DeleteTensor, TF_Tensor *)                                                                                   \
  F(int64_t, Dim, const TF_Tensor *, int)                                                                              \
  F(int, NumDims, const TF_Tensor *)                                                                                   \
  F(size_t, TensorByteSize, const TF_Tensor *)                                                                         \
  F(void *, TensorData, const TF_Tensor *)                                                                             \
  F(int64_t, TensorElementCount, const TF_Tensor *)                                                                    \
  F(TF_DataType, TensorType, const TF_Tensor *)                                                                        \
  F(int, NumInputs, TF_OpKernelContext *)                                                                              \
  F(int, NumOutputs, TF_OpKernelContext *)                                                                             \
  F(void, GetInput, TF_OpKernelContext *, int, TF_Tensor **, TF_Status *)                                              \
  F(TF_Tensor *, AllocateOutput, TF_OpKernelContext *, int, TF_DataType, const int64_t *, int, size_t, TF_Status *)    \
  F(void, OpKernelContext_Failure, TF_OpKernelContext *, TF_Status *)                                                  \
  F(void, GetInputTensorFromVariable, TF_OpKernelContext *, int, bool, bool, bool, CopyTensor, TF_Tensor **,           \
    TF_Status *)                                                                                                       \
  F(void, MaybeLockVariableInputMutexesInOrder, TF_OpKernelContext *, bool, bool, const int *, size_t, CopyTensor,     \
    TF_VariableInputLockHolder **, TF_Status *)                                                                        \
  F(void, ReleaseVariableInputLockHolder, TF_VariableInputLockHolder *)                                                \
  F(void, OpKernelConstruction_GetAttrInt32, TF_OpKernelConstruction *, const char *, int32_t *, TF_Status *)          \
  F(void, OpKernelConstruction_Failure, TF_OpKernelConstruction *, TF_Status *)                                        \
  F(TF_KernelBuilder *, NewKernelBuilder, const char *, const char *, CreateKernel, ComputeKernel, DeleteKernel)       \
  F(void, KernelBuilder_TypeConstraint, TF_KernelBuilder *, const char *, TF_DataType, TF_Status *)                    \
  F(void, RegisterKernelBuilder, const char *, TF_KernelBuilder *, TF_Status *)                                        \
  F(TF_OpDefinitionBuilder *, NewOpDefinitionBuilder, const char *)                                                    \
  F(void, OpDefinitionBuilderAddAttr, TF_OpDefinitionBuilder *, const char *)                                          \
  F(void, OpDefinitionBuilderAddInput, TF_OpDefinitionBuilder *, const char *)                                         \
  F(void, OpDefinitionBuilderAddOutput, TF_OpDefinitionBuilder *, const char *)                                        \
  F(void, OpDefinitionBuilderSetIsStateful, TF_OpDefinitionBuilder *, bool)                                            \
  F(void, OpDefinitionBuilderSetShapeInferenceFunction, TF_OpDefinitionBuilder *, InferShapes)                         \
  F(void, RegisterOpDefinition, TF_OpDefinitionBuilder *, TF_Status *)                                                 \
  F(void, ShapeInferenceContextSetUnknownShape, TF_ShapeInferenceContext *, TF_Status *)

typedef struct {
#define AS_FIELD(result, name, ...) result (*name)(__VA_ARGS__);
  TENSORFLOW_FUNCTIONS(AS_FIELD)
#undef AS_FIELD
} TensorFlowApi;

extern TensorFlowApi tf;
