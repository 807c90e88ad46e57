// Elementwise, reduction and row kernels. A reduction's result is known only after a whole pass
// over the reduced axes, so code that uses it runs in a later pass and recomputes what it needs.
#include <llvm/ADT/Sequence.h>

#include <bit>

#include "cpu/codegen/emitter.h"

namespace lazuli::cpu {
namespace {

using llvm::Value;
using Values = Emitter::Values;

constexpr uint64_t kOuterAxes = 3;
// A sum restarts after this many steps, as eager's does, and the parts are added up in fp64. So its
// rounding error does not grow with its length.
constexpr int64_t kCascadeSteps = 16;
// So many short rows take about as long to add as one takes to come from memory.
constexpr int64_t kRowsAhead = 16;
// More addresses, as of a window's taps, do not stay in registers. They share one offset instead.
constexpr int kMostAddressesMoved = 6;

class LoopEmitter {
 public:
  LoopEmitter(llvm::Module& module, const Target& target, const LoopKernel& kernel)
      : e(module, target, "ppii"), kernel_(kernel), code_(kernel.code), lanes_(target.lanes()) {}

  void run() {
    analyze();
    find_spill();
    narrow_vectors_ = vectors_that_fill_a_register();
    vectors_at_once_ = std::max(narrow_vectors_, is_latency_bound() ? 2 : 1);
    Scope scope = read_arguments();
    emit_ready(scope, 0, 0);
    const int first = kernel_.columns_outside ? LoopKernel::kColumns : LoopKernel::kRows;
    outer_loop(scope, first, [&](Scope outside) {
      emit_ready(outside, uint64_t{1} << first, 0);
      outer_loop(outside, 1 - first, [&](Scope inside) { emit_point(std::move(inside)); });
    });
    e.CreateRetVoid();
  }

 private:
  // What is known at one depth of the loops.
  struct Scope {
    std::vector<Value*> values;
    std::vector<Value*> addresses;
    std::vector<Value*> offsets;  // For each group: what its addresses have yet to move by.
    Value* mask = nullptr;
    Value* steps_ahead = nullptr;  // To the row that is fetched; never past the last.
  };

  // What one pass over the reduced axes does.
  struct Pass {
    int number;
    std::vector<bool> runs;
    Small<int> accumulators;
  };

  [[nodiscard]] int lanes_on(int axis) const { return axis == kernel_.vector_axis ? lanes_ : 1; }
  [[nodiscard]] bool is_along_reduced() const { return kernel_.vector_axis > LoopKernel::kColumns; }
  [[nodiscard]] bool is_inner(int i) const { return (axes_[i] & ~kOuterAxes) != 0; }
  [[nodiscard]] static bool accumulates(const Instr& instr) { return instr.kind >= Instr::Reduce; }
  [[nodiscard]] int group_of(const Instr& instr) const {
    return kernel_.group_of_access[instr.access];
  }

  [[nodiscard]] uint64_t axes_of_access(const Instr& instr) const {
    uint64_t axes = 0;
    for (int axis = 0; axis < kernel_.axes; ++axis) {
      if (kernel_.groups[group_of(instr)].strides[axis] != LoopKernel::Zero)
        axes |= uint64_t{1} << axis;
    }
    return axes;
  }

  void analyze() {
    for (const Instr& instr : code_) {
      uint64_t axes = 0;
      int pass = 0;
      for (const int operand : instr.operands) {
        if (operand < 0) continue;
        axes |= axes_[operand];
        pass = std::max(pass, ready_[operand]);
      }
      if (instr.access >= 0) axes |= axes_of_access(instr);
      // A store that combines counts each time, even if its place and its value never change.
      const uint64_t all_axes = (uint64_t{1} << kernel_.axes) - 1;
      if (instr.kind == Instr::Store) axes |= instr.op == ir::kReplace ? kOuterAxes : all_axes;
      if (instr.kind == Instr::Reduce) axes = kOuterAxes;
      if (instr.kind == Instr::Scan) axes = ~uint64_t{0};
      axes_.push_back(axes);
      ready_.push_back(instr.kind == Instr::Reduce ? pass + 1 : pass);
      if (accumulates(instr) || (instr.kind == Instr::Store && is_inner(length(axes_) - 1))) {
        passes_ = std::max(passes_, pass + 1);
      }
    }
  }

