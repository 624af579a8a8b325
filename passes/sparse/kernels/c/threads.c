// TensorFlow's C API gives no access to its thread pool, so each call starts its own threads. None outlives the call,
// which also keeps a fork safe.
#include "threads.h"

#include <pthread.h>
#include <stdatomic.h>

#if defined(__SSE__)
#include <xmmintrin.h>
#endif

// Starting and joining a thread takes about as long as the work on this many elements.
enum { ELEMENTS_FOR_A_WORKER = 1 << 16 };

typedef struct {
  RunTask run;
  void *shared;
  int64_t task_count;
  _Atomic int64_t next_task;
  _Atomic int next_worker;
} Queue;

// TensorFlow's kernels treat subnormal numbers as 0. Adam's moments decay into them, where arithmetic is very slow.
#if defined(__SSE__)
static const uint64_t FLUSH_SUBNORMALS = 0x8040;
static uint64_t floating_point_mode(void) { return _mm_getcsr(); }
static void set_floating_point_mode(uint64_t mode) { _mm_setcsr((unsigned)mode); }
#elif defined(__aarch64__)
static const uint64_t FLUSH_SUBNORMALS = 1 << 24;
static uint64_t floating_point_mode(void) {
  uint64_t mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
static void set_floating_point_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#else
static const uint64_t FLUSH_SUBNORMALS = 0;
static uint64_t floating_point_mode(void) { return 0; }
static void set_floating_point_mode(uint64_t mode) { (void)mode; }
#endif

static void *work(void *argument) {
  Queue *queue = argument;
  int worker = atomic_fetch_add(&queue->next_worker, 1);
  uint64_t mode = floating_point_mode();
  set_floating_point_mode(mode | FLUSH_SUBNORMALS);
  for (int64_t task; (task = atomic_fetch_add(&queue->next_task, 1)) < queue->task_count;) {
    queue->run(queue->shared, task, worker);
  }
  set_floating_point_mode(mode);
  return NULL;
}

int workers_for(int64_t elements, int threads) {
  int64_t workers = elements / ELEMENTS_FOR_A_WORKER;
  if (workers > threads) workers = threads;
  if (workers > MOST_WORKERS) workers = MOST_WORKERS;
  return workers < 1 ? 1 : (int)workers;
}

void run_tasks(RunTask run, void *shared, int64_t task_count, int workers) {
  Queue queue = {.run = run, .shared = shared, .task_count = task_count};
  pthread_t helpers[MOST_WORKERS];
  int started = 0;
  while (started + 1 < workers && started + 1 < task_count) {
    if (pthread_create(&helpers[started], NULL, work, &queue)) break;
    started++;
  }
  work(&queue);
  while (started) pthread_join(helpers[--started], NULL);
}
