// The meaning of each primitive, an element at a time. Back ends are tested against it.
#include "ir/interpreter.h"

#include <complex>
#include <cstring>
#include <numbers>

#include "base/error.h"
#include "ir/codes.h"
#include "ir/value.h"

namespace lazuli::ir {
namespace {

template <class Visit>
void for_each_index(const Dims& shape, Visit visit) {
  Dims index(shape.size(), 0);
  for (int64_t left = product(shape); left > 0; --left) {
    visit(index);
    for (int i = length(shape) - 1; i >= 0 && ++index[i] == shape[i]; --i) index[i] = 0;
  }
}

Dims part(const Dims& index, int64_t begin, int64_t end) {
  return {index.begin() + begin, index.begin() + end};
}

struct Array {
  DType dtype = DType::Bool;
  Dims shape;
  std::vector<char> bytes;

  // Broadcasts: extra leading indices, and those of size-1 dimensions, are ignored.
  char* address(const Dims& index) {
    int64_t flat = 0;
    for (int i = 0, at = length(index) - length(shape); i < length(shape); ++i, ++at) {
      flat = flat * shape[i] + (shape[i] == 1 ? 0 : index[at]);
    }
    return bytes.data() + flat * size_of(dtype);
  }
  Word get(const Dims& index) { return load(address(index), dtype); }
  void set(const Dims& index, Word value) { store(address(index), dtype, value); }
  void move(const Dims& index, Array& from, const Dims& source) {
    std::memcpy(address(index), from.address(source), size_of(dtype));
  }
  void combine(const Dims& index, Op op, Word value) {
    set(index, op == kReplace ? value : evaluate(op, dtype, dtype, std::array{get(index), value}));
  }
};

class Run {
 public:
  Run(const Graph& graph, const Invocation& invocation) : graph_(graph), invocation_(invocation) {
    for (const Node& node : graph.nodes) {
      arrays_.push_back({node.dtype, node.shape, std::vector<char>(node.bytes())});
    }
  }

  bool operator()() {
    for (Id id = 0; id < graph_.size(); ++id) {
      const Node& node = graph_[id];
      if (node.op == Op::Check && in(node, 0).get({}) != 0) return false;
      if (node.op == Op::Extern && !call(id)) return false;
      if (node.numel() > 0) compute(node, arrays_[id]);
    }
    for (int i = 0; i < length(graph_.outputs); ++i) {
      std::ranges::copy(arrays_[graph_.outputs[i].value].bytes, invocation_.outputs[i]);
    }
    return true;
  }

 private:
  Array& in(const Node& node, int i) { return arrays_[node.operands[i]]; }

  bool call(Id id) {
    std::vector<char*> operands;
    std::vector<char*> results(graph_[id].attrs[1]);
    for (const Id operand : graph_[id].operands) operands.push_back(arrays_[operand].bytes.data());
    for (Id user = id + 1; user < graph_.size(); ++user) {
      if (graph_[user].op == Op::Result && graph_[user].operands[0] == id) {
        results[graph_[user].attrs[0]] = arrays_[user].bytes.data();
      }
    }
    return graph_.externs[graph_[id].attrs[0]]->run(operands, results, invocation_.params);
  }

  [[nodiscard]] Dims in_box(const Box& box, Dims index) const {
    for (int i = 0; i < length(index); ++i) {
      index[i] = box.starts[i] + index[i] * box.steps[i] +
                 (box.params[i] < 0 ? 0 : invocation_.params[box.params[i]]);
    }
    return index;
  }

  Dims indexed(const Node& node, int next_operand, const Dims& index) {
    Dims result = in(node, 0).shape;
    for (int i = 0; i < length(result); ++i) {
      result[i] = node.attrs[i] >= 0
                      ? index[node.attrs[i]]
                      : std::clamp<Word>(in(node, next_operand++).get(index), 0, result[i] - 1);
    }
    return result;
  }

  // Where element `index` of a view or gather lies in its operand.
  Dims source(const Node& node, Dims index) {
    switch (node.op) {
      case Op::Permute: return pick(index, inverse(node.attrs));
      case Op::Slice: return in_box(Box::of(node, node.shape), index);
      case Op::Gather: return indexed(node, 1, index);
      case Op::Window: {
        const int64_t tap = index.pop_back_val();
        index[node.attrs[0]] = index[node.attrs[0]] * node.attrs[1] + tap * node.attrs[2];
        return index;
      }
      default: return index;
    }
  }

  static void place(Array& out, Array& from, const auto& where) {
    for_each_index(from.shape, [&](const Dims& index) { out.move(where(index), from, index); });
  }

  static void accumulate(Array& out, const Dims& index, Word a, Word b) {
    out.set(index, evaluate(Op::Fma, out.dtype, out.dtype, std::array{a, b, out.get(index)}));
  }