  // A math function that the last two passes both need, as in a softmax, waits in the result's
  // memory. That may be an operand's too, so the last pass must read nothing else.
  void find_spill() {
    if (passes_ < 2) return;
    const Pass before = plan_pass(passes_ - 2);
    const Pass last = plan_pass(passes_ - 1);
    for (int i = 0; i < length(code_); ++i) {
      const Instr& instr = code_[i];
      if (instr.kind == Instr::Scalar && is_math(instr.op) && before.runs[i] && last.runs[i])
        spill_.value = i;
    }
    if (spill_.value < 0) return;
    for (const Instr& instr : code_) {
      const bool is_everywhere =
          instr.kind == Instr::Store && instr.op == ir::kReplace && instr.operands[1] < 0 &&
          std::popcount(axes_of_access(instr) & ~kOuterAxes) == kernel_.axes - 2;
      if (is_everywhere && instr.dtype == code_[spill_.value].dtype) spill_.access = instr.access;
    }
    const Pass rest = plan_pass(passes_ - 1);
    for (int i = 0; i < length(code_); ++i) {
      if (rest.runs[i] && code_[i].kind == Instr::Load) spill_.access = -1;
    }
    if (spill_.access < 0) spill_ = {};
  }

  [[nodiscard]] bool goes_lane_by_lane(const Instr& instr) const {
    return instr.access >= 0 && instr.kind != Instr::Index &&
           (lane_stride(instr) == LoopKernel::Any ||
            instr.operands[instr.kind == Instr::Store ? 1 : 0] >= 0);
  }

  // A long chain of dependent instructions fills the processor's queues before the next vector's
  // can start. Such a kernel takes two vectors at a time, whose instructions alternate.
  [[nodiscard]] bool is_latency_bound() const {
    // Code this long has chains enough of its own.
    constexpr size_t kLongCode = 100;
    if (kernel_.vector_axis < 0 || code_.size() > kLongCode ||
        std::ranges::count_if(code_, accumulates) > 4)
      return false;
    bool has_chain = false;
    for (const Instr& instr : code_) {
      has_chain |= accumulates(instr) || (instr.kind == Instr::Scalar && is_math(instr.op));
      if (goes_lane_by_lane(instr) || (instr.kind == Instr::Scan && is_along_reduced()))
        return false;
    }
    // Going down the rows, half a cache line at a time would fetch each line twice.
    return has_chain || (kernel_.columns_outside && e.target.vector_bytes < 64);
  }

  // Lanes are counted for 32-bit elements. A plain sweep over narrower ones takes more at a time.
  [[nodiscard]] int vectors_that_fill_a_register() const {
    if (kernel_.vector_axis < 0 || kernel_.axes > 2) return 1;
    int widest = 1;
    for (int i = 0; i < length(code_); ++i) {
      const Instr& instr = code_[i];
      if (accumulates(instr)) return 1;
      if ((axes_[i] >> kernel_.vector_axis & 1) == 0) continue;
      if (instr.access >= 0 &&
          (goes_lane_by_lane(instr) || kernel_.groups[group_of(instr)].step > 1))
        return 1;
      widest = std::max(widest, size_of(instr.dtype));
    }
    return std::max(1, size_of(DType::F32) / widest);
  }

  // Covers [begin, end) of an axis. `start` makes what is carried, and `narrow` halves its width.
  Values along(int axis, Value* begin, Value* end, llvm::function_ref<Values()> start,
               llvm::function_ref<Values(Values)> narrow, Emitter::MaskedBody body) {
    if (axis == kernel_.vector_axis && kernel_.whole_vectors && vectors_at_once_ == 1) {
      return e.loop(begin, end, lanes_, start(),
                    [&](Value* i, const Values& so_far) { return body(i, nullptr, so_far); });
    }
    if (axis != kernel_.vector_axis || vectors_at_once_ == 1) {
      return e.vector_loop(begin, end, lanes_on(axis), start(), body);
    }
    lanes_ *= vectors_at_once_;
    Value* rest = e.CreateAdd(begin, e.CreateAnd(e.CreateSub(end, begin), e.integer(-lanes_)));
    Values carried = e.branch(
        e.CreateICmpSLT(begin, rest),
        [&] {
          return narrow(e.loop(begin, rest, lanes_, start(), [&](Value* i, const Values& so_far) {
            return body(i, nullptr, so_far);
          }));
        },
        [&] { return narrow(start()); });
    lanes_ /= vectors_at_once_;
    return e.branch(
        e.CreateICmpSLT(rest, end),
        [&] {
          // Few processors can mask narrow elements, so only the last vector is masked.
          if (narrow_vectors_ > 1) return e.vector_loop(rest, end, lanes_, carried, body);
          return e.loop(rest, end, lanes_, carried, [&](Value* i, const Values& so_far) {
            return body(i, e.first_lanes(e.CreateSub(end, i), lanes_), so_far);
          });
        },
        [&] { return carried; });
  }

