// Walks a graph once, keeping each value as a lazy array for as long as that saves work.
#include <set>

#include "base/error.h"
#include "base/memory.h"
#include "cpu/plan/convolve.h"

namespace lazuli::cpu {
namespace {

using ir::Id;
using ir::Node;

constexpr size_t kMaxLazyInstructions = 48;
constexpr int kMaxRecomputed = 4;

class Planner {
 public:
  Planner(const ir::Graph& graph, const Options& options)
      : graph_(graph), b(options), convolver_(b), values_(graph.size()) {}

  Program run() {
    survey();
    memory::reserve(b.program.steps, graph_.size() / 2);  // Steps are large, and dear to move.
    memory::reserve(b.program.buffers, graph_.size());
    for (Id id = 0; id < graph_.size(); ++id) {
      const Node& node = graph_[id];
      b.origin = node.origin;
      if (node.op == Op::Update || node.op == Op::Scatter) save_small_readers(node);
      Small<Expr, 3> operands;
      for (const Id operand : node.operands) operands.push_back(take(operand));
      finish_epilogues(node, operands);
      settle(id, plan(id, operands));
    }
    for (const ir::Output& output : graph_.outputs) add_output(output);
    drop_unread_stores();
    return std::move(b.program);
  }

 private:
  struct State {
    std::unique_ptr<Expr> expr;
    int uses_left = 0;
    int users = 0;
    bool leaves = false;      // It is an output, or a rearranged one.
    bool multiplied = false;  // A product reads it, and so will need it in memory.
    Dims wanted_order;        // The layout that its user wants, if any.
  };

  void survey() {
    inputs_.assign(graph_.num_inputs, -1);
    for (const Node& node : graph_.nodes) {
      for (const auto* at = node.operands.begin(); at != node.operands.end(); ++at) {
        ++values_[*at].uses_left;
        if (std::find(node.operands.begin(), at, *at) == at) ++values_[*at].users;
      }
      if (node.op != Op::Conv || node.shape[1] * graph_[node.operands[0]].shape[2] < 8) continue;
      Id x = node.operands[0];
      if (graph_[x].op == Op::Reshape) x = graph_[x].operands[0];
      if (graph_[x].op == Op::Pad && graph_[x].rank() == node.rank() - 1) {
        values_[x].wanted_order = joined({0}, range(2, graph_[x].rank()), Dims{1});
      }
    }
    for (Id id = graph_.size() - 1; id >= 0; --id) {
      const Op op = graph_[id].op;
      const bool passes_on = values_[id].multiplied && is_view(op) && op != Op::Slice;
      if (!passes_on && (op < Op::Dot || op > Op::ConvFilterGrad)) continue;
      for (const Id operand : graph_[id].operands) values_[operand].multiplied = true;
    }
    for (const ir::Output& output : graph_.outputs) {
      Id id = output.value;
      ++values_[id].uses_left;
      ++values_[id].users;
      if (output.replaces >= 0) replaced_.insert(output.replaces);
      if (graph_[id].op == Op::Reshape) id = graph_[id].operands[0];
      Dims order = range(0, graph_[id].rank());
      if (graph_[id].op == Op::Permute) {
        order = graph_[id].attrs;
        id = graph_[id].operands[0];
      }
      values_[id].leaves = true;
      values_[id].wanted_order = order;
    }
  }

  Expr take(Id id) {
    State& state = values_[id];
    if (--state.uses_left > 0) return *state.expr;
    Expr last = std::move(*state.expr);
    state.expr.reset();
    return last;
  }

