// The memory of one run, and the launches' entry points.
#pragma once

#include <bit>

#include "rt/run.h"
#include "rt/team.h"

namespace lazuli::rt {

// Kernels take addresses and counters alike as numbers.
inline char* as_pointer(int64_t address) { return std::bit_cast<char*>(address); }
inline int64_t as_number(const void* pointer) { return std::bit_cast<int64_t>(pointer); }

// What a thread has to itself.
struct Worker {
  char* scratch = nullptr;
  // Which group of which product the scratch memory holds, so that the next task can use it again.
  int64_t held_product = -1;
  int64_t held_group = -1;
  char padding[plan::kLine]{};  // Keeps the next thread's out of this cache line.
};

struct Frame {
  std::span<const Code> kernels;
  std::span<const Input> inputs;
  std::span<char* const> outputs;
  std::span<const int64_t> params;
  char* arena = nullptr;
  std::span<Worker> workers;
  std::span<const std::shared_ptr<char>> weights;  // Null where one has not been packed.
  char* spare = nullptr;  // For the panels of a product that packs them all first.
  int64_t products = 0;   // Run so far.
  int64_t band = 0;

  [[nodiscard]] int64_t resolve(const plan::Place& place) const {
    int64_t address = place.offset;
    for (const plan::Place::Move& move : place.moves)
      address += (move.param == plan::Place::Move::kBand ? band : params[move.param]) * move.bytes;
    switch (place.base) {
      case plan::Place::Arena: return address + as_number(arena);
      case plan::Place::Input: return address + as_number(inputs[place.index].data);
      case plan::Place::Output: return address + as_number(outputs[place.index]);
      case plan::Place::Params: return address + as_number(params.data());
      default: return address;
    }
  }
  [[nodiscard]] char* pointer(const plan::Place& place) const { return as_pointer(resolve(place)); }

  template <class Function>
  [[nodiscard]] Function kernel(int number) const {
    return reinterpret_cast<Function>(kernels[number].get());
  }
};

void run_sweep(const plan::Sweep& sweep, const Frame& frame, Team& team, int threads);
void run_product(const plan::Product& product, Frame& frame, Team& team, int threads);
void run_merged(std::span<const plan::Launch> launches, Frame& frame, Team& team);
void run_region(const plan::Region& region, const Frame& frame, Team& team, int threads);
// Packs every panel of every batch.
void pack_all(const plan::Packing& packing, char* to, const Frame& frame, Team& team, int threads);

}  // namespace lazuli::rt