  Scope read_arguments() {
    int next = 0;
    const auto number = [&] { return e.word(e.argument(1), next++); };
    extents_.resize(2);
    for (int axis = 2; axis < kernel_.axes; ++axis) extents_.push_back(number());
    for (const LoopKernel::Group& group : kernel_.groups) {
      Values& strides = strides_.emplace_back();
      for (const LoopKernel::Stride stride : group.strides) {
        strides.push_back(stride == LoopKernel::Any
                              ? number()
                              : e.integer(int64_t{group.step} * group.element_bytes));
      }
    }
    Scope scope{std::vector<Value*>(code_.size()),
                std::vector<Value*>(kernel_.group_of_access.size()),
                std::vector<Value*>(kernel_.groups.size())};
    for (int i = 0; i < length(code_); ++i) {
      const Instr& instr = code_[i];
      if (instr.kind == Instr::Literal) {
        scope.values[i] = e.load(instr.dtype, 1, e.at(e.argument(1), int64_t{8} * next++));
      } else if (instr.access >= 0) {
        scope.addresses[instr.access] = e.word(e.argument(0), instr.access,
                                               instr.kind == Instr::Index ? nullptr : e.getPtrTy());
      }
    }
    return scope;
  }

  Value* moved(Value* address, Value* bytes) {
    if (bytes == nullptr) return address;
    return address->getType()->isPointerTy() ? e.at(address, bytes) : e.CreateAdd(address, bytes);
  }

  Value* address_of(const Instr& instr, const Scope& scope) {
    return moved(scope.addresses[instr.access], scope.offsets[group_of(instr)]);
  }

  Scope enter(Scope scope, int axis, Value* i, Value* mask) {
    if (axis == kernel_.vector_axis) scope.mask = mask;
    if (kernel_.fetched_ahead >= 0 && axis == kernel_.axes - 2) {
      Value* last = e.CreateSub(axis < 2 ? e.argument(2 + axis) : extents_[axis], e.integer(1));
      scope.steps_ahead = e.smaller(e.CreateSub(last, i), e.integer(kRowsAhead));
    }
    for (int group = 0; group < length(kernel_.groups); ++group) {
      if (kernel_.groups[group].strides[axis] == LoopKernel::Zero) continue;
      Value* move = e.CreateMul(i, strides_[group][axis]);
      if (std::ranges::count(kernel_.group_of_access, group) > kMostAddressesMoved) {
        scope.offsets[group] = moved(move, scope.offsets[group]);
        continue;
      }
      for (int access = 0; access < length(scope.addresses); ++access) {
        if (kernel_.group_of_access[access] == group)
          scope.addresses[access] = moved(scope.addresses[access], move);
      }
    }
    return scope;
  }

  void outer_loop(const Scope& scope, int axis, llvm::function_ref<void(Scope)> body) {
    along(
        axis, e.integer(0), e.argument(2 + axis), [] { return Values(); },
        [](Values none) { return none; },
        [&](Value* i, Value* mask, const Values&) {
          body(enter(scope, axis, i, mask));
          return Values();
        });
  }

  // Emits, as early as they can run, the instructions that need only the open axes and passes.
  void emit_ready(Scope& scope, uint64_t open_axes, int passes_done) {
    for (int i = 0; i < length(code_); ++i) {
      const bool waits = code_[i].kind == Instr::Store && passes_done < passes_;
      if (scope.values[i] == nullptr && (axes_[i] & ~open_axes) == 0 && !waits &&
          ready_[i] <= passes_done) {
        scope.values[i] = emit(code_[i], scope);
      }
    }
  }

