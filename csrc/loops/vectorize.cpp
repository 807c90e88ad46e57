// Estimates what a nest costs with vectors along each axis, and picks the cheapest.
#include "loops/tuning.h"

namespace lazuli::loops {
namespace {

// Rough cycles for one vector.
constexpr double kPlainAccess = 1;
constexpr double kTransposedAccess = 4;
constexpr double kAcrossLanes = 12;

bool moves_within_a_row(const Nest& nest, const Access& access) {
  for (int axis = 0; axis < nest.axes(); ++axis) {
    if (nest.roles[axis] == kReduced && access.strides[axis] != 0) return true;
  }
  return false;
}

// Work that is the same all along the reduced axes is done once for them.
double arithmetic_cost(const Nest& nest, double reduced) {
  double cycles = 0.5;
  Small<bool, 64> inner;
  for (const Instr& instr : nest.code) {
    bool varies = instr.access >= 0 && moves_within_a_row(nest, nest.accesses[instr.access]);
    for (const int operand : instr.operands) varies |= operand >= 0 && inner[operand];
    inner.push_back(varies && instr.kind != Instr::Reduce);
    if (instr.kind != Instr::Scalar) continue;
    const bool slow = instr.op == Op::Div || instr.op == Op::Rem || instr.op == Op::Sqrt;
    cycles += (is_math(instr.op) ? 10 : slow ? 4 : 0.3) / (varies ? 1 : reduced);
  }
  return cycles;
}

// A scatter's lanes must not hit one element. And unless they are neighbours, each is stored on its
// own anyway: a plain loop then does as well, and reads its operands in order.
bool may_run_along(const Nest& nest, int axis) {
  return std::ranges::none_of(nest.accesses, [&](const Access& access) {
    return access.written && access.indirect && access.strides[axis] != 1;
  });
}

// For one vector that lies along a scan: each lane waits for the one before it, or for a few steps.
double scan_cost(const Nest& nest, double lanes) {
  double cycles = 0;
  for (const Instr& instr : nest.code) {
    if (instr.kind == Instr::Scan) cycles += may_regroup(instr, nest.code) ? 6 : 2 * lanes;
  }
  return cycles;
}

}  // namespace

Vectorization vectorize(const Nest& nest, const Target& target) {
  const auto points = static_cast<double>(nest.points());
  const auto reduced = static_cast<double>(nest.extent_of(kReduced));
  const double arithmetic = arithmetic_cost(nest, reduced);
  Vectorization best{-1, points * (arithmetic + length(nest.accesses))};
  for (int axis = nest.axes() - 1; axis >= 0; --axis) {
    if (!may_run_along(nest, axis)) continue;
    const int64_t extent = nest.extents[axis];
    const auto lanes = static_cast<double>(std::min<int64_t>(extent, target.lanes()));
    double cycles = arithmetic + (nest.roles[axis] == kReduced ? scan_cost(nest, lanes) : 0);
    for (const Access& access : nest.accesses) {
      if (!access.is_memory()) continue;
      const int64_t stride = access.strides[axis];
      double cost = kPlainAccess;
      if (stride != 1 && (stride != 0 || access.indirect)) {
        const bool transposable = reduced == 1 && !access.indirect && contains(access.strides, 1);
        cost = transposable ? kTransposedAccess : lanes * (access.written ? 1.5 : 1);
        // An index often picks neighbours, whereas a stride puts each lane in a line of its own.
        if (access.indirect && stride != 0) cost *= 2;
        if (is_short_step(stride) && !access.indirect)
          cost = std::min(cost, 2 * kPlainAccess * static_cast<double>(std::abs(stride)));
      }
      cycles += moves_within_a_row(nest, access) || access.indirect ? cost : cost / reduced;
    }
    double cost = cycles * points / static_cast<double>(extent) *
                  static_cast<double>(ceil_div(extent, target.lanes()));
    if (nest.roles[axis] == kReduced) cost += kAcrossLanes * points / reduced;
    // Scalar code is only for what cannot be vectorized: it would be one more kernel to compile.
    if (best.axis < 0 || cost < best.cost) best = {axis, cost};
  }
  return best;
}

}  // namespace lazuli::loops
