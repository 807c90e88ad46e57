#pragma once

#include "trace/trace.h"

namespace lazuli::runtime {

// A trace as a row of shorter ones, each of which is like a step of its own.
struct Pieces {
  // What equal pieces have in common.
  struct Form {
    trace::Trace trace;         // The first of them.
    std::vector<bool> varying;  // Its params that vary, or in which they differ.
    Words key;                  // Of both.
  };
  struct Piece {
    int form;
    int first_node, first_param;
    std::vector<int> slots;  // The whole trace's, for each of its own.
    Words params;
  };
  std::vector<Form> forms;
  std::vector<Piece> pieces;
};

// For the CPU back end. `varying` is as for lower::lower.
Pieces cut_into_pieces(const trace::Trace& trace, const std::vector<bool>& varying);

}  // namespace lazuli::runtime