  void emit_point(Scope scope) {
    for (int number = 0; number < passes_; ++number) {
      emit_ready(scope, kOuterAxes, number);
      const Pass pass = plan_pass(number);
      const Values totals = emit_reduced(scope, pass, 2);
      for (int k = 0; k < length(totals); ++k) {
        const Instr& instr = code_[pass.accumulators[k]];
        const DType type = total_type(instr);
        Value* total =
            is_along_reduced() ? emit_across_lanes(e, instr.op, type, totals[k]) : totals[k];
        scope.values[pass.accumulators[k]] = emit_convert(e, total, type, instr.dtype);
      }
    }
    emit_ready(scope, kOuterAxes, ready_.empty() ? 0 : std::max(passes_, std::ranges::max(ready_)));
  }

  // Stores wait for the last pass, so that a kernel may overwrite what it reads.
  [[nodiscard]] Pass plan_pass(int number) const {
    Pass pass{number, std::vector<bool>(code_.size()), {}};
    for (int i = length(code_) - 1; i >= 0; --i) {
      const Instr& instr = code_[i];
      if (accumulates(instr) && ready_[instr.operands[0]] == number) {
        pass.accumulators.insert(pass.accumulators.begin(), i);
        pass.runs[i] = true;
      }
      if (instr.kind == Instr::Store && is_inner(i) && number == passes_ - 1) pass.runs[i] = true;
      if (i == spill_.value && number == passes_ - 1) continue;
      for (const int operand : instr.operands) {
        if (pass.runs[i] && operand >= 0 && is_inner(operand)) pass.runs[operand] = true;
      }
    }
    return pass;
  }

  Value* combine(const Instr& instr, Value* total, Value* value) {
    const DType wide = widened(instr.dtype);  // A scatter may combine 16-bit floats.
    const Values operands{emit_convert(e, total, instr.dtype, wide),
                          emit_convert(e, value, instr.dtype, wide)};
    return emit_convert(e, emit_scalar(e, instr.op, wide, wide, operands), wide, instr.dtype);
  }

  static bool sums_floats(const Instr& instr) {
    return instr.kind == Instr::Reduce && instr.op == Op::Add && is_float(instr.dtype);
  }
  static DType total_type(const Instr& instr) {
    return sums_floats(instr) ? DType::F64 : instr.dtype;
  }

  Values identities(const Pass& pass, bool of_totals) {
    Values values;
    for (const int i : pass.accumulators) {
      const DType type = of_totals ? total_type(code_[i]) : code_[i].dtype;
      values.push_back(e.splat(e.constant(type, identity(code_[i].op, type)),
                               kernel_.vector_axis < 0 ? 1 : lanes_));
    }
    return values;
  }

  // Returns a value of total_type() for each accumulator.
  Values emit_reduced(const Scope& scope, const Pass& pass, int axis) {
    const auto over_parts = [&](int64_t step, const auto& part) {
      return e.loop(e.integer(0), extents_[axis], step, identities(pass, true),
                    [&](Value* i, Values totals) {
                      const Values parts = part(i);
                      for (int k = 0; k < length(totals); ++k) {
                        const Instr& instr = code_[pass.accumulators[k]];
                        totals[k] = emit_scalar(e, instr.op, total_type(instr), total_type(instr),
                                                {totals[k], parts[k]});
                      }
                      return totals;
                    });
    };
    if (axis + 1 < kernel_.axes) {
      return over_parts(1, [&](Value* i) {
        return emit_reduced(enter(scope, axis, i, nullptr), pass, axis + 1);
      });
    }
    const auto innermost = [&](Value* begin, Value* end) {
      const auto fold = [&](Values wide) {
        for (int k = 0; k < length(wide); ++k) {
          const int half = lanes_ / 2;
          wide[k] =
              combine(code_[pass.accumulators[k]],
                      e.CreateShuffleVector(wide[k], llvm::to_vector(llvm::seq(0, half))),
                      e.CreateShuffleVector(wide[k], llvm::to_vector(llvm::seq(half, lanes_))));
        }
        return wide;
      };
      Values parts = along(
          axis, begin, end, [&] { return identities(pass, false); }, fold,
          [&](Value* i, Value* mask, const Values& totals) {
            return emit_inner(enter(scope, axis, i, mask), pass, totals);
          });
      for (int k = 0; k < length(parts); ++k) {
        const Instr& instr = code_[pass.accumulators[k]];
        parts[k] = emit_convert(e, parts[k], instr.dtype, total_type(instr));
      }
      return parts;
    };
    if (std::ranges::none_of(pass.accumulators, [&](int i) { return sums_floats(code_[i]); })) {
      return innermost(e.integer(0), extents_[axis]);
    }
    const int64_t block =
        kCascadeSteps * lanes_on(axis) * (axis == kernel_.vector_axis ? vectors_at_once_ : 1);
    return over_parts(block, [&](Value* begin) {
      return innermost(begin, e.smaller(e.CreateAdd(begin, e.integer(block)), extents_[axis]));
    });
  }

