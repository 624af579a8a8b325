// Runs a program on one block of rows. It is compiled once for each floating type, which is called `Real` here.
//
// Every number is computed in the same way whichever block, thread or instruction set it falls to.
#pragma once

#include <string.h>
#include <tgmath.h>

#include "request.h"

// The loader picks the best of these versions for the processor. On Arm, the baseline has vector instructions already.
#if defined(__x86_64__) && defined(__GLIBC__) && __has_attribute(target_clones)
#define FOR_EACH_INSTRUCTION_SET __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define FOR_EACH_INSTRUCTION_SET
#endif

// A helper must become part of its caller to use the caller's instruction set.
#define INLINE static inline __attribute__((always_inline))

enum { CACHE_LINE = 64, LINE_ELEMENTS = CACHE_LINE / sizeof(Real), LANES = 16 };

typedef struct {
  int64_t count;
  const int64_t *rows;  // NULL if they are the consecutive rows from `first_row` on
  int64_t first_row;
  int64_t first_touched, touched_count;  // those of the table's grouped ids that fall in this block
  const double *const *entries;          // for a catch-up: each row's entry in the history
  double *totals;
} Block;

typedef struct {
  const Program *program;
  Real *memory;
  int64_t register_length;
  const Real *values[MOST_REGISTERS];  // each register's own memory, or rows of a variable that need no copying
} Machine;

// A call of memcpy costs more than a short row does, so whole cache lines are moved as units.
INLINE void copy_row(Real *restrict to, const Real *restrict from, int64_t width) {
  int64_t i = 0;
  for (; i + LINE_ELEMENTS <= width; i += LINE_ELEMENTS) memcpy(to + i, from + i, CACHE_LINE);
  for (; i < width; i++) to[i] = from[i];
}

INLINE void add_row(Real *restrict to, const Real *restrict from, int64_t width) {
  int64_t i = 0;
  for (; i + LINE_ELEMENTS <= width; i += LINE_ELEMENTS) {
    for (int k = 0; k < LINE_ELEMENTS; k++) to[i + k] += from[i + k];
  }
  for (; i < width; i++) to[i] += from[i];
}

INLINE void fill_row(Real *to, Real value, int64_t width) {
  int64_t i = 0;
  for (; i + LINE_ELEMENTS <= width; i += LINE_ELEMENTS) {
    for (int k = 0; k < LINE_ELEMENTS; k++) to[i + k] = value;
  }
  for (; i < width; i++) to[i] = value;
}

INLINE Real *row_of(const Matrix *matrix, int64_t row) {
  return (Real *)matrix->data + (matrix->stride == 1 ? row * matrix->width : row);
}

INLINE void read_row(Real *to, const Matrix *matrix, int64_t row) {
  const Real *from = row_of(matrix, row);
  if (matrix->stride == 1) {
    copy_row(to, from, matrix->width);
  } else {
    for (int64_t i = 0; i < matrix->width; i++) to[i] = from[i * matrix->stride];
  }
}

INLINE void write_row(const Matrix *matrix, int64_t row, const Real *from) {
  Real *to = row_of(matrix, row);
  if (matrix->stride == 1) {
    copy_row(to, from, matrix->width);
  } else {
    for (int64_t i = 0; i < matrix->width; i++) to[i * matrix->stride] = from[i];
  }
}

INLINE int64_t row_in(const Block *block, int64_t i) { return block->rows ? block->rows[i] : block->first_row + i; }

INLINE Real maximum(Real a, Real b) { return a > b || isnan(a) ? a : b; }

INLINE Real minimum(Real a, Real b) { return a < b || isnan(a) ? a : b; }

// The sums below are kept in a fixed number of lanes, which fixes their order and lets them use vector instructions.
INLINE double sum_of_products(const Real *a, const Real *b, int64_t count) {
  double lanes[LANES] = {0}, total = 0;
  int64_t i = 0;
  for (; i + LANES <= count; i += LANES) {
    for (int k = 0; k < LANES; k++) lanes[k] += (double)a[i + k] * (double)b[i + k];
  }
  for (; i < count; i++) total += (double)a[i] * (double)b[i];
  for (int k = 0; k < LANES / 2; k++) lanes[k] += lanes[k + LANES / 2];
  for (int k = 0; k < LANES / 4; k++) lanes[k] += lanes[k + LANES / 4];
  return total + ((lanes[0] + lanes[2]) + (lanes[1] + lanes[3]));
}

INLINE Real sum_of_row(const Real *row, int64_t width) {
  Real lanes[LANES] = {0}, total = 0;
  int64_t i = 0;
  for (; i + LANES <= width; i += LANES) {
    for (int k = 0; k < LANES; k++) lanes[k] += row[i + k];
  }
  for (; i < width; i++) total += row[i];
  for (int k = 0; k < LANES / 2; k++) lanes[k] += lanes[k + LANES / 2];
  for (int k = 0; k < LANES / 4; k++) lanes[k] += lanes[k + LANES / 4];
  return total + ((lanes[0] + lanes[2]) + (lanes[1] + lanes[3]));
}

INLINE Real maximum_of_row(const Real *row, int64_t width) {
  Real largest = row[0];
  for (int64_t i = 1; i < width; i++) largest = maximum(largest, row[i]);
  return largest;
}

INLINE const Real *load_rows(Real *own, const Matrix *variable, const Block *block) {
  if (!block->rows && variable->stride == 1) return row_of(variable, block->first_row);
  for (int64_t i = 0; i < block->count; i++) read_row(own + i * variable->width, variable, row_in(block, i));
  return own;
}

