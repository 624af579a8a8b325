// The kernels on tables. They are compiled once for each floating type, with `Real` and `REAL_TYPE` defined.
#pragma once

#include "job.h"
#include "kernels.h"
#include "merge.h"

// ---- Catching up

INLINE void prefetch(const Real *start, int64_t count) {
  for (int64_t i = 0; i < count; i += LINE_ELEMENTS) __builtin_prefetch(start + i);
  __builtin_prefetch(start + count - 1);
}

// Touched rows lie scattered over the table, so those of the next block are asked for while this one is computed.
INLINE void prefetch_touched(const Table *table, int64_t start, int64_t stop) {
  for (int64_t i = start; i < stop; i++) {
    int64_t row = table->ids.rows[i];
    if (table->stamps) __builtin_prefetch(table->stamps + row);
    for (int k = 0; k < table->variable_count && !table->is_by_columns; k++) {
      prefetch(row_of(&table->variables[k], row), table->variables[k].width);
    }
  }
}

INLINE bool is_at_rest(const Table *table, int64_t row) {
  int moves = 0;
  for (int k = 0; k < table->variable_count; k++) {
    if (!(table->movers >> k & 1)) continue;
    const Real *values = row_of(&table->variables[k], row);
    int64_t width = table->variables[k].width, stride = table->variables[k].stride;
    if (stride == 1) {
      for (int64_t i = 0; i < width; i++) moves |= values[i] != 0;
    } else {
      for (int64_t i = 0; i < width; i++) moves |= values[i * stride] != 0;
    }
    if (moves) return false;
  }
  return true;
}

// Makes at most one block of rows current, in place. They are `rows`, or if that is NULL, those from `first_row` on.
FOR_EACH_INSTRUCTION_SET static void catch_up(const Request *request, const Table *table, Worker *worker,
                                              const int64_t *rows, int64_t first_row, int64_t count) {
  int64_t behind[MOST_BLOCK_ROWS];
  const double *entries[MOST_BLOCK_ROWS];
  Block block = {.rows = behind, .entries = entries};
  for (int64_t i = 0; i < count; i++) {
    int64_t row = rows ? rows[i] : first_row + i;
    float stamp = table->stamps[row];
    if (stamp == request->now) continue;
    table->stamps[row] = request->now;
    if (is_at_rest(table, row) || !(stamp >= 0 && stamp < (float)request->history_length)) continue;
    behind[block.count] = row;
    entries[block.count++] = request->history + (int64_t)stamp * request->history_width;
  }
  if (!block.count) return;
  load_program(&worker->catching_up, table->catch_up, request->scalars);
  run_program(&worker->catching_up, table, &block);
}

// Starts on the block of a task's touched rows that begins at `start`, and returns its length.
static int64_t begin_touched_block(const Job *job, const Task *task, Worker *worker, int64_t start) {
  const Table *table = task->table;
  int64_t stop = smaller(start + table->block_rows, task->stop);
  prefetch_touched(table, start == task->start ? start : stop, smaller(stop + table->block_rows, task->stop));
  if (table->catch_up) catch_up(&job->request, table, worker, table->ids.rows + start, 0, stop - start);
  return stop - start;
}

// ---- Lookup

// Copies each of some touched rows to every place in the results where its id stands.
FOR_EACH_INSTRUCTION_SET static void copy_out(const Job *job, const Table *table, int64_t start, int64_t stop) {
  const Ids *ids = &table->ids;
  for (int64_t i = ids->starts[start]; i < ids->starts[stop]; i++) {
    int64_t position = ids->occurrences[i].position;
    int tensor = 0;
    while (position >= table->id_counts[tensor]) position -= table->id_counts[tensor++];
    const Matrix *variable = &table->variables[table->looked_up[tensor]];
    Real *result = job->results[table->first_id_tensor + tensor];
    read_row(result + position * variable->width, variable, ids->occurrences[i].row);
  }
}

static void look_up_rows(const Job *job, const Task *task, Worker *worker) {
  for (int64_t start = task->start, count; start < task->stop; start += count) {
    count = begin_touched_block(job, task, worker, start);
    copy_out(job, task->table, start, start + count);
  }
}

// A result has the shape of its ids, and then that of a row.
static Real *allocate_result(Call *call, const Table *table, int tensor) {
  TF_Tensor *ids = table->id_tensors[tensor], *source = table->variables[table->looked_up[tensor]].tensor;
  int id_rank = tf.NumDims(ids), rank = id_rank + tf.NumDims(source) - 1;
  int64_t *shape = allocate(call, rank, sizeof(int64_t));
  if (!shape) return NULL;
  for (int axis = 0; axis < rank; axis++) {
    shape[axis] = axis < id_rank ? tf.Dim(ids, axis) : tf.Dim(source, axis - id_rank + !table->is_by_columns);
  }
  return output(call, table->first_id_tensor + tensor, REAL_TYPE, sizeof(Real), shape, rank);
}

// Catching a row up in place changes no logical value, so any reader may do it.
static void lookup(Call *call, const Attributes *attributes) {
  Job job = {.extent = TOUCHED_ROWS, .do_task = look_up_rows};
  if (!read_request(call, attributes, REAL_TYPE, 0, &job.request)) return;
  if (job.request.id_tensor_count != tf.NumOutputs(call->context)) {
    refuse(call, "graphfix: a lookup has one result for each tensor of ids");
    return;
  }
  job.results = allocate(call, job.request.id_tensor_count, sizeof(Real *));
  for (int64_t i = 0; i < job.request.table_count; i++) {
    const Table *table = &job.request.tables[i];
    for (int k = 0; k < table->id_tensor_count && !has_failed(call); k++) {
      job.results[table->first_id_tensor + k] = allocate_result(call, table, k);
    }
  }
  if (!has_failed(call) && prepare_job(call, &job, attributes->threads)) run_job(&job);
}

