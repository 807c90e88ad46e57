// The graph: nodes in one vector, each after its operands.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/dims.h"
#include "ir/scalar.h"

namespace lazuli::ir {

using Id = int32_t;
constexpr Id kNone = -1;

// A logical array with no layout. Operands always come earlier in the graph.
struct Node {
  Op op;
  DType dtype;
  int32_t origin = -1;  // The trace operator that it came from.
  Small<Id, 3> operands;
  Dims shape;
  Dims attrs;

  [[nodiscard]] int rank() const { return length(shape); }
  [[nodiscard]] int64_t numel() const { return product(shape); }
  [[nodiscard]] int64_t bytes() const { return numel() * size_of(dtype); }
};

// An operator that something outside the compiler runs, on dense row-major arrays.
class ExternCall {
 public:
  virtual ~ExternCall() = default;
  [[nodiscard]] virtual std::string name() const = 0;
  // A call with effects, such as a random draw, is never dropped, merged or reordered.
  [[nodiscard]] virtual bool has_effects() const = 0;
  // Returns false if the operator raised. A result that nothing uses is null.
  [[nodiscard]] virtual bool run(std::span<char* const> operands, std::span<char* const> results,
                                 std::span<const Word> params) const = 0;
};

// Written in row-major order: to fresh memory, or over an input that the caller gives up.
struct Output {
  Id value;
  int replaces = -1;
};

struct Graph {
  std::vector<Node> nodes;
  std::vector<Output> outputs;
  std::vector<std::shared_ptr<const ExternCall>> externs;
  int num_inputs = 0;

  Node& operator[](Id id) { return nodes[id]; }
  const Node& operator[](Id id) const { return nodes[id]; }
  [[nodiscard]] Id size() const { return length(nodes); }

  // Whether a node must run although no output needs it.
  [[nodiscard]] bool is_root(const Node& node) const {
    return node.op == Op::Check || (node.op == Op::Extern && externs[node.attrs[0]]->has_effects());
  }

  // The i-th run of `count` attributes.
  static DimsRef part(const Node& node, int i, int count) {
    return DimsRef(node.attrs).subspan(static_cast<size_t>(i) * count, count);
  }
};

// Throws InternalError at the first node that breaks a rule of its primitive.
void verify(const Graph& graph);

std::string type_text(DType dtype, DimsRef shape);
// `notes` holds a remark for each origin, or nothing. Any text in it, or in `title`, stays text.
std::string to_text(const Graph& graph, std::span<const std::string> notes = {},
                    const std::string& title = "");
std::string to_dot(const Graph& graph, std::span<const std::string> notes = {},
                   const std::string& title = "");

}  // namespace lazuli::ir
