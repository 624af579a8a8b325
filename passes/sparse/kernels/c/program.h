// The bytecode in which an optimizer's arithmetic, and the catching up of idle rows, reach the kernels.
//
// A program works on a block of rows at a time. A register is *wide* if it holds whole rows, and *narrow* if it holds
// one number for each row. Truth values are 0 and 1.
#pragma once

#include <stdbool.h>
#include <stdint.h>

// Each entry has the name, and how many of the operands `a`, `b` and `c` are registers that it reads.
#define OPCODES(F)                                                                                                     \
  F(SCALAR, 0)     /* scalar number `index`, in every place. These come first, and run once for many blocks */         \
  F(VARIABLE, 0)   /* the rows of variable `index` */                                                                  \
  F(GRADIENT, 1)   /* gradient `index`, with repeated ids summed; `a` in the rows that no id names */                  \
  F(HISTORY, 0)    /* column `index` of each row's entry in the history */                                             \
  F(STORE, 1)      /* writes `a` to the rows of variable `index` */                                                    \
  F(ACCUMULATE, 2) /* adds the sum of `a * b`, in double precision, to total number `index` */                         \
  F(SPREAD, 1)     /* narrow to wide */                                                                                \
  F(ROW_SUM, 1)    /* wide to narrow */                                                                                \
  F(ROW_MAXIMUM, 1)                                                                                                    \
  F(COPY, 1)                                                                                                           \
  F(ABS, 1)                                                                                                            \
  F(SQRT, 1)                                                                                                           \
  F(EXP, 1)                                                                                                            \
  F(LOG, 1)                                                                                                            \
  F(TANH, 1)                                                                                                           \
  F(ADD, 2)                                                                                                            \
  F(SUBTRACT, 2)                                                                                                       \
  F(MULTIPLY, 2)                                                                                                       \
  F(DIVIDE, 2)                                                                                                         \
  F(POWER, 2)                                                                                                          \
  F(MAXIMUM, 2) /* NaN if either is */                                                                                 \
  F(MINIMUM, 2)                                                                                                        \
  F(LESS, 2)                                                                                                           \
  F(LESS_EQUAL, 2)                                                                                                     \
  F(EQUAL, 2)                                                                                                          \
  F(SELECT, 3) /* `b` where `a` is not 0, and elsewhere `c` */

enum {
#define AS_CONSTANT(name, operands) name,
  OPCODES(AS_CONSTANT)
#undef AS_CONSTANT
  OPCODE_COUNT
};

typedef struct {
  int64_t opcode;
  int64_t is_wide;  // of the result; for STORE and ACCUMULATE, of the operands
  int64_t result;
  int64_t a, b, c;
  int64_t index;
} Instruction;

enum { MOST_REGISTERS = 256 };

typedef struct {
  const Instruction *instructions;
  int64_t length;
  int64_t register_count;
  int64_t scalar_count;  // how many instructions at its start are SCALAR
} Program;

// Whether every instruction is known, and reads only registers that hold a value of the width that it needs.
// This also counts the registers and the scalars.
bool check_program(Program *program);

// The names of the opcodes in their order, with a space after each. The compiler in Python numbers them by this.
extern const char OPCODE_NAMES[];
