#include "request.h"

#include <math.h>

enum {
  BLOCK_ELEMENTS = MOST_BLOCK_ROWS,  // so that a program's registers stay in the first-level cache
  COMMON_SINGLE_INPUTS = 4,
  MOST_VARIABLES = 64,
  MOST_TOTALS = 1 << 12,
  MOST_STAMPS = 1 << 24,  // a float holds each of these exactly
  NO_PROGRAM = -1,
};

// Reads the plan and hands out the inputs. Once anything is amiss, the call has failed, and every number read is 0.
typedef struct {
  Call *call;
  TF_DataType type;
  const int64_t *next, *end;
  Program *programs;
  int64_t program_count;
  int next_variable, next_ids, next_gradient;
  int end_of_variables, end_of_ids, end_of_gradients;
} Reader;

static bool malformed(Reader *reader) { return refuse(reader->call, "graphfix: a kernel was given a malformed plan"); }

static bool misshapen(Reader *reader) {
  return refuse(reader->call, "graphfix: a variable or a gradient has another shape than the step was traced for");
}

static int64_t read_number(Reader *reader, int64_t least, int64_t most) {
  if (reader->next < reader->end && *reader->next >= least && *reader->next <= most) return *reader->next++;
  reader->next = reader->end;
  return malformed(reader);
}

static bool read_programs(Reader *reader, Request *request) {
  const int64_t fields = sizeof(Instruction) / sizeof(int64_t);
  reader->program_count = read_number(reader, 0, reader->end - reader->next);
  reader->programs = allocate(reader->call, reader->program_count, sizeof(Program));
  for (int64_t i = 0; i < reader->program_count && !has_failed(reader->call); i++) {
    Program *program = &reader->programs[i];
    program->length = read_number(reader, 0, (reader->end - reader->next - 1) / fields);
    program->instructions = (const Instruction *)reader->next;
    reader->next += program->length * fields;
    if (!check_program(program)) return malformed(reader);
    if (program->register_count > request->register_count) request->register_count = program->register_count;
  }
  return !has_failed(reader->call);
}

static const Program *read_choice_of_program(Reader *reader) {
  int64_t number = read_number(reader, NO_PROGRAM, reader->program_count - 1);
  return number == NO_PROGRAM || has_failed(reader->call) ? NULL : &reader->programs[number];
}

static bool read_variables(Reader *reader, Table *table) {
  table->variables = allocate(reader->call, table->variable_count, sizeof(Matrix));
  for (int i = 0; i < table->variable_count; i++) {
    TF_Tensor *tensor = variable(reader->call, reader->next_variable++, reader->type);
    if (!tensor) return false;
    if (!tf.NumDims(tensor) || !tf.TensorElementCount(tensor)) return misshapen(reader);
    if (table->is_by_columns && tf.NumDims(tensor) != 2) return misshapen(reader);
    int64_t rows = tf.Dim(tensor, table->is_by_columns), width = tf.TensorElementCount(tensor) / rows;
    if (i == 0) table->rows = rows;
    if (rows != table->rows) return misshapen(reader);
    table->variables[i] = (Matrix){tensor, tf.TensorData(tensor), width, table->is_by_columns ? rows : 1};
    if (table->variables[i].width > table->width) table->width = table->variables[i].width;
  }
  table->block_rows = table->width < BLOCK_ELEMENTS ? BLOCK_ELEMENTS / table->width : 1;
  if (!table->catch_up) return true;
  if (reader->next_variable == reader->end_of_variables) return malformed(reader);
  TF_Tensor *stamps = variable(reader->call, reader->next_variable++, TF_FLOAT);
  if (!stamps || tf.TensorElementCount(stamps) != table->rows) return misshapen(reader);
  table->stamps = tf.TensorData(stamps);
  return true;
}

static bool read_id_tensors(Reader *reader, Table *table) {
  table->looked_up = reader->next;
  table->id_tensors = allocate(reader->call, table->id_tensor_count, sizeof(TF_Tensor *));
  table->id_counts = allocate(reader->call, table->id_tensor_count, sizeof(int64_t));
  for (int i = 0; i < table->id_tensor_count; i++) {
    read_number(reader, 0, table->variable_count - 1);
    TF_Tensor *tensor = any_input(reader->call, reader->next_ids++);
    if (!tensor) return false;
    table->id_tensors[i] = tensor;
    table->id_counts[i] = tf.TensorElementCount(tensor);
  }
  return read_ids(reader->call, table->id_tensors, table->id_tensor_count, table->rows, &table->ids);
}

static bool read_gradients(Reader *reader, Table *table) {
  table->gradients = allocate(reader->call, table->gradient_count, sizeof(Matrix));
  for (int i = 0; i < table->gradient_count; i++) {
    int64_t width = read_number(reader, 0, 1) ? table->width : 1;
    TF_Tensor *tensor = input(reader->call, reader->next_gradient++, reader->type);
    if (!tensor) return false;
    int64_t elements = tf.TensorElementCount(tensor);
    if (elements % width || elements / width != table->ids.count) return misshapen(reader);
    table->gradients[i] = (Matrix){tensor, tf.TensorData(tensor), width, 1};
  }
  return !has_failed(reader->call);
}