  // Whether several users should each compute it again, rather than read it from memory.
  bool is_cheap(const Expr& e) {
    int operations = 0;
    for (const Instr& instr : e.code) {
      if (instr.kind == Instr::Load && instr.operands[0] >= 0) return false;
      if (instr.kind != Instr::Scalar) continue;
      const bool slow = is_math(instr.op) || instr.op == Op::Div || instr.op == Op::Sqrt;
      operations += slow ? kMaxRecomputed + 1 : 1;
    }
    int large = 0;
    for (const Access& access : e.accesses) {
      if (access.buffer < 0 || e.reach(access) < e.points()) continue;
      const Buffer& buffer = b.program.buffers[access.buffer];
      // Otherwise it can be stored instead of its operand, by the kernel that makes that.
      const bool stays = buffer.shared || buffer.home == Buffer::Input ||
                         size_of(access.dtype) < size_of(e.dtype());
      if (operations > 0 && (!stays || ++large > 1)) return false;
    }
    return operations <= kMaxRecomputed;
  }

  // Stores a widened value as it was before.
  void realize_narrow(Expr& e) {
    const DType dtype = e.dtype();
    const Instr& last = e.code.back();
    if (last.kind == Instr::Scalar && last.op == Op::Convert &&
        size_of(e.code[last.operands[0]].dtype) < size_of(dtype)) {
      e.yield(last.operands[0]);
    }
    b.realize(e);
    e.convert(dtype);
  }

  // The product whose results only this array needs, or -1.
  int producing_product(const Expr& e) {
    int latest = -1;
    for (const Access& access : e.accesses) {
      if (access.buffer < 0 || access.indirect) continue;
      const Buffer& buffer = b.program.buffers[access.buffer];
      if (!buffer.shared && buffer.writers.size() == 1 &&
          e.points() * size_of(access.dtype) == buffer.bytes && e.reach(access) == e.points() &&
          b.program.steps[buffer.writers[0]].kind == Step::Multiply) {
        latest = std::max(latest, buffer.writers[0]);
      }
    }
    return latest;
  }

  // Work on a product's results is cheapest in its own epilogue. So it is finished before it would
  // be carried into a reduction, or into the epilogue of a later product.
  void finish_epilogues(const Node& node, std::span<Expr> operands) {
    const bool reduces = node.op == Op::Reduce && graph_[node.operands[0]].op != Op::Mul;
    if (!reduces && (!is_elementwise(node.op) || operands.size() < 2)) return;
    int latest = reduces ? INT32_MAX : -1;
    for (const Expr& operand : operands) latest = std::max(latest, producing_product(operand));
    for (Expr& operand : operands) {
      const int own = producing_product(operand);
      if (own >= 0 && own < latest) realize_narrow(operand);
    }
  }

  void settle(Id id, Expr e) {
    State& state = values_[id];
    if (state.uses_left == 0) return;
    if (e.code.size() > 1 && !is_view(graph_[id].op)) e.add_origin(b.origin);
    if (!e.code.empty() && e.points() > 0 && !(e.is_stored() && e.accesses[0].buffer >= 0)) {
      if (state.leaves) {
        b.copy(e, state.wanted_order);
      } else if (e.code.size() > kMaxLazyInstructions + (state.users == 1 ? unrolled_size(e) : 0) ||
                 (state.users > 1 && (state.multiplied || !is_cheap(e)))) {
        realize_narrow(e);
      }
    }
    if (state.users > 1 && e.accesses.size() == 1 && e.accesses[0].buffer >= 0)
      b.buffer_of(e).shared = true;
    state.expr = std::make_unique<Expr>(std::move(e));
    if (!state.expr->accesses.empty()) waiting_.push_back(id);
  }

  // An unrolled window is long already; a little more work is best done in the same kernel.
  static size_t unrolled_size(const Expr& e) {
    size_t most = 0;
    for (const Access& access : e.accesses) {
      most = std::max<size_t>(most, std::ranges::count(e.accesses, access.buffer, &Access::buffer));
    }
    return most > 4 && most <= 49 ? 3 * most : 0;
  }