INLINE void store_rows(const Matrix *variable, const Real *from, const Block *block) {
  int64_t width = variable->width;
  if (!block->rows && variable->stride == 1) {
    memmove(row_of(variable, block->first_row), from, (size_t)(block->count * width) * sizeof(Real));
    return;
  }
  for (int64_t i = 0; i < block->count; i++) write_row(variable, row_in(block, i), from + i * width);
}

// A row's gradients are added in the order in which the batch has them, as TensorFlow adds them.
INLINE const Real *load_gradient(Real *own, const Matrix *gradient, const Real *idle, const Ids *ids,
                                 const Block *block) {
  if (!block->touched_count) return idle;
  int64_t width = gradient->width;
  if (block->touched_count < block->count) copy_row(own, idle, block->count * width);
  for (int64_t i = 0; i < block->touched_count; i++) {
    int64_t touched = block->first_touched + i, start = ids->starts[touched];
    Real *sum = own + (block->rows ? i : ids->rows[touched] - block->first_row) * width;
    copy_row(sum, row_of(gradient, ids->occurrences[start].position), width);
    for (int64_t k = start + 1; k < ids->starts[touched + 1]; k++) {
      add_row(sum, row_of(gradient, ids->occurrences[k].position), width);
    }
  }
  return own;
}

// Makes the machine ready to run a program. That is kept from one block to the next, as the scalars are the same.
static void load_program(Machine *machine, const Program *program, const Real *scalars) {
  if (machine->program == program) return;
  machine->program = program;
  for (int64_t at = 0; at < program->scalar_count; at++) {
    const Instruction *instruction = &program->instructions[at];
    Real *own = machine->memory + instruction->result * machine->register_length;
    fill_row(own, scalars[instruction->index], machine->register_length);
    machine->values[instruction->result] = own;
  }
}

#define ELEMENTWISE(expression)                                                                                        \
  for (int64_t i = 0; i < count; i++) result[i] = (expression);                                                        \
  break

INLINE void compute(int64_t opcode, Real *restrict result, const Real *restrict a, const Real *restrict b,
                    const Real *restrict c, int64_t count) {
  switch (opcode) {
    case COPY: ELEMENTWISE(a[i]);
    case ABS: ELEMENTWISE(fabs(a[i]));
    case SQRT: ELEMENTWISE(sqrt(a[i]));
    case EXP: ELEMENTWISE(exp(a[i]));
    case LOG: ELEMENTWISE(log(a[i]));
    case TANH: ELEMENTWISE(tanh(a[i]));
    case ADD: ELEMENTWISE(a[i] + b[i]);
    case SUBTRACT: ELEMENTWISE(a[i] - b[i]);
    case MULTIPLY: ELEMENTWISE(a[i] * b[i]);
    case DIVIDE: ELEMENTWISE(a[i] / b[i]);
    case POWER: ELEMENTWISE(pow(a[i], b[i]));
    case MAXIMUM: ELEMENTWISE(maximum(a[i], b[i]));
    case MINIMUM: ELEMENTWISE(minimum(a[i], b[i]));
    case LESS: ELEMENTWISE(a[i] < b[i] ? (Real)1 : (Real)0);
    case LESS_EQUAL: ELEMENTWISE(a[i] <= b[i] ? (Real)1 : (Real)0);
    case EQUAL: ELEMENTWISE(a[i] == b[i] ? (Real)1 : (Real)0);
    case SELECT:
      for (int64_t i = 0; i < count; i++) {
        Real chosen = b[i], other = c[i];  // with both loaded, the choice needs no branch
        result[i] = a[i] != 0 ? chosen : other;
      }
      break;
    default:
      break;
  }
}

FOR_EACH_INSTRUCTION_SET static void run_program(Machine *machine, const Table *table, const Block *block) {
  const Program *program = machine->program;
  const Real **values = machine->values;
  const int64_t rows = block->count, row_width = table->width;
  for (int64_t at = program->scalar_count; at < program->length; at++) {
    const Instruction *instruction = &program->instructions[at];
    const int64_t index = instruction->index, width = instruction->is_wide ? row_width : 1;
    const Real *a = values[instruction->a], *b = values[instruction->b], *c = values[instruction->c];
    Real *own = machine->memory + instruction->result * machine->register_length;
    const Real *result = own;
    switch (instruction->opcode) {
      case STORE:
        store_rows(&table->variables[index], a, block);
        continue;
      case ACCUMULATE:
        block->totals[index] += sum_of_products(a, b, rows * width);
        continue;
      case VARIABLE:
        result = load_rows(own, &table->variables[index], block);
        break;
      case GRADIENT:
        result = load_gradient(own, &table->gradients[index], a, &table->ids, block);
        break;
      case HISTORY:
        for (int64_t row = 0; row < rows; row++) fill_row(own + row * width, (Real)block->entries[row][index], width);
        break;
      case SPREAD:
        for (int64_t row = 0; row < rows; row++) fill_row(own + row * width, a[row], width);
        break;
      case ROW_SUM:
        for (int64_t row = 0; row < rows; row++) own[row] = sum_of_row(a + row * row_width, row_width);
        break;
      case ROW_MAXIMUM:
        for (int64_t row = 0; row < rows; row++) own[row] = maximum_of_row(a + row * row_width, row_width);
        break;
      default:
        compute(instruction->opcode, own, a, b, c, rows * width);
    }
    values[instruction->result] = result;
  }
}
