// One direction of one layer of an RNN, a GRU or an LSTM. _lazuli/recurrent/cells.py defines the
// two operators. Gates are [batch, gate, unit], and a state is [batch, part, unit].
#include "ir/repeat.h"
#include "lower/helpers.h"

namespace lazuli::lower {
namespace {

Value part_of(Value x, int64_t i) { return narrow(x, 1, i, 1); }

// All in the type of arithmetic.
struct Cell {
  const std::string& kind;
  Value input, hidden, state;

  [[nodiscard]] Value summed(int64_t gate) const {
    return part_of(input, gate) + part_of(hidden, gate);
  }
  [[nodiscard]] Value gate(int64_t i) const { return sigmoid(summed(i)); }
  [[nodiscard]] Value gru_candidate() const {
    return tanh(fma(gate(0), part_of(hidden, 2), part_of(input, 2)));
  }
  [[nodiscard]] Value lstm_memory() const {
    return fma(gate(1), part_of(state, 1), gate(0) * tanh(summed(2)));
  }

  [[nodiscard]] Values next() const {
    if (kind == "lstm") return {gate(3) * tanh(lstm_memory()), lstm_memory()};
    if (kind == "gru") return {fma(state - gru_candidate(), gate(1), gru_candidate())};
    return {kind == "rnn_tanh" ? tanh(summed(0)) : maximum(summed(0), 0)};
  }

  struct Gradients {
    Values input, hidden;  // By gate. The second is empty if it is the same.
    Values state;          // By part, without what goes through the weight. Null for none.
  };

  [[nodiscard]] Gradients gradients(Value of_next) const {
    const auto through_gate = [&](Value grad, int64_t i) { return grad * gate(i) * (1 - gate(i)); };
    const auto through_tanh = [](Value grad, Value y) { return grad * (1 - square(y)); };
    const Value grad = part_of(of_next, 0);
    if (kind == "lstm") {
      const Value candidate = tanh(summed(2));
      const Value shown = tanh(lstm_memory());
      const Value memory = part_of(of_next, 1) + through_tanh(grad * gate(3), shown);
      return {{through_gate(memory * candidate, 0), through_gate(memory * part_of(state, 1), 1),
               through_tanh(memory * gate(0), candidate), through_gate(grad * shown, 3)},
              {},
              {Value(), memory * gate(1)}};
    }
    if (kind == "gru") {
      const Value candidate = through_tanh(grad * (1 - gate(1)), gru_candidate());
      const Value reset = through_gate(candidate * part_of(hidden, 2), 0);
      const Value update = through_gate(grad * (state - gru_candidate()), 1);
      return {{reset, update, candidate}, {reset, update, candidate * gate(0)}, {grad * gate(1)}};
    }
    return {{kind == "rnn_tanh" ? through_tanh(grad, next()[0]) : where(summed(0) <= 0, 0, grad)},
            {},
            {Value()}};
  }
};

Value if_given(Call& c, Name name) { return c.has(name) ? c.stored(name) : Value(); }

// As it lies in a module: [gate * unit, unit].
Value weight_of(Call& c) {
  const Value weight = permute(c.stored("weight"), {1, 2, 0});
  return reshape(weight, {weight.size(0) * weight.size(1), weight.size(2)});
}

Value rows_by(Value parts, Value matrix) {
  const int64_t batch = parts.size(0);
  const Value sums = dot(reshape(parts, {batch, matrix.size(0)}), matrix, 0, 1);
  return reshape(sums, {batch, matrix.size(1) / parts.size(2), parts.size(2)});
}

Values recurrence(Call& c) {
  const DType type = c.result_type();
  const ir::StepOperands operands{c.stored("state"),
                                  {c.stored("input"), if_given(c, "mask")},
                                  {weight_of(c), if_given(c, "bias")}};
  const auto step = [&](const ir::StepOperands& at) {
    const Value mask = at.sequences[1];
    const Value bias = at.constants[1];
    Value hidden = rows_by(part_of(at.state, 0), transposed(at.constants[0]));
    hidden = (bias ? hidden + widen(bias) : hidden).to(type);
    const Cell cell{c.text("cell"), widen(at.sequences[0]), widen(hidden), widen(at.state)};
    Values next = cell.next();
    for (int i = 0; i < length(next); ++i)
      next[i] = mask ? where(mask, next[i].to(type), part_of(at.state, i)) : next[i].to(type);
    return Values{concat(next, 1), hidden};
  };
  return repeat(operands, c.flag("reverse"), step).stacks;
}

Values recurrence_backward(Call& c) {
  const DType type = c.result_type();
  const ir::StepOperands operands{c.filled(widened(type), 0, c.result(2).sizes),
                                  {c.stored("grad"), c.stored("input"), c.stored("hidden"),
                                   c.stored("before"), if_given(c, "mask")},
                                  {weight_of(c)}};
  const auto step = [&](const ir::StepOperands& at) {
    const Values& now = at.sequences;
    const Value mask = now[4];
    const Value grad = at.state + widen(now[0]);
    const Cell cell{c.text("cell"), widen(now[1]), widen(now[2]), widen(now[3])};
    auto [input, hidden, state] = cell.gradients(grad);
    const auto joined = [&](Values gates) {
      for (Value& gate : gates) gate = (mask ? where(mask, gate, 0) : gate).to(type);
      return concat(gates, 1);
    };
    Values results{Value(), joined(input)};
    if (!hidden.empty()) results.push_back(joined(hidden));
    const Value through_weight = rows_by(results.back(), at.constants[0]);
    state[0] = state[0] ? state[0] + through_weight : through_weight;
    for (int i = 0; mask && i < length(state); ++i)
      state[i] = where(mask, state[i], part_of(grad, i));
    results[0] = concat(state, 1);
    return results;
  };
  const auto [stacks, first_state] = repeat(operands, !c.flag("reverse"), step);
  return {stacks[1], stacks.back(), first_state};
}

}  // namespace

void add_recurrent(Registry& r) {
  r.add({"_recurrence"}, recurrence);
  r.add({"_recurrence_backward"}, recurrence_backward);
}

}  // namespace lazuli::lower
