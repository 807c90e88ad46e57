// What a plan's calls do in a package, where there is no ATen. Tensors are dense and row-major.
#pragma once

#include "executor/team.h"
#include "package/format.h"

namespace lazuli::package {

struct RoutineCall {
  const Words& sizes;
  std::span<char* const> operands, results;
  executor::Crew& crew;
  int threads;

  // Calls `work(begin, end)` on stretches of the rows, each of which has so many elements.
  void for_rows(int64_t rows, int64_t elements, const auto& work) const {
    // Waking a thread takes about as long as sorting or transforming so many.
    constexpr int64_t kElementsWorthAThread = 4096;
    const auto parts = static_cast<int>(
        std::clamp<int64_t>(std::min(rows, rows * elements / kElementsWorthAThread), 1, threads));
    executor::Team::gather(crew, parts, [&](executor::Team& team) {
      team.run(parts, parts,
               [&](int64_t i, int /*thread*/) { work(rows * i / parts, rows * (i + 1) / parts); });
    });
  }
};

// sort.cpp: the positions of each row's least integers, in stable order.
// Sizes: the rows, their length, how many positions are wanted, and the bytes of a key.
void argsort(const RoutineCall& call);

// fourier.cpp: the unscaled transform of each row. Complex numbers are pairs of floats, and the
// spectrum of a real row is its first half.
// Sizes: the rows, their points, the bytes of a float, and a Transform.
enum class Transform : uint8_t { Forward, Inverse, FromReal, ToReal };
void fourier(const RoutineCall& call);

}  // namespace lazuli::package
