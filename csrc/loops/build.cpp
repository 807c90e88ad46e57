// Walks a graph once, keeping each value as a lazy array for as long as that saves work.
#include <map>
#include <set>

#include "base/error.h"
#include "base/memory.h"
#include "ir/repeat.h"
#include "loops/builder.h"

namespace lazuli::loops {
namespace {

using ir::Id;
using ir::Node;

// Half of what fusion allows a kernel, so that two lazy operands still fit in one.
constexpr size_t kMaxLazyInstructions = 48;
// Operations that cost about as much as storing a value and loading it again.
constexpr int kMaxRecomputed = 4;

class GraphWalk {
 public:
  // For the step of a Repeat, `given` are its inputs.
  GraphWalk(const ir::Graph& graph, Builder& builder, std::span<const Expr> given = {})
      : graph_(graph),
        b(builder),
        given_(given),
        first_variable_(length(b.program.variables)),
        values_(graph.size()) {}

  void run() {
    survey();
    for (Id id = 0; id < graph_.size(); ++id) {
      const Node& node = graph_[id];
      if (given_.empty()) b.origin = node.origin;
      if (node.op == Op::Update || node.op == Op::Scatter) save_small_readers(node);
      Small<Expr, 3> operands;
      for (const Id operand : node.operands) operands.push_back(take(operand));
      finish_epilogues(node, operands);
      settle(id, plan(id, operands));
    }
  }

  void add_output(const ir::Output& output) {
    Expr e = take(output.value);
    const int replaces = output.replaces < 0
                             ? -1
                             : input_variable(output.replaces, graph_[output.value].bytes(), false);
    const bool unchanged = is_whole_variable(e) && e.accesses[0].variable == replaces;
    if (!unchanged) give_home(e, Variable::Output, length(b.program.outputs));
    b.program.outputs.push_back({e.accesses[0].variable, replaces});
  }

 private:
  struct State {
    std::unique_ptr<Expr> expr;
    int uses_left = 0;
    int users = 0;
    bool leaves = false;      // It is an output, or a rearranged one.
    bool multiplied = false;  // A GEMM reads it, and so will need it in memory.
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
      if (!passes_on && !is_product(op)) continue;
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
      if (access.variable < 0 || e.reach(access) < e.points()) continue;
      // Otherwise it can be stored instead of its operand, by the kernel that makes that.
      const bool stays = b.facts[access.variable].shared ||
                         b.program.variables[access.variable].home == Variable::Input ||
                         size_of(access.dtype) < size_of(e.dtype());
      if (operations > 0 && (!stays || ++large > 1)) return false;
    }
    return operations <= kMaxRecomputed;
  }