  Values emit_inner(Scope scope, const Pass& pass, Values totals) {
    const bool masks_totals = scope.mask != nullptr && is_along_reduced();
    for (int i = 0, k = 0; i < length(code_); ++i) {
      if (!pass.runs[i]) continue;
      const Instr& instr = code_[i];
      if (instr.kind == Instr::Scan && is_along_reduced()) {
        // The last lane carries the total from one vector to the next.
        scope.values[i] = totals[k] = emit_scan_of_lanes(
            e, instr.op, instr.dtype, e.CreateExtractElement(totals[k], lanes_ - 1),
            e.splat(scope.values[instr.operands[0]], lanes_), !may_regroup(instr, code_));
        ++k;
      } else if (accumulates(instr)) {
        Value* total = combine(instr, totals[k], scope.values[instr.operands[0]]);
        totals[k] = masks_totals ? e.CreateSelect(scope.mask, total, totals[k]) : total;
        scope.values[i] = totals[k++];
      } else if (i == spill_.value && pass.number == passes_ - 1) {
        scope.values[i] = emit({Instr::Load, ir::kReplace, instr.dtype, spill_.access}, scope);
      } else {
        scope.values[i] = emit(instr, scope);
      }
    }
    if (spill_.value >= 0 && pass.number == passes_ - 2) {
      emit({Instr::Store,
            ir::kReplace,
            code_[spill_.value].dtype,
            spill_.access,
            {spill_.value, -1, -1}},
           scope);
    }
    return totals;
  }

  [[nodiscard]] LoopKernel::Stride lane_stride(const Instr& instr) const {
    return kernel_.vector_axis < 0 ? LoopKernel::Zero
                                   : kernel_.groups[group_of(instr)].strides[kernel_.vector_axis];
  }

  Value* lane_offsets(const Instr& instr) {
    return e.CreateMul(e.lane_numbers(e.getInt64Ty(), lanes_),
                       e.splat(strides_[group_of(instr)][kernel_.vector_axis], lanes_));
  }

  // One address with the step from each lane to the next, or an address for each lane.
  struct Location {
    Value* address;
    int lanes;
    int step = 1;
  };

  Location locate(const Instr& instr, const Scope& scope, int moved_by) {
    Value* address = address_of(instr, scope);
    if (moved_by >= 0) {
      address = e.CreateGEP(e.getIntNTy(8 * size_of(instr.dtype)), address, scope.values[moved_by]);
    }
    const LoopKernel::Stride stride = lane_stride(instr);
    if (stride == LoopKernel::Zero) return {address, Emitter::lanes_of(address)};
    const int step = kernel_.groups[group_of(instr)].step;
    const bool stores_gaps = instr.kind == Instr::Store && step > 1;
    if (stride == LoopKernel::Unit && Emitter::lanes_of(address) == 1 &&
        (!stores_gaps || e.target.cheap_masks)) {
      return {address, lanes_, step};
    }
    return {e.at(address, lane_offsets(instr)), lanes_};
  }

  Value* load(DType dtype, const Location& from, Value* mask) {
    return from.step == 1 ? e.load(dtype, from.lanes, from.address, mask)
                          : emit_stepped_load(e, dtype, from.lanes, from.address, from.step, mask);
  }

  // Indices that only pick elements often come in runs. Those of a blend's many taps seldom do.
  [[nodiscard]] bool may_gather_runs(const Instr& instr) const {
    const auto is_indexed = [](const Instr& i) {
      return i.kind == Instr::Load && i.operands[0] >= 0;
    };
    return is_indexed(instr) && lane_stride(instr) == LoopKernel::Zero &&
           std::ranges::count_if(code_, is_indexed) == 1;
  }

