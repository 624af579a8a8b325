#include "program.h"

#define AS_NAME(name, operands) #name " "
const char OPCODE_NAMES[] = OPCODES(AS_NAME);

#define AS_OPERAND_COUNT(name, operands) operands,
static const int OPERAND_COUNTS[] = {OPCODES(AS_OPERAND_COUNT)};

typedef enum { EMPTY, NARROW, WIDE, EITHER } Holds;

static Holds needed_by(const Instruction *instruction) {
  if (instruction->opcode == SPREAD) return NARROW;
  if (instruction->opcode == ROW_SUM || instruction->opcode == ROW_MAXIMUM) return WIDE;
  return instruction->is_wide ? WIDE : NARROW;
}

static bool is_register(int64_t number) { return number >= 0 && number < MOST_REGISTERS; }

bool check_program(Program *program) {
  Holds holds[MOST_REGISTERS] = {EMPTY};
  program->register_count = program->scalar_count = 0;
  for (int64_t at = 0; at < program->length; at++) {
    const Instruction *instruction = &program->instructions[at];
    int64_t opcode = instruction->opcode, result = instruction->result;
    int64_t operands[] = {instruction->a, instruction->b, instruction->c};
    if (opcode < 0 || opcode >= OPCODE_COUNT || instruction->index < 0) return false;
    if (!is_register(result) || !is_register(operands[0]) || !is_register(operands[1]) || !is_register(operands[2])) {
      return false;
    }
    bool has_result = opcode != STORE && opcode != ACCUMULATE;
    for (int i = 0; i < OPERAND_COUNTS[opcode]; i++) {
      Holds held = holds[operands[i]];
      if (held != EITHER && held != needed_by(instruction)) return false;
      if (has_result && operands[i] == result) return false;
    }
    if (!has_result) continue;
    if (holds[result] == EITHER || (opcode == SCALAR && program->scalar_count++ != at)) return false;
    bool is_reduction = opcode == ROW_SUM || opcode == ROW_MAXIMUM;
    if ((opcode == SPREAD && !instruction->is_wide) || (is_reduction && instruction->is_wide)) return false;
    holds[result] = opcode == SCALAR ? EITHER : instruction->is_wide ? WIDE : NARROW;
    if (result >= program->register_count) program->register_count = result + 1;
  }
  return true;
}
