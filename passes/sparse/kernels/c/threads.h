// Shares independent tasks between threads.
#pragma once

#include <stdint.h>

enum { MOST_WORKERS = 256 };

// `worker` is below the number of workers, and no two tasks that run at once have the same.
typedef void (*RunTask)(void *shared, int64_t task, int worker);

// How many workers this many elements of work repay, given the most threads that may be used.
int workers_for(int64_t elements, int threads);

// Returns once every task has run. It cannot fail: if no thread starts, the caller does all the work.
void run_tasks(RunTask run, void *shared, int64_t task_count, int workers);