  // A part of the base that is still wanted after an update is saved now. Left lazy, it would keep
  // the whole old base alive, and the update would have to copy it.
  void save_small_readers(const Node& node) {
    const Expr& base = *values_[node.operands[0]].expr;
    if (!base.is_stored() || base.accesses[0].buffer < 0) return;
    const int buffer = base.accesses[0].buffer;
    std::erase_if(waiting_, [&](Id id) { return !values_[id].expr; });
    for (const Id id : waiting_) {
      Expr& e = *values_[id].expr;
      if (values_[id].uses_left > std::ranges::count(node.operands, id) &&
          2 * e.points() <= base.points() &&
          std::ranges::count(e.accesses, buffer, &Access::buffer) > 0) {
        b.copy(e, e.natural_dim_order());
      }
    }
  }

  int input_buffer(int64_t index, int64_t bytes, bool constant) {
    if (inputs_[index] < 0) {
      inputs_[index] = b.new_buffer(bytes);
      Buffer& buffer = b.program.buffers.back();
      buffer.home = Buffer::Input;
      buffer.position = index;
      buffer.constant = constant && !replaced_.contains(static_cast<int>(index));
    }
    return inputs_[index];
  }

  Expr plan_call(Id id, std::span<Expr> operands) {
    const Node& node = graph_[id];
    Step step{.kind = Step::Call, .call = graph_.externs[node.attrs[0]]};
    for (Expr& operand : operands) {
      b.realize_row_major(operand);
      step.nest.accesses.push_back(operand.accesses[0]);
    }
    step.results.assign(node.attrs[1], -1);
    for (Id user = id + 1, left = values_[id].users; left > 0; ++user) {
      const Node& result = graph_[user];
      if (result.op != Op::Result || result.operands[0] != id) continue;
      --left;
      step.results[result.attrs[0]] = length(step.nest.accesses);
      step.nest.accesses.push_back(
          {.buffer = b.new_buffer(result.bytes()), .dtype = result.dtype, .written = true});
      result_buffers_[user] = step.nest.accesses.back().buffer;
    }
    if (step.call->has_effects()) {
      if (last_effect_ >= 0) step.after.push_back(last_effect_);
      last_effect_ = length(b.program.steps);
    }
    b.emit(std::move(step));
    return {};
  }

  Expr plan(Id id, std::span<Expr> in) {
    const Node& node = graph_[id];
    const Dims& attrs = node.attrs;
    const Dims& order = values_[id].wanted_order;
    const auto row_major = [&](int buffer) {
      return Expr::strided(buffer, node.dtype, node.shape, row_major_strides(node.shape));
    };
    if (node.numel() == 0) {
      Expr nothing = Expr::scalar_number(node.dtype, 0);
      nothing.broadcast(node.shape);
      return nothing;
    }
    switch (node.op) {
      case Op::Input: return row_major(input_buffer(attrs[0], node.bytes(), attrs[1] == 0));
      case Op::Constant: return Expr::scalar_number(node.dtype, attrs[0]);
      case Op::Iota: return row_major(kCounter);
      case Op::Param: {
        Expr e = row_major(kParams);
        e.accesses[0].offset = attrs[0];
        return e;
      }
      case Op::Reshape: b.reshape(in[0], node.shape); break;
      case Op::Permute: in[0].permute(attrs); break;
      case Op::Broadcast: b.broadcast(in[0], node.shape); break;
      case Op::Slice: b.slice(in[0], ir::Box::of(node, node.shape)); break;
      case Op::Window: b.window(in[0], attrs[0], node.shape.back(), attrs[1], attrs[2]); break;
      case Op::Bitcast:
        if (!is_whole_buffer(in[0])) b.copy(in[0], range(0, in[0].rank()));
        return row_major(in[0].accesses[0].buffer);
      case Op::Pad: return pad(b, std::move(in[0]), in[1], attrs, node.shape, order);
      case Op::Concat: return concat(b, in, attrs[0], node.shape, order);
      case Op::Update: {
        const ir::Box box = ir::Box::of(node, in[1].shape);
        return update(b, std::move(in[0]), std::move(in[1]), box, order);
      }
      case Op::Gather: return gather(b, std::move(in[0]), in.subspan(1), attrs, node.shape);
      case Op::Scatter:
        return scatter(b, std::move(in[0]), std::move(in[1]), in.subspan(2), attrs,
                       static_cast<Op>(attrs.back()), order);
      case Op::Reduce: return reduce(b, std::move(in[0]), static_cast<Op>(attrs[0]), node.shape);
      case Op::Scan: return scan(b, std::move(in[0]), static_cast<Op>(attrs[0]), attrs[1]);
      case Op::Dot:
        return multiply(b, std::move(in[0]), std::move(in[1]), static_cast<int>(attrs[0]),
                        static_cast<int>(attrs[1]));
      case Op::Conv: return convolver_.forward(node, std::move(in[0]), std::move(in[1]));
      case Op::ConvFilterGrad:
        in[0] = convolver_.filter_grad(node, std::move(in[0]), std::move(in[1]));
        // The optimizer wants it as the filter lies, and that is how it leaves.
        if (!order.empty()) b.copy(in[0], order);
        break;
      case Op::Extern: return plan_call(id, in);
      case Op::Result: return row_major(result_buffers_.at(id));
      case Op::Check:
        b.realize(in[0]);
        b.emit({.kind = Step::Check, .nest = std::move(in[0])});
        return {};
      default: return b.apply(node.op, node.dtype, in);
    }
    return std::move(in[0]);
  }