  static void argsort(Array& keys, Array& out) {
    const Dims rows = part(out.shape, 0, length(out.shape) - 1);
    for_each_index(rows, [&](const Dims& row) {
      Dims order = range(0, keys.shape.back());
      std::ranges::sort(order, {},
                        [&](int64_t i) { return std::pair(keys.get(joined(row, Dims{i})), i); });
      for (int64_t i = 0; i < out.shape.back(); ++i) out.set(joined(row, Dims{i}), order[i]);
    });
  }

  static void fft(Array& x, Array& out) {
    const int64_t n = x.shape[length(x.shape) - 2];
    for_each_index(x.shape, [&](const Dims& index) {
      Dims at = index;
      const int64_t frequency = index[length(index) - 2];
      std::complex<double> sum;
      for (int64_t i = 0; i < n; ++i) {
        const auto read = [&](int64_t half) {
          at.end()[-2] = i;
          at.back() = half;
          return to_double(x.get(at));
        };
        const double turns = static_cast<double>(i * frequency % n) / static_cast<double>(n);
        sum += std::complex(read(0), read(1)) * std::polar(1.0, -2 * std::numbers::pi * turns);
      }
      out.set(index,
              convert(to_word(index.back() == 0 ? sum.real() : sum.imag()), DType::F64, out.dtype));
    });
  }

  void dot(const Node& node, Array& out) {
    Array& a = in(node, 0);
    const int64_t rows_end = length(a.shape) - node.attrs[1];
    for_each_index(node.shape, [&](const Dims& i) {
      for_each_index(part(a.shape, rows_end, length(a.shape)), [&](const Dims& k) {
        const Dims in_b = joined(part(i, 0, node.attrs[0]), k, part(i, rows_end, length(i)));
        accumulate(out, i, a.get(joined(part(i, 0, rows_end), k)), in(node, 1).get(in_b));
      });
    });
  }

  void encode(const Node& node, Array& out) {
    const LeftGroup group{static_cast<Coding>(node.attrs[0]), in(node, 0).shape[2]};
    for_each_index(part(node.shape, 0, 2), [&](const Dims& i) {
      encode_group(group, in(node, 0).address({i[0], i[1], 0}), out.address({i[0], i[1], 0}));
    });
  }

  void dot_of_groups(const Node& node, Array& out) {
    const auto group = LeftGroup::meeting(static_cast<Coding>(node.attrs[0]), in(node, 1).shape[2]);
    for_each_index(joined(node.shape, Dims{in(node, 0).shape[1]}), [&](const Dims& i) {
      const double term = dot_of_group(group, in(node, 0).address({i[0], i[2], 0}),
                                       in(node, 1).address({i[1], i[2], 0}));
      out.combine({i[0], i[1]}, Op::Add, to_word(term));
    });
  }

  void coded_dot(const Node& node, Array& out) {
    const auto coding = static_cast<Coding>(node.attrs[0]);
    if (has_groups(coding)) return dot_of_groups(node, out);
    Array& right = in(node, 1);
    for_each_index(node.shape, [&](const Dims& i) {
      for_each_index(part(right.shape, 2, length(right.shape)), [&](const Dims& k) {
        out.combine(i, Op::Add,
                    dot_of_words(coding, in(node, 0).address(joined(part(i, 0, length(i) - 1), k)),
                                 right.address(joined({i[0], i.back()}, k))));
      });
    });
  }

  void grouped_dot(const Node& node, Array& out) {
    Array& a = in(node, 0);
    Array& bounds = in(node, 2);
    const bool groups_rows = node.rank() == 2;
    for (int64_t group = 0; group + 1 < bounds.shape[0]; ++group) {
      const Word begin = bounds.get({group});
      const Word end = bounds.get({group + 1});
      for_each_index(joined(a.shape, Dims{node.shape.back()}), [&](const Dims& i) {
        const int64_t at = i[groups_rows ? 0 : 1];
        if (at < begin || at >= end) return;
        accumulate(out, {group, i[0], i[2]}, a.get({i[0], i[1]}),
                   in(node, 1).get({group, i[1], i[2]}));
      });
    }
  }

  void convolve(const Node& node, Array& out) {
    const bool forward = node.op == Op::Conv;
    const Dims& filter_shape = forward ? in(node, 1).shape : node.shape;
    const int spatial = node.rank() - 3;
    const Sliding sliding = Sliding::of(node);
    for_each_index(forward ? node.shape : in(node, 1).shape, [&](const Dims& y) {
      for_each_index(part(filter_shape, 2, node.rank()), [&](const Dims& tap) {
        Dims x{y[0], y[1], tap[0]};
        for (int i = 0; i < spatial; ++i) {
          x.push_back(y[3 + i] * sliding.strides[i] + tap[1 + i] * sliding.dilations[i] -
                      sliding.before[i]);
          if (x.back() < 0 || x.back() >= in(node, 0).shape[3 + i]) return;
        }
        const Dims w = joined({y[1], y[2]}, tap);
        accumulate(out, forward ? y : w, in(node, 0).get(x), in(node, 1).get(forward ? w : y));
      });
    });
  }

