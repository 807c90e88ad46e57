#pragma once

#include <cstdint>

namespace lazuli::loops {

// Attention for few queries. The statement's nest counts those, and has an access for each operand:
// one that is absent is a counter. Along the last axis, queries share their keys and their range.
struct FewQueries {
  enum Operand : uint8_t {
    Key,
    Value,
    Slots,
    First,
    End,
    Query,
    Scale,
    Bias,
    Part,
    Sums,
    Peak,
    Total
  };
  int64_t keys = 0, stored = 0;  // The latter are the rows that slots pick from.
  int64_t width = 0, value_width = 0;
  int64_t key_step = 0, value_step = 0;  // In bytes, from row to row.
  int64_t parts = 1;                     // Of each range, with results of their own.
  int tile = 1;                          // The queries that read a key together.
};

}  // namespace lazuli::loops