  // Computes instruction `i` again, where `scope` stands. Fails if it waits for a reduction.
  bool recompute(int i, Scope& scope) {
    const Instr& instr = code_[i];
    if ((axes_[i] >> (kernel_.axes - 2)) == 0) return scope.values[i] != nullptr;
    const auto is_ready = [&](int operand) { return operand < 0 || recompute(operand, scope); };
    if (accumulates(instr) || !std::ranges::all_of(instr.operands, is_ready)) return false;
    scope.values[i] = emit(instr, scope);
    return true;
  }

  void fetch_ahead(const Instr& instr, const Scope& scope) {
    Scope ahead = enter(scope, kernel_.axes - 2, scope.steps_ahead, nullptr);
    const int offset = instr.operands[instr.kind == Instr::Store ? 1 : 0];
    if (!recompute(offset, ahead)) return;
    Value* address = locate(instr, ahead, offset).address;
    if (Emitter::lanes_of(address) == 1) e.prefetch(address);
  }

  bool store_interleaved(const Instr& instr, const Scope& scope) {
    for (const auto& stores : kernel_.interleaved) {
      if (std::ranges::none_of(stores, [&](int i) { return &code_[i] == &instr; })) continue;
      if (&code_[std::ranges::max(stores)] != &instr) return true;
      Values parts;
      for (const int i : stores)
        parts.push_back(e.splat(scope.values[code_[i].operands[0]], lanes_));
      emit_interleaved_store(e, instr.dtype, parts, address_of(code_[stores[0]], scope),
                             scope.mask);
      return true;
    }
    return false;
  }

  Value* emit(const Instr& instr, const Scope& scope) {
    if (scope.steps_ahead != nullptr && instr.access == kernel_.fetched_ahead)
      fetch_ahead(instr, scope);
    switch (instr.kind) {
      case Instr::Constant: return e.constant(instr.dtype, instr.word);
      case Instr::Index: {
        Value* first = address_of(instr, scope);
        if (lane_stride(instr) == LoopKernel::Zero) return first;
        return e.CreateAdd(e.splat(first, lanes_), lane_offsets(instr));
      }
      case Instr::Load: {
        const Location from = locate(instr, scope, instr.operands[0]);
        return from.lanes > 1 && may_gather_runs(instr)
                   ? emit_gather_of_runs(e, instr.dtype, from.address, scope.mask)
                   : load(instr.dtype, from, scope.mask);
      }
      case Instr::Store: {
        if (store_interleaved(instr, scope)) return scope.values[instr.operands[0]];
        const Location to = locate(instr, scope, instr.operands[1]);
        Value* value = e.splat(scope.values[instr.operands[0]], to.lanes);
        if (instr.op != ir::kReplace)
          value = combine(instr, load(instr.dtype, to, scope.mask), value);
        if (to.step == 1) {
          e.store(instr.dtype, value, to.address, scope.mask);
        } else {
          emit_stepped_store(e, instr.dtype, value, to.address, to.step, scope.mask);
        }
        return value;
      }
      default: {
        Values operands;
        for (int k = 0; k < arity(instr.op); ++k)
          operands.push_back(scope.values[instr.operands[k]]);
        const DType operand_type = code_[instr.operands[arity(instr.op) - 1]].dtype;
        return emit_scalar(e, instr.op, instr.dtype, operand_type, operands);
      }
    }
  }

  Emitter e;
  const LoopKernel& kernel_;
  const std::vector<Instr>& code_;
  int lanes_;  // Of the loop that is being emitted.
  int narrow_vectors_ = 1;
  int vectors_at_once_ = 1;
  struct {
    int value = -1, access = -1;
  } spill_;
  std::vector<uint64_t> axes_;  // For each instruction, the axes it varies along.
  std::vector<int> ready_;      // For each instruction, how many passes must be over.
  int passes_ = 0;
  Values extents_;
  std::vector<Values> strides_;
};

}  // namespace

void emit_kernel(llvm::Module& module, const Target& target, const LoopKernel& kernel) {
  LoopEmitter(module, target, kernel).run();
}

}  // namespace lazuli::cpu
