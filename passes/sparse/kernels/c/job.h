// Cuts a request into tasks, and runs them. It is compiled once for each floating type.
//
// The cuts depend on the request alone, and totals are added in the order of the tasks. So the results are the same, to
// the bit, on any number of threads.
#pragma once

#include "machine.h"
#include "threads.h"

typedef struct {
  const Table *table;
  int64_t start, stop;  // a range of the table's rows, or of its grouped ids
  double *totals;
} Task;

typedef struct {
  Machine updating, catching_up;
} Worker;

typedef struct Job Job;
typedef void (*DoTask)(const Job *job, const Task *task, Worker *worker);

typedef enum { TOUCHED_ROWS, ALL_ROWS } Extent;

struct Job {
  Request request;
  Extent extent;
  int64_t first_row, last_row;  // with ALL_ROWS, the range of each table to work on
  DoTask do_task;
  Real **results;  // for a lookup, one for each tensor of ids
  Task *tasks;
  int64_t task_count;
  Worker *workers;
  int worker_count;
};

enum { TOUCHED_ELEMENTS_IN_A_TASK = 1 << 13, ELEMENTS_IN_A_TASK = 1 << 17, COST_OF_A_TOUCHED_ROW = 32 };

static int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

static int64_t rows_in_a_task(const Job *job, const Table *table) {
  int64_t elements = job->extent == ALL_ROWS ? ELEMENTS_IN_A_TASK : TOUCHED_ELEMENTS_IN_A_TASK;
  return table->block_rows * (elements / (table->block_rows * table->width) + 1);
}

static void group_ids_of_table(void *shared, int64_t index, int worker) {
  (void)worker;
  Table *table = &((Job *)shared)->request.tables[index];
  if (table->update || table->catch_up) {
    group_ids(&table->ids, table->rows);
  } else {
    list_ids(&table->ids);
  }
}

static void run_one_task(void *shared, int64_t index, int worker) {
  const Job *job = shared;
  job->do_task(job, &job->tasks[index], &job->workers[worker]);
}

// With `tasks` NULL, this only counts them.
static int64_t cut_into_tasks(const Job *job, Task *tasks) {
  int64_t count = 0;
  for (int64_t i = 0; i < job->request.table_count; i++) {
    const Table *table = &job->request.tables[i];
    int64_t first = job->extent == ALL_ROWS ? job->first_row : 0, step = rows_in_a_task(job, table);
    int64_t last = job->extent == ALL_ROWS ? smaller(job->last_row, table->rows) : table->ids.row_count;
    for (int64_t start = first; start < last; start += step, count++) {
      if (tasks) tasks[count] = (Task){table, start, smaller(start + step, last), NULL};
    }
  }
  return count;
}

static bool hire_workers(Call *call, Job *job, int threads) {
  const Request *request = &job->request;
  int64_t elements = 0;
  for (int64_t i = 0; i < job->task_count; i++) {
    const Task *task = &job->tasks[i];
    int64_t cost_of_a_row = task->table->width + (job->extent == ALL_ROWS ? 0 : COST_OF_A_TOUCHED_ROW);
    elements += (task->stop - task->start) * cost_of_a_row;
  }
  job->worker_count = workers_for(elements, threads);
  job->workers = allocate(call, job->worker_count, sizeof(Worker));
  int64_t length = (request->register_length / LINE_ELEMENTS + 1) * LINE_ELEMENTS;
  for (int i = 0; i < job->worker_count && !has_failed(call); i++) {
    Machine *machines[] = {&job->workers[i].updating, &job->workers[i].catching_up};
    for (int k = 0; k < 2; k++) {
      Real *memory = allocate(call, request->register_count * length, sizeof(Real));
      *machines[k] = (Machine){.memory = memory, .register_length = length};
    }
  }
  return !has_failed(call);
}

// Does all that can fail, so that `run_job` cannot stop with some rows written and others not.
static bool prepare_job(Call *call, Job *job, int threads) {
  const Request *request = &job->request;
  int64_t id_count = 0;
  for (int64_t i = 0; i < request->table_count; i++) id_count += request->tables[i].ids.count;
  run_tasks(group_ids_of_table, job, request->table_count, workers_for(8 * id_count, threads));

  job->task_count = cut_into_tasks(job, NULL);
  job->tasks = allocate(call, job->task_count, sizeof(Task));
  int64_t stride = request->total_count ? request->total_count + CACHE_LINE / (int64_t)sizeof(double) : 0;
  double *totals = allocate(call, job->task_count * stride, sizeof(double));
  if (has_failed(call)) return false;
  cut_into_tasks(job, job->tasks);
  memset(totals, 0, (size_t)(job->task_count * stride) * sizeof(double));
  for (int64_t i = 0; i < job->task_count; i++) job->tasks[i].totals = totals + i * stride;
  return hire_workers(call, job, threads);
}

static void run_job(Job *job) { run_tasks(run_one_task, job, job->task_count, job->worker_count); }

// Runs a job whose op has one result: for each table, the totals that its update accumulates.
static void run_job_with_totals(Call *call, Job *job, int threads) {
  const Request *request = &job->request;
  int64_t shape[] = {request->table_count, request->total_count};
  double *totals = output(call, 0, TF_DOUBLE, sizeof(double), shape, 2);
  if (has_failed(call) || !prepare_job(call, job, threads)) return;
  run_job(job);
  for (int64_t i = 0; i < request->table_count * request->total_count; i++) totals[i] = 0;
  for (int64_t i = 0; i < job->task_count; i++) {
    const Task *task = &job->tasks[i];
    int64_t first = (task->table - request->tables) * request->total_count;
    for (int64_t k = 0; k < request->total_count; k++) totals[first + k] += task->totals[k];
  }
}
