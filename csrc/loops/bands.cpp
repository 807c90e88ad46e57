// Where neighbouring statements pass on arrays that no cache holds, they all run on one band of the
// outermost axis, such as one image, and then on the next. Such an array then has one band's size.
#include <map>
#include <set>
#include <utility>

#include "loops/stages.h"
#include "loops/tuning.h"

namespace lazuli::loops {
namespace {

// With fewer rows in a band, a GEMM would spend a noticeable time on reading its weight again.
constexpr int64_t kFewestRows = 512;

// Of the number of bands.
struct Limits {
  int64_t divides = 0;
  int64_t most = INT64_MAX, wanted = 1;

  [[nodiscard]] int64_t count() const {
    int64_t best = 1;
    // Beyond twice what is wanted, bands would be too small for the threads.
    for (int64_t n = 2; n <= std::min({divides, most, 2 * wanted}) && best < wanted; ++n) {
      if (divides % n == 0) best = n;
    }
    return best;
  }
};

// Statements that may be run in bands, and those among them that must first run whole.
struct Chain {
  std::vector<int> members, before;
  std::map<int, int> uses;  // Of each variable that a member writes.
  int open = 0;             // How many large ones are still to be used.
  Limits limits;
};

class Bander {
 public:
  Bander(Program& program, const Target& target)
      : program_(program),
        target_(target),
        band_bytes_(band_bytes(target)),
        uses_(program.variables.size()),
        overwrites_(program.variables.size()) {}

  void run() {
    if (std::ranges::none_of(program_.variables, [&](const Variable& v) { return is_large(v); }))
      return;
    for (const Statement& statement : program_.body)
      statement.for_each_use([&](int variable, bool /*written*/) { ++uses_[variable]; });
    for (const Program::Output& output : program_.outputs)
      overwrites_[output.variable] = output.replaces >= 0;
    for (int next = 0; next < length(program_.body);) {
      Chain chain;
      int end = next;
      while (end < length(program_.body) && take(chain, end)) {
        ++end;
        if (chain.open == 0) break;
      }
      if (pays(chain)) cut(chain, next);
      next = std::max(end, next + 1);
    }
    std::erase_if(program_.body, [](const Statement& s) { return s.kind == Statement::Par; });
  }

 private:
  [[nodiscard]] bool is_large(const Variable& variable) const {
    return variable.home == Variable::Nowhere && variable.bytes > 2 * band_bytes_;
  }

  [[nodiscard]] bool is_inside(const Chain& chain, int variable) const {
    return program_.variables[variable].home == Variable::Nowhere &&
           chain.uses.contains(variable) && chain.uses.at(variable) == uses_[variable];
  }

  // The axis along which a statement's result is outermost.
  static int axis_of(const Statement& statement) {
    const auto* result = std::ranges::find(statement.nest.accesses, true, &Access::written);
    return statement.gemm ? 0 : static_cast<int>(stride_order(result->strides)[0]);
  }

  // Whether each step along the axis has its own equal part of every variable that moves with it,
  // and the others are not the chain's.
  [[nodiscard]] bool stays_in_bands(const Nest& nest, int axis, const Chain& chain) const {
    if (nest.roles[axis] == kReduced || nest.roles[axis] == kDepth || nest.roles[axis] == kColumn)
      return false;
    return std::ranges::all_of(nest.accesses, [&](const Access& access) {
      if (access.variable < 0) return true;
      const int64_t stride = access.strides[axis];
      if (stride == 0) return !access.written && !chain.uses.contains(access.variable);
      const auto [low, high] = nest.bounds(access, axis);
      return !access.indirect && access.moves.empty() && !overwrites_[access.variable] &&
             low >= 0 && high < stride &&
             stride * nest.extents[axis] * size_of(access.dtype) ==
                 program_.variables[access.variable].bytes;
    });
  }

