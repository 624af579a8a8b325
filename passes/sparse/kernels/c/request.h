// What one op is asked to do, read from its inputs and checked. Nothing is written before all of it has been.
//
// Every op on tables takes these inputs, in this order:
//
//   variables  for each table: its variables, and then its stamps if its idle rows are deferred
//   ids        for each table: its tensors of ids
//   gradients  for each table: its gradients, each with one row for each id
//   scalars    the numbers that the programs use
//   history    for each stamp, the coefficients that take a row from then to now
//   clock      first, the number of steps so far. Modulo the history's length, that is the stamp of a current row
//   plan       the programs, and which inputs belong to which table; see `read_plan`
#pragma once

#include "call.h"
#include "ids.h"
#include "program.h"

// A variable or a gradient, seen as a matrix.
typedef struct {
  TF_Tensor *tensor;
  void *data;
  int64_t width;
  int64_t stride;  // from one number of a row to the next. Unless it is 1, a "row" is a column of the tensor
} Matrix;

// Weights together with their optimizer's slots.
typedef struct {
  int64_t rows;
  int64_t width;  // of its widest variable. Each of the others is as wide, or has one number for each row
  int64_t block_rows;
  bool is_by_columns;  // its variables are matrices, and an id names a column
  int variable_count, gradient_count, id_tensor_count;
  Matrix *variables, *gradients;
  TF_Tensor **id_tensors;
  int64_t *id_counts;
  const int64_t *looked_up;  // for each tensor of ids: the variable from which a lookup takes its rows
  Ids ids;
  const Program *update;    // NULL if the op only reads or flushes
  const Program *catch_up;  // NULL if no row is deferred
  uint64_t movers;          // a bit for each variable. A row in which all of these are zero needs no catching up
  float *stamps;
  int first_id_tensor;  // among those of all tables
} Table;

typedef struct {
  Table *tables;
  int64_t table_count;
  int id_tensor_count;
  int64_t total_count;  // how many totals the programs accumulate for each table
  int64_t register_count, register_length;  // enough for every program and every block
  const void *scalars;
  int64_t scalar_count;
  const double *history;
  int64_t history_length, history_width;
  float now;  // the stamp of a current row
  int next_input;  // where the op's further inputs start
} Request;

enum { MOST_BLOCK_ROWS = 256 };

// Locks the variables too. The op has `further_inputs` after the common ones.
bool read_request(Call *call, const Attributes *attributes, TF_DataType type, int further_inputs, Request *request);
