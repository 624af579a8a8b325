// Sorts a batch's ids, so that each touched row is visited once, together with all the places where its id stands.
#pragma once

#include "call.h"

typedef struct {
  int64_t row;
  int64_t position;  // among all of the table's ids, flattened and joined
} Occurrence;

typedef struct {
  int64_t count;
  Occurrence *occurrences;  // once grouped: by row, and for each row by position
  Occurrence *spare;        // room for sorting
  int64_t row_count;
  int64_t *rows;
  int64_t *starts;  // the occurrences of rows[i] are those from starts[i] up to starts[i + 1]
} Ids;

// Reads tensors of int32 or int64 ids, and refuses any that is not a row of the table.
bool read_ids(Call *call, TF_Tensor *const *tensors, int tensor_count, int64_t table_rows, Ids *ids);

// Fills `rows` with the distinct ids in rising order.
void group_ids(Ids *ids, int64_t table_rows);

// Fills `rows` with the ids as they come, repeats included. That is enough to copy rows out.
void list_ids(Ids *ids);

// How many of the grouped rows lie before this one.
int64_t rows_before(const Ids *ids, int64_t row);