  // Narrows down the chain's number of bands to what the statement allows.
  [[nodiscard]] bool admits(Limits& limits, const Chain& chain, const Statement& statement) const {
    if (!statement.has_code() || statement.nest.axes() == 0) return false;
    const int axis = axis_of(statement);
    if (!stays_in_bands(statement.nest, axis, chain)) return false;
    limits.divides = std::gcd(limits.divides, statement.nest.extents[axis]);
    if (!statement.gemm) return true;
    const Nest& operands = statement.gemm->operands;
    const Access& right = operands.accesses[1];
    limits.divides = std::gcd(limits.divides, operands.extents[0]);
    if (right.strides[0] == 0 &&
        2 * operands.reach(right) * size_of(right.dtype) > target_.l2_bytes)
      limits.most = std::min(limits.most, operands.extent_of(kRow) / kFewestRows);
    // A weight is packed before the first band.
    return stays_in_bands(operands, 0, chain) && statement.gemm->winograd_tile == 0 &&
           (right.strides[0] == 0 || !program_.variables[right.variable].constant);
  }

  bool take(Chain& chain, int position) const {
    const Statement& statement = program_.body[position];
    bool depends = false;
    int64_t largest = 0;
    statement.for_each_use([&](int variable, bool written) {
      depends |= chain.uses.contains(variable);
      if (written && is_large(program_.variables[variable]))
        largest = std::max(largest, program_.variables[variable].bytes);
    });
    if (!depends && largest == 0) {
      chain.before.push_back(position);
      return !chain.members.empty();
    }
    Limits limits = chain.limits;
    limits.wanted = std::max(limits.wanted, ceil_div(largest, band_bytes_));
    // Bands that are four times too large still beat main memory.
    if (!admits(limits, chain, statement) ||
        limits.count() < std::max<int64_t>(2, limits.wanted / 4))
      return false;
    chain.limits = limits;
    chain.members.push_back(position);
    statement.for_each_use([&](int variable, bool written) {
      if (!written && !chain.uses.contains(variable)) return;
      const int uses = ++chain.uses[variable];
      if (is_large(program_.variables[variable]))
        chain.open += (uses == 1 ? 1 : 0) - (uses == uses_[variable] ? 1 : 0);
    });
    return true;
  }

  // Whatever else the chain reads or writes goes through main memory anyway, as what training keeps
  // for its gradients does. And bands would keep a residual's sum from replacing its addend.
  [[nodiscard]] bool pays(const Chain& chain) const {
    std::set<int> used;
    for (const int member : chain.members)
      program_.body[member].for_each_use(
          [&](int variable, bool /*written*/) { used.insert(variable); });
    int64_t balance = 0;
    for (const int number : used) {
      const Variable& variable = program_.variables[number];
      if (is_large(variable))
        balance += is_inside(chain, number) ? variable.bytes : -variable.bytes;
    }
    return balance > 0;
  }

  void narrow(Nest& nest, int axis, const Chain& chain, int64_t count) const {
    nest.extents[axis] /= count;
    nest.follow(axis, 0, nest.extents[axis],
                [&](int variable) { return is_inside(chain, variable); });
    if (nest.extents[axis] == 1) nest.fix_axis(axis, 0);
  }

  void cut(const Chain& chain, int begin) {
    const int64_t count = chain.limits.count();
    // An empty Par marks each place that is left over.
    const auto take_out = [&](int position) {
      return std::exchange(program_.body[position], {.kind = Statement::Par});
    };
    Statement loop = scoped(Statement::For, {{plan::Span::whole(count)}, "bands"});
    for (const int position : chain.members) {
      Statement& statement = loop.body.emplace_back(take_out(position));
      narrow(statement.nest, axis_of(statement), chain, count);
      if (statement.gemm) narrow(statement.gemm->operands, 0, chain, count);
    }
    for (const int position : chain.before) program_.body[begin++] = take_out(position);
    program_.body[begin] = std::move(loop);
    for (const auto& [variable, uses] : chain.uses) {
      if (is_inside(chain, variable)) program_.variables[variable].bytes /= count;
    }
  }

  Program& program_;
  const Target& target_;
  int64_t band_bytes_;
  // For each variable:
  std::vector<int> uses_;
  std::vector<bool> overwrites_;  // It will replace an input.
};

}  // namespace

void cut_into_bands(Program& program, const Target& target) { Bander(program, target).run(); }

}  // namespace lazuli::loops