  bool is_whole_buffer(const Expr& e) {
    return e.is_row_major() && e.accesses[0].buffer >= 0 && e.accesses[0].offset == 0 &&
           e.accesses[0].moves.empty() && e.points() * size_of(e.dtype()) == b.buffer_of(e).bytes;
  }

  void add_output(const ir::Output& output) {
    Expr e = take(output.value);
    const int replaces = output.replaces < 0
                             ? -1
                             : input_buffer(output.replaces, graph_[output.value].bytes(), false);
    const bool unchanged = is_whole_buffer(e) && e.accesses[0].buffer == replaces;
    if (!unchanged) {
      if (!is_whole_buffer(e) || b.buffer_of(e).home != Buffer::Nowhere) {
        b.copy(e, range(0, e.rank()));
      }
      b.buffer_of(e).home = Buffer::Output;
      b.buffer_of(e).position = length(b.program.outputs);
    }
    b.program.outputs.push_back({e.accesses[0].buffer, replaces});
  }

  // Fusion leaves the stores of values that are now passed in registers.
  void drop_unread_stores() {
    std::vector<int> readers(b.program.buffers.size());
    const auto count = [&](const Step& step, int change) {
      step.for_each_access([&](const Access& access) {
        if (access.buffer >= 0 && !access.written) readers[access.buffer] += change;
      });
    };
    for (const Step& step : b.program.steps) count(step, 1);
    for (Step& step : reversed(b.program.steps)) {
      if (step.kind > Step::Multiply) continue;
      count(step, -1);
      bool stores = false;
      for (Instr& instr : step.nest.code) {
        if (instr.kind != Instr::Store) continue;
        const int buffer = step.nest.accesses[instr.access].buffer;
        if (readers[buffer] == 0 && b.program.buffers[buffer].home != Buffer::Output) {
          instr = {.kind = Instr::Constant};
        } else {
          stores = true;
        }
      }
      if (stores) {
        step.nest.remove_dead_code();
      } else {
        step.nest = {};
        step.product.reset();
        step.kind = Step::Loop;
      }
      count(step, 1);
    }
  }

  const ir::Graph& graph_;
  Builder b;
  Convolver convolver_;
  std::vector<State> values_;
  std::vector<Id> waiting_;  // Values that read memory and may still have users.
  std::vector<int> inputs_;
  std::set<int> replaced_;
  std::map<Id, int> result_buffers_;
  int last_effect_ = -1;
};

}  // namespace

Program plan_steps(const ir::Graph& graph, const Options& options) {
  return Planner(graph, options).run();
}

}  // namespace lazuli::cpu
