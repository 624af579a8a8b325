// Sums the rows of repeated ids, for a step that measures a gradient before it applies it.
//
// Its inputs are a vector of ids and one row for each. Its results are the distinct ids in rising order, the place of
// each id among them, and their summed rows. It is compiled once for each floating type.
#pragma once

#include "job.h"

typedef struct {
  Ids ids;
  Matrix rows;
  Real *sums;
  int64_t rows_in_a_task;
} Merge;

FOR_EACH_INSTRUCTION_SET static void sum_rows(void *shared, int64_t task, int worker) {
  (void)worker;
  const Merge *merge = shared;
  int64_t start = task * merge->rows_in_a_task, count = smaller(merge->rows_in_a_task, merge->ids.row_count - start);
  Block block = {.count = count, .rows = merge->ids.rows + start, .first_touched = start, .touched_count = count};
  load_gradient(merge->sums + start * merge->rows.width, &merge->rows, NULL, &merge->ids, &block);
}

static void write_ids(Call *call, TF_DataType type, const Ids *ids) {
  void *distinct = output(call, 0, type, type == TF_INT32 ? sizeof(int32_t) : sizeof(int64_t), &ids->row_count, 1);
  int32_t *places = output(call, 1, TF_INT32, sizeof(int32_t), &ids->count, 1);
  for (int64_t i = 0; i < ids->row_count && !has_failed(call); i++) {
    if (type == TF_INT32) {
      ((int32_t *)distinct)[i] = (int32_t)ids->rows[i];
    } else {
      ((int64_t *)distinct)[i] = ids->rows[i];
    }
    for (int64_t k = ids->starts[i]; k < ids->starts[i + 1]; k++) places[ids->occurrences[k].position] = (int32_t)i;
  }
}

static void merge(Call *call, const Attributes *attributes) {
  Merge job = {.rows = {.width = 1, .stride = 1}};
  TF_Tensor *ids = any_input(call, 0), *rows = input(call, 1, REAL_TYPE);
  if (has_failed(call) || !read_ids(call, &ids, 1, INT64_MAX, &job.ids)) return;
  int rank = tf.NumDims(rows);
  if (!rank || tf.Dim(rows, 0) != job.ids.count || job.ids.count > INT32_MAX) {
    refuse(call, "graphfix: a merge takes one row for each id");
    return;
  }
  int64_t largest = 0;
  for (int64_t i = 0; i < job.ids.count; i++) {
    if (job.ids.occurrences[i].row > largest) largest = job.ids.occurrences[i].row;
  }
  group_ids(&job.ids, largest + 1);
  write_ids(call, tf.TensorType(ids), &job.ids);

  int64_t *shape = allocate(call, rank, sizeof(int64_t));
  if (!shape) return;
  for (int axis = 0; axis < rank; axis++) shape[axis] = axis ? tf.Dim(rows, axis) : job.ids.row_count;
  job.sums = output(call, 2, REAL_TYPE, sizeof(Real), shape, rank);
  int64_t elements = tf.TensorElementCount(rows);
  if (has_failed(call) || !elements) return;
  job.rows.data = tf.TensorData(rows);
  job.rows.width = elements / job.ids.count;
  job.rows_in_a_task = TOUCHED_ELEMENTS_IN_A_TASK / job.rows.width + 1;
  int64_t task_count = (job.ids.row_count - 1) / job.rows_in_a_task + 1;
  run_tasks(sum_rows, &job, task_count, workers_for(elements, attributes->threads));
}