// Whether all that the program names exists, and has the width that the program takes it for.
static bool fits(const Program *program, const Table *table, const Request *request, bool is_catch_up) {
  for (int64_t at = 0; program && at < program->length; at++) {
    const Instruction *instruction = &program->instructions[at];
    int64_t index = instruction->index, width = instruction->is_wide ? table->width : 1;
    switch (instruction->opcode) {
      case SCALAR:
        if (index >= request->scalar_count) return false;
        break;
      case VARIABLE:
      case STORE:
        if (index >= table->variable_count || table->variables[index].width != width) return false;
        break;
      case GRADIENT:
        if (is_catch_up || index >= table->gradient_count || table->gradients[index].width != width) return false;
        break;
      case HISTORY:
        if (!is_catch_up || index >= request->history_width) return false;
        break;
      case ACCUMULATE:
        if (is_catch_up || index >= request->total_count) return false;
        break;
      default:
        break;
    }
  }
  return true;
}

static bool read_table(Reader *reader, Request *request, Table *table) {
  *table = (Table){.first_id_tensor = reader->next_ids - reader->end_of_variables};
  table->update = read_choice_of_program(reader);
  table->catch_up = read_choice_of_program(reader);
  table->movers = (uint64_t)read_number(reader, 0, INT64_MAX);
  table->is_by_columns = read_number(reader, 0, 1);
  table->variable_count = (int)read_number(reader, 1, reader->end_of_variables - reader->next_variable);
  table->id_tensor_count = (int)read_number(reader, 0, reader->end_of_ids - reader->next_ids);
  table->gradient_count = (int)read_number(reader, 0, reader->end_of_gradients - reader->next_gradient);
  if (has_failed(reader->call) || table->variable_count > MOST_VARIABLES) return malformed(reader);
  if (table->catch_up && !request->history_length) return malformed(reader);
  if (!read_variables(reader, table) || !read_id_tensors(reader, table) || !read_gradients(reader, table)) return false;
  if (!fits(table->update, table, request, false) || !fits(table->catch_up, table, request, true)) {
    return misshapen(reader);
  }
  int64_t length = table->block_rows * table->width;
  if (length > request->register_length) request->register_length = length;
  return true;
}

// The plan is a list of integers:
//
//   the number of programs, and for each its length and the fields of its instructions;
//   the number of totals;
//   the number of tables, and for each:
//     its update and its catch-up, as numbers of programs or -1; its movers; 1 if it is by columns;
//     how many variables, tensors of ids and gradients it has;
//     for each tensor of ids the variable to look up; and for each gradient, 1 if it is wide.
static bool read_plan(Reader *reader, Request *request) {
  if (!read_programs(reader, request)) return false;
  request->total_count = read_number(reader, 0, MOST_TOTALS);
  request->table_count = read_number(reader, 0, reader->end_of_variables);
  request->tables = allocate(reader->call, request->table_count, sizeof(Table));
  if (!request->tables) return false;
  for (int64_t i = 0; i < request->table_count; i++) {
    if (!read_table(reader, request, &request->tables[i])) return false;
  }
  bool took_all = reader->next == reader->end && reader->next_variable == reader->end_of_variables &&
                  reader->next_ids == reader->end_of_ids && reader->next_gradient == reader->end_of_gradients;
  return took_all || malformed(reader);
}

static bool read_history(Reader *reader, TF_Tensor *history, TF_Tensor *clock, Request *request) {
  if (!tf.TensorElementCount(history)) return true;
  if (tf.NumDims(history) != 2 || tf.Dim(history, 0) > MOST_STAMPS || !tf.TensorElementCount(clock)) {
    return misshapen(reader);
  }
  double steps = *(const double *)tf.TensorData(clock);
  if (!(steps >= 0 && isfinite(steps))) return malformed(reader);
  request->history = tf.TensorData(history);
  request->history_length = tf.Dim(history, 0);
  request->history_width = tf.Dim(history, 1);
  request->now = (float)fmod(floor(steps), (double)request->history_length);
  return true;
}

bool read_request(Call *call, const Attributes *attributes, TF_DataType type, int further_inputs, Request *request) {
  int first_single = tf.NumInputs(call->context) - further_inputs - COMMON_SINGLE_INPUTS;
  Reader reader = {
      .call = call,
      .type = type,
      .next_ids = attributes->variable_count,
      .next_gradient = first_single - attributes->gradient_count,
      .end_of_variables = attributes->variable_count,
      .end_of_ids = first_single - attributes->gradient_count,
      .end_of_gradients = first_single,
  };
  TF_Tensor *scalars = input(call, first_single, type);
  TF_Tensor *history = input(call, first_single + 1, TF_DOUBLE);
  TF_Tensor *clock = input(call, first_single + 2, TF_DOUBLE);
  TF_Tensor *plan = input(call, first_single + 3, TF_INT64);
  if (has_failed(call)) return false;
  if (!tf.TensorElementCount(plan)) return malformed(&reader);

  *request = (Request){
      .id_tensor_count = reader.end_of_ids - reader.next_ids,
      .scalars = tf.TensorData(scalars),
      .scalar_count = tf.TensorElementCount(scalars),
      .next_input = first_single + COMMON_SINGLE_INPUTS,
  };
  reader.next = tf.TensorData(plan);
  reader.end = reader.next + tf.TensorElementCount(plan);
  return read_history(&reader, history, clock, request) && lock_variables(call, attributes->variable_count) &&
         read_plan(&reader, request);
}