// ---- Updating the touched rows

static bool has_updates(Call *call, const Request *request) {
  for (int64_t i = 0; i < request->table_count; i++) {
    if (!request->tables[i].update) return refuse(call, "graphfix: a table was given no update");
  }
  return true;
}

static void update_rows(const Job *job, const Task *task, Worker *worker) {
  const Request *request = &job->request;
  const Table *table = task->table;
  float next_stamp = request->now + 1 < (float)request->history_length ? request->now + 1 : 0;
  load_program(&worker->updating, table->update, request->scalars);
  for (int64_t start = task->start, count; start < task->stop; start += count) {
    count = begin_touched_block(job, task, worker, start);
    const int64_t *rows = table->ids.rows + start;
    Block block = {.count = count, .rows = rows, .first_touched = start, .touched_count = count};
    block.totals = task->totals;
    run_program(&worker->updating, table, &block);
    for (int64_t i = 0; table->stamps && i < count; i++) table->stamps[rows[i]] = next_stamp;
  }
}

// Deferred rows get the next step's stamp. The caller then advances the history and the clock.
static void update(Call *call, const Attributes *attributes) {
  Job job = {.extent = TOUCHED_ROWS, .do_task = update_rows};
  if (read_request(call, attributes, REAL_TYPE, 0, &job.request) && has_updates(call, &job.request)) {
    run_job_with_totals(call, &job, attributes->threads);
  }
}

// ---- Updating every row in one pass

enum { BLOCKS_AHEAD = 2 };

static void sweep_rows(const Job *job, const Task *task, Worker *worker) {
  const Table *table = task->table;
  const Ids *ids = &table->ids;
  load_program(&worker->updating, table->update, job->request.scalars);
  int64_t touched = rows_before(ids, task->start);
  for (int64_t start = task->start; start < task->stop; start += table->block_rows) {
    int64_t stop = smaller(start + table->block_rows, task->stop);
    Block block = {.count = stop - start, .first_row = start, .first_touched = touched, .totals = task->totals};
    while (touched < ids->row_count && ids->rows[touched] < stop) touched++;
    block.touched_count = touched - block.first_touched;

    int64_t ahead = start + BLOCKS_AHEAD * table->block_rows;
    bool looks_ahead = !table->is_by_columns && ahead + table->block_rows <= table->rows;
    for (int k = 0; k < table->variable_count && looks_ahead; k++) {
      prefetch(row_of(&table->variables[k], ahead), table->block_rows * table->variables[k].width);
    }
    run_program(&worker->updating, table, &block);
  }
}

// Its further input says whether the idle rows need the step. If not, this only updates the touched ones.
static void sweep(Call *call, const Attributes *attributes) {
  Job job = {.extent = ALL_ROWS, .last_row = INT64_MAX, .do_task = sweep_rows};
  if (!read_request(call, attributes, REAL_TYPE, 1, &job.request) || !has_updates(call, &job.request)) return;
  TF_Tensor *is_needed = input(call, job.request.next_input, TF_BOOL);
  if (!is_needed || tf.TensorElementCount(is_needed) != 1 || job.request.history_length) {
    refuse(call, "graphfix: a sweep takes one truth value, and no history");
    return;
  }
  if (!*(const uint8_t *)tf.TensorData(is_needed)) {
    job.extent = TOUCHED_ROWS;
    job.do_task = update_rows;
  }
  run_job_with_totals(call, &job, attributes->threads);
}

// ---- Flush

static void flush_rows(const Job *job, const Task *task, Worker *worker) {
  const Table *table = task->table;
  for (int64_t start = task->start; table->catch_up && start < task->stop; start += table->block_rows) {
    catch_up(&job->request, table, worker, NULL, start, smaller(table->block_rows, task->stop - start));
  }
}

// Its further input holds the first row to flush and the one after the last, so that a long flush can be interrupted.
static void flush(Call *call, const Attributes *attributes) {
  Job job = {.extent = ALL_ROWS, .do_task = flush_rows};
  if (!read_request(call, attributes, REAL_TYPE, 1, &job.request)) return;
  TF_Tensor *range = input(call, job.request.next_input, TF_INT64);
  const int64_t *ends = range && tf.TensorElementCount(range) == 2 ? tf.TensorData(range) : NULL;
  if (!ends || ends[0] < 0) {
    refuse(call, "graphfix: a flush takes a range of rows");
    return;
  }
  job.first_row = ends[0];
  job.last_row = ends[1];
  if (prepare_job(call, &job, attributes->threads)) run_job(&job);
}

// ---- As TensorFlow calls them

#define DEFINE_COMPUTE(kernel)                                                                                         \
  static void compute_##kernel(void *attributes, TF_OpKernelContext *context) {                                        \
    Call call = begin_call(context);                                                                                   \
    kernel(&call, attributes);                                                                                         \
    end_call(&call);                                                                                                   \
  }

DEFINE_COMPUTE(lookup)
DEFINE_COMPUTE(update)
DEFINE_COMPUTE(sweep)
DEFINE_COMPUTE(flush)
DEFINE_COMPUTE(merge)

const Kernels KERNELS = {
    .type = REAL_TYPE,
    .compute = {[LOOKUP] = compute_lookup,
                [UPDATE] = compute_update,
                [SWEEP] = compute_sweep,
                [FLUSH] = compute_flush,
                [MERGE] = compute_merge},
};
