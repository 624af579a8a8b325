#include "ids.h"

#include <inttypes.h>
#include <string.h>

enum { MOST_DIGIT_BITS = 11 };

bool read_ids(Call *call, TF_Tensor *const *tensors, int tensor_count, int64_t table_rows, Ids *ids) {
  *ids = (Ids){0};
  for (int i = 0; i < tensor_count; i++) ids->count += tf.TensorElementCount(tensors[i]);
  ids->occurrences = allocate(call, ids->count, sizeof(Occurrence));
  ids->spare = allocate(call, ids->count, sizeof(Occurrence));
  ids->rows = allocate(call, ids->count, sizeof(int64_t));
  ids->starts = allocate(call, ids->count + 1, sizeof(int64_t));
  if (has_failed(call)) return false;

  int64_t position = 0;
  for (int i = 0; i < tensor_count; i++) {
    TF_DataType type = tf.TensorType(tensors[i]);
    if (type != TF_INT32 && type != TF_INT64) return refuse(call, "graphfix: ids must be int32 or int64");
    const void *data = tf.TensorData(tensors[i]);
    int64_t count = tf.TensorElementCount(tensors[i]);
    for (int64_t k = 0; k < count; k++, position++) {
      int64_t row = type == TF_INT32 ? ((const int32_t *)data)[k] : ((const int64_t *)data)[k];
      if (row < 0 || row >= table_rows) {
        return refuse(call, "indices[%" PRId64 "] = %" PRId64 " is not in [0, %" PRId64 ")", k, row, table_rows);
      }
      ids->occurrences[position] = (Occurrence){row, position};
    }
  }
  return true;
}

// One round of a radix sort. It keeps equal digits in their order.
static void sort_by_digit(Ids *ids, int shift, int bits) {
  const Occurrence *from = ids->occurrences;
  Occurrence *to = ids->spare;
  int64_t places[1 << MOST_DIGIT_BITS], count = ids->count, mask = (1 << bits) - 1;
  memset(places, 0, sizeof(int64_t) << bits);
  for (int64_t i = 0; i < count; i++) places[from[i].row >> shift & mask]++;
  int64_t total = 0;
  for (int64_t digit = 0; digit <= mask; digit++) {
    int64_t own = places[digit];
    places[digit] = total;
    total += own;
  }
  for (int64_t i = 0; i < count; i++) to[places[from[i].row >> shift & mask]++] = from[i];
  ids->spare = ids->occurrences;
  ids->occurrences = to;
}

void group_ids(Ids *ids, int64_t table_rows) {
  int row_bits = table_rows > 1 ? 64 - __builtin_clzll((uint64_t)table_rows - 1) : 1;
  int rounds = (row_bits + MOST_DIGIT_BITS - 1) / MOST_DIGIT_BITS;
  int digit_bits = (row_bits + rounds - 1) / rounds;
  for (int round = 0; round < rounds && ids->count > 1; round++) sort_by_digit(ids, round * digit_bits, digit_bits);

  // Each id is written, and kept only if it is new. A branch would be mispredicted about every other time.
  int64_t kept = 0, previous = -1;
  for (int64_t i = 0; i < ids->count; i++) {
    int64_t row = ids->occurrences[i].row;
    ids->rows[kept] = row;
    ids->starts[kept] = i;
    kept += row != previous;
    previous = row;
  }
  ids->row_count = kept;
  ids->starts[kept] = ids->count;
}

void list_ids(Ids *ids) {
  for (int64_t i = 0; i < ids->count; i++) {
    ids->rows[i] = ids->occurrences[i].row;
    ids->starts[i] = i;
  }
  ids->row_count = ids->starts[ids->count] = ids->count;
}

int64_t rows_before(const Ids *ids, int64_t row) {
  int64_t low = 0, high = ids->row_count;
  while (low < high) {
    int64_t middle = low + (high - low) / 2;
    if (ids->rows[middle] < row) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}