  // A long sum of large temporaries would keep them all in memory until its end.
  bool holds_too_much(const Expr& e) {
    constexpr int kMostTemporaries = 6;
    if (e.accesses.size() <= kMostTemporaries) return false;
    Small<int, 8> held;
    for (const Access& access : e.accesses) {
      if (access.variable < 0 || b.facts[access.variable].shared || contains(held, access.variable))
        continue;
      const Variable& variable = b.program.variables[access.variable];
      if (variable.home == Variable::Nowhere && variable.bytes > b.target.l2_bytes)
        held.push_back(access.variable);
    }
    return held.size() > kMostTemporaries;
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

  // The GEMM whose results only this array needs, or -1.
  int producing_gemm(const Expr& e) {
    int latest = -1;
    for (const Access& access : e.accesses) {
      if (access.variable < 0 || access.indirect) continue;
      const Builder::Facts& facts = b.facts[access.variable];
      if (!facts.shared && facts.writers == 1 && e.reach(access) == e.points() &&
          e.points() * size_of(access.dtype) == b.program.variables[access.variable].bytes &&
          facts.maker.second) {
        latest = std::max(latest, facts.maker.first);
      }
    }
    return latest;
  }

  // Work on a GEMM's results is cheapest in its own epilogue. So it is finished before it would
  // be carried into a reduction, or into the epilogue of a later GEMM.
  void finish_epilogues(const Node& node, std::span<Expr> operands) {
    const bool reduces = node.op == Op::Reduce && graph_[node.operands[0]].op != Op::Mul;
    if (!reduces && (!is_elementwise(node.op) || operands.size() < 2)) return;
    int latest = reduces ? INT32_MAX : -1;
    for (const Expr& operand : operands) latest = std::max(latest, producing_gemm(operand));
    for (Expr& operand : operands) {
      const int own = producing_gemm(operand);
      if (own >= 0 && own < latest) realize_narrow(operand);
    }
  }

  void settle(Id id, Expr e) {
    State& state = values_[id];
    if (state.uses_left == 0) return;
    if (e.code.size() > 1 && !is_view(graph_[id].op)) e.add_origin(b.origin);
    if (!e.code.empty() && e.points() > 0 && !(e.is_stored() && e.accesses[0].variable >= 0)) {
      if (state.leaves) {
        b.copy(e, state.wanted_order);
      } else if (e.code.size() > kMaxLazyInstructions + (state.users == 1 ? unrolled_size(e) : 0) ||
                 (state.users > 1 && (state.multiplied || !is_cheap(e))) || holds_too_much(e)) {
        realize_narrow(e);
      }
    }
    if (state.users > 1 && e.accesses.size() == 1 && e.accesses[0].variable >= 0)
      b.facts[e.accesses[0].variable].shared = true;
    lazy_readers_.resize(b.program.variables.size());
    for (const Access& access : e.accesses) {
      if (access.variable >= 0) lazy_readers_[access.variable].push_back(id);
    }
    state.expr = std::make_unique<Expr>(std::move(e));
  }

  // An unrolled window is long already; a little more work is best done in the same kernel.
  static size_t unrolled_size(const Expr& e) {
    size_t most = 0;
    for (const Access& access : e.accesses) {
      most = std::max<size_t>(most,
                              std::ranges::count(e.accesses, access.variable, &Access::variable));
    }
    return most > 4 && most <= 49 ? 3 * most : 0;
  }

  // A part of the base that is still wanted after an update is saved now. Left lazy, it would keep
  // the whole old base alive, and the update would have to copy it.
  void save_small_readers(const Node& node) {
    const Expr& base = *values_[node.operands[0]].expr;
    if (!base.is_stored() || base.accesses[0].variable < 0) return;
    const int variable = base.accesses[0].variable;
    if (variable >= length(lazy_readers_)) return;
    Small<Id, 2>& readers = lazy_readers_[variable];
    readers.erase(std::ranges::remove_if(readers, [&](Id id) { return !values_[id].expr; }).begin(),
                  readers.end());
    for (const Id id : readers) {
      Expr& e = *values_[id].expr;
      if (values_[id].uses_left > std::ranges::count(node.operands, id) &&
          2 * e.points() <= base.points() &&
          std::ranges::count(e.accesses, variable, &Access::variable) > 0) {
        b.copy(e, e.natural_dim_order());
      }
    }
  }

  int input_variable(int64_t index, int64_t bytes, bool constant) {
    if (inputs_[index] < 0) {
      inputs_[index] = b.new_variable(bytes);
      Variable& variable = b.program.variables.back();
      variable.home = Variable::Input;
      variable.position = index;
      variable.constant = constant && !replaced_.contains(static_cast<int>(index));
    }
    return inputs_[index];
  }

  [[nodiscard]] Small<Id> results_of(Id call) const {
    Small<Id> results;
    for (Id user = call + 1; length(results) < values_[call].users; ++user) {
      if (graph_[user].op == Op::Result && graph_[user].operands[0] == call)
        results.push_back(user);
    }
    return results;
  }

  Expr plan_attention(Id id, std::span<Expr> operands) {
    const Small<Id> users = results_of(id);
    std::array<bool, 3> wanted{};
    for (const Id user : users) wanted[graph_[user].attrs[0]] = true;
    const std::array<Expr, 3> results = attend(b, graph_[id], operands, wanted);
    for (const Id user : users) results_[user] = results[graph_[user].attrs[0]];
    return {};
  }

  Expr plan_call(Id id, std::span<Expr> operands) {
    const Node& node = graph_[id];
    Statement statement{.kind = Statement::Call, .call = static_cast<int>(node.attrs[0])};
    for (Expr& operand : operands) {
      b.realize_row_major(operand);
      statement.nest.accesses.push_back(operand.accesses[0]);
    }
    statement.results.assign(node.attrs[1], -1);
    for (const Id user : results_of(id)) {
      const Node& result = graph_[user];
      statement.results[result.attrs[0]] = length(statement.nest.accesses);
      statement.nest.accesses.push_back(
          {.variable = b.new_variable(result.bytes()), .dtype = result.dtype, .written = true});
      results_[user] = Expr::strided(statement.nest.accesses.back().variable, result.dtype,
                                     result.shape, row_major_strides(result.shape));
    }
    if (graph_.externs[statement.call]->has_effects()) {
      if (last_effect_ >= 0) statement.after.push_back(last_effect_);
      last_effect_ = length(b.program.body);
    }
    b.emit(std::move(statement));
    return {};
  }

  // The step reads and writes one position of each sequence and stack, as a variable of its own.
  Expr plan_repeat(Id id, std::span<Expr> operands) {
    const ir::Repeat& repeat = *ir::Repeat::of(graph_, graph_[id]);
    const int stacks = length(repeat.step.outputs);
    const int64_t count = repeat.count;
    Small<Id> users(stacks + 1, ir::kNone);
    for (const Id user : results_of(id)) users[graph_[user].attrs[0]] = user;
    Nest uses;
    // At `first`, plus `step` positions for each step of the counter.
    const auto part = [&](const Expr& whole, int64_t first, int64_t counter, int64_t step,
                          bool written) {
      const int64_t size = product(DimsRef(whole.shape).subspan(1));
      Access start = whole.accesses[0];
      start.offset += first * size;
      start.moves.emplace_back(counter, step * size);
      uses.add(Access{.variable = start.variable, .written = written});
      b.program.parts.push_back(std::move(start));
      return length(b.program.parts) - 1;
    };
    const auto at_turn = [&](const Expr& whole, int64_t shift, bool written) {
      return part(whole, (repeat.backwards ? count - 1 : 0) + shift, plan::position_at(b.depth),
                  repeat.backwards ? -1 : 1, written);
    };
    const auto positions = [&](Expr whole, int64_t first, Id user) {
      if (user == ir::kNone) return;
      b.narrow(whole, 0, first, graph_[user].attrs[0] == stacks ? 1 : count);
      b.reshape(whole, graph_[user].shape);
      results_[user] = std::move(whole);
    };

    // If the states are wanted they all lie in a row, with the first. Otherwise two take turns.
    const bool keeps_states = users[0] != ir::kNone;
    const int64_t skipped = keeps_states && repeat.backwards ? 1 : 0;
    const Dims shape = joined({keeps_states ? count + 1 : 2}, operands[0].shape);
    const Expr states = b.allocate(operands[0].dtype(), shape, range(0, length(shape)));
    Expr first_state = states;
    b.narrow(first_state, 0, skipped * count, 1);
    b.store(std::move(first_state), operands[0]);
    const auto state = [&](int next) {
      return keeps_states ? at_turn(states, next ^ skipped, next != 0)
                          : part(states, next, plan::parity_at(b.depth), 1 - 2 * next, next != 0);
    };
    std::vector<Expr> inputs;
    for (int i = 0; i < length(operands); ++i) {
      Expr& operand = operands[i];
      if (i > 0) b.realize_row_major(operand);
      const Dims flat{repeat.input_bytes[i] / size_of(operand.dtype())};
      if (i > repeat.sequences) {
        b.reshape(inputs.emplace_back(operand), flat);
      } else {
        Variable& variable =
            b.variable_of(inputs.emplace_back(b.allocate(operand.dtype(), flat, Dims{0})));
        variable.home = Variable::Part;
        variable.position = i == 0 ? state(0) : at_turn(operand, 0, false);
      }
      Builder::Facts& facts = b.facts[inputs.back().accesses[0].variable];
      facts.shared = true;
      facts.invariant = i > repeat.sequences && b.depth == 0;
    }
    Small<int> homes{state(1)};
    for (int i = 1; i < stacks; ++i) {
      homes.push_back(-1);
      if (users[i] == ir::kNone) continue;
      const Node& stack = graph_[users[i]];
      homes[i] =
          at_turn(results_[users[i]] = b.allocate(stack.dtype, stack.shape, range(0, stack.rank())),
                  0, true);
    }
    const auto step = [&] {
      GraphWalk walk(repeat.step, b, inputs);
      walk.run();
      for (int i = 0; i < stacks; ++i) {
        Expr e = walk.take(repeat.step.outputs[i].value);
        if (homes[i] >= 0) walk.give_home(e, Variable::Part, homes[i]);
      }
    };
    if (count > 0 && states.points() > 0) b.repeat(count, "steps", step, std::move(uses));
    for (const Expr& input : inputs) b.facts[input.accesses[0].variable].invariant = false;
    positions(states, 1 - skipped, users[0]);
    positions(states, keeps_states ? (1 - skipped) * count : count % 2, users[stacks]);
    return {};
  }

  Expr plan(Id id, std::span<Expr> in) {
    const Node& node = graph_[id];
    const Dims& attrs = node.attrs;
    const Dims& order = values_[id].wanted_order;
    const auto row_major = [&](int variable) {
      return Expr::strided(variable, node.dtype, node.shape, row_major_strides(node.shape));
    };
    if (node.numel() == 0) {
      Expr nothing = Expr::scalar_number(node.dtype, 0);
      nothing.broadcast(node.shape);
      return nothing;
    }
    switch (node.op) {
      case Op::Input:
        if (!given_.empty()) return given_[attrs[0]];
        return row_major(input_variable(attrs[0], node.bytes(), attrs[1] == 0));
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
        if (!is_whole_variable(in[0])) b.copy(in[0], range(0, in[0].rank()));
        return row_major(in[0].accesses[0].variable);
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
        if (attrs.size() > 2) return multiply_loosely(b, std::move(in[0]), std::move(in[1]));
        return multiply(b, std::move(in[0]), std::move(in[1]), static_cast<int>(attrs[0]),
                        static_cast<int>(attrs[1]));
      case Op::Encode: return encode(b, std::move(in[0]), static_cast<ir::Coding>(attrs[0]));
      case Op::CodedDot:
        return multiply_coded(b, std::move(in[0]), std::move(in[1]),
                              static_cast<ir::Coding>(attrs[0]), attrs[1]);
      case Op::GroupedDot: return multiply_groups(b, node, in);
      case Op::Conv:
      case Op::ConvFilterGrad: {
        const Dims key = joined({node.operands[0]}, ir::Sliding::of(node).before);
        Expr result = convolve(b, node, std::move(in[0]), std::move(in[1]),
                               convolved_[{key.begin(), key.end()}]);
        // The optimizer wants a gradient as the filter lies, and that is how it leaves.
        if (node.op == Op::ConvFilterGrad && !order.empty()) b.copy(result, order);
        return result;
      }
      case Op::Extern:
        return ir::Repeat::of(graph_, node) != nullptr ? plan_repeat(id, in) : plan_call(id, in);
      case Op::Attention:
      case Op::AttentionGrad: return plan_attention(id, in);
      case Op::Result: return std::move(results_.extract(id).mapped());
      case Op::Check:
        b.realize(in[0]);
        b.emit({.kind = Statement::Check, .nest = std::move(in[0])});
        return {};
      default: return b.apply(node.op, node.dtype, in);
    }
    return std::move(in[0]);
  }

  bool is_whole_variable(const Expr& e) {
    return e.is_row_major() && e.accesses[0].variable >= 0 && e.accesses[0].offset == 0 &&
           e.accesses[0].moves.empty() && e.points() * size_of(e.dtype()) == b.variable_of(e).bytes;
  }

  // Makes it a variable of its own, in row-major order.
  void give_home(Expr& e, Variable::Home home, int64_t position) {
    if (!is_whole_variable(e) || b.variable_of(e).home != Variable::Nowhere ||
        e.accesses[0].variable < first_variable_)
      b.copy(e, range(0, e.rank()));
    b.variable_of(e).home = home;
    b.variable_of(e).position = position;
  }

  const ir::Graph& graph_;
  Builder& b;
  std::span<const Expr> given_;
  int first_variable_;
  std::map<Words, ConvInput> convolved_;  // By node and padding.
  std::vector<State> values_;
  // For each variable, the values that read it and may still have users.
  std::vector<Small<Id, 2>> lazy_readers_;
  std::vector<int> inputs_;
  std::set<int> replaced_;
  std::map<Id, Expr> results_;
  int last_effect_ = -1;
};

}  // namespace

Program build(const ir::Graph& graph, const Target& target) {
  Builder b(target);
  memory::reserve(b.program.body, graph.size() / 2);  // Statements are large, and dear to move.
  memory::reserve(b.program.variables, graph.size());
  GraphWalk walk(graph, b);
  walk.run();
  for (const ir::Output& output : graph.outputs) walk.add_output(output);
  return std::move(b.program);
}

}  // namespace lazuli::loops