  void compute(const Node& node, Array& out) {
    const auto each = [&](const auto& visit) { for_each_index(node.shape, visit); };
    const auto combine = [&](int at) { return static_cast<Op>(node.attrs[at]); };
    switch (node.op) {
      case Op::Input:
        std::memcpy(out.bytes.data(), invocation_.inputs[node.attrs[0]].data, out.bytes.size());
        break;
      case Op::Constant: out.set({}, node.attrs[0]); break;
      case Op::Param: out.set({}, invocation_.params[node.attrs[0]]); break;
      case Op::Iota: each([&](const Dims& i) { out.set(i, i[0]); }); break;
      case Op::Reshape:
      case Op::Reinterpret:
      case Op::Bitcast: out.bytes = in(node, 0).bytes; break;
      case Op::Permute:
      case Op::Broadcast:
      case Op::Slice:
      case Op::Window:
      case Op::Gather:
        each([&](const Dims& i) { out.move(i, in(node, 0), source(node, i)); });
        break;
      case Op::Pad: {
        each([&](const Dims& i) { out.move(i, in(node, 1), {}); });
        Box box = Box::whole(node.shape);
        box.starts = node.attrs;
        place(out, in(node, 0), [&](const Dims& i) { return in_box(box, i); });
        break;
      }
      case Op::Concat: {
        Box box = Box::whole(node.shape);
        for (const Id id : node.operands) {
          place(out, arrays_[id], [&](const Dims& i) { return in_box(box, i); });
          box.starts[node.attrs[0]] += arrays_[id].shape[node.attrs[0]];
        }
        break;
      }
      case Op::Update:
        out.bytes = in(node, 0).bytes;
        place(out, in(node, 1), [&](const Dims& i) { return in_box(Box::of(node, {}), i); });
        break;
      case Op::Scatter:
        out.bytes = in(node, 0).bytes;
        for_each_index(in(node, 1).shape, [&](const Dims& i) {
          out.combine(indexed(node, 2, i), combine(node.rank()), in(node, 1).get(i));
        });
        break;
      case Op::Reduce:
        each([&](const Dims& i) { out.set(i, identity(combine(0), node.dtype)); });
        for_each_index(in(node, 0).shape,
                       [&](const Dims& i) { out.combine(i, combine(0), in(node, 0).get(i)); });
        break;
      case Op::Argsort: return argsort(in(node, 0), out);
      case Op::Fft: return fft(in(node, 0), out);
      case Op::Scan:
        out.bytes = in(node, 0).bytes;
        each([&](const Dims& i) {
          Dims previous = i;
          if (--previous[node.attrs[1]] >= 0) out.combine(i, combine(0), out.get(previous));
        });
        break;
      case Op::Dot: dot(node, out); break;
      case Op::GroupedDot: grouped_dot(node, out); break;
      case Op::Encode: encode(node, out); break;
      case Op::CodedDot: coded_dot(node, out); break;
      case Op::Conv:
      case Op::ConvFilterGrad: convolve(node, out); break;
      case Op::ConvInputGrad:
      case Op::Softmax:
      case Op::SoftmaxGrad:
      case Op::Attention:
      case Op::AttentionGrad:
        internal_error(name(node.op), " has to be spelled out for the interpreter");
      case Op::Extern:
      case Op::Result:
      case Op::Check: break;
      default:
        each([&](const Dims& i) {
          Small<Word> operands;
          for (const Id id : node.operands) operands.push_back(arrays_[id].get(i));
          out.set(i, evaluate(node.op, node.dtype, graph_[node.operands.back()].dtype, operands));
        });
    }
  }

  const Graph& graph_;
  const Invocation& invocation_;
  std::vector<Array> arrays_;
};

class Interpreter final : public Executable {
 public:
  explicit Interpreter(Graph graph) : graph_(std::move(graph)) {}
  [[nodiscard]] bool run(const Invocation& invocation) const override {
    return Run(graph_, invocation)();
  }
  [[nodiscard]] size_t bytes() const override { return graph_.nodes.size() * sizeof(Node); }

 private:
  Graph graph_;
};

}  // namespace

std::unique_ptr<Executable> make_interpreter(Graph graph) {
  return std::make_unique<Interpreter>(std::move(graph));
}

}  // namespace lazuli::ir
