// The rules that each primitive's operands and attributes must keep.
#include "base/error.h"
#include "ir/attention.h"

namespace lazuli::ir {
namespace {

bool broadcasts_to(const Node& from, const Dims& shape) {
  const int skipped = length(shape) - from.rank();
  for (int i = 0; skipped >= 0 && i < from.rank(); ++i) {
    if (from.shape[i] != 1 && from.shape[i] != shape[skipped + i]) return false;
  }
  return skipped >= 0;
}

bool box_fits(const Box& box, const Dims& shape) {
  if (product(box.sizes) == 0) return true;
  for (int i = 0; i < length(shape); ++i) {
    const auto [low, high] =
        std::minmax({box.starts[i], box.starts[i] + (box.sizes[i] - 1) * box.steps[i]});
    if (low < 0 || high >= shape[i]) return false;
  }
  return true;
}

class Verifier {
 public:
  Verifier(const Graph& graph, Id id) : graph_(graph), node_(graph[id]), id_(id) {}

  void run() const {
    for (const Id id : node_.operands) require(id >= 0 && id < id_, "operands come earlier");
    for (const int64_t size : node_.shape) require(size >= 0, "sizes are not negative");
    if (is_elementwise(node_.op)) {
      elementwise();
    } else {
      array();
    }
  }

 private:
  [[nodiscard]] const Node& operand(int i) const { return graph_[node_.operands[i]]; }

  void require(bool holds, const char* rule) const {
    if (holds) return;
    std::vector<std::string> types;
    for (const Id id : node_.operands) {
      types.push_back(id >= 0 && id < id_ ? type_text(graph_[id].dtype, graph_[id].shape) : "?");
    }
    internal_error("%", id_, " = ", name(node_.op), "(", join(types, ", "), ") {",
                   join(node_.attrs), "} : ", type_text(node_.dtype, node_.shape),
                   " breaks the rule: ", rule);
  }

  void elementwise() const {
    const Op op = node_.op;
    require(length(node_.operands) == arity(op), "the number of operands");
    const DType type = operand(arity(op) - 1).dtype;
    for (int i = 0; i < arity(op); ++i) {
      require(broadcasts_to(operand(i), node_.shape), "operands broadcast to the result");
      const bool is_condition = op == Op::Select && i == 0;
      require(operand(i).dtype == (is_condition ? DType::Bool : type), "operands have one type");
    }
    if (op == Op::Convert) return;
    if (op == Op::Reinterpret) {
      require(size_of(type) == size_of(node_.dtype), "types of one size");
      return;
    }
    require(node_.dtype == (is_comparison(op) ? DType::Bool : type), "the result's type");
    require(op == Op::Select || !is_half(type), "no arithmetic in 16-bit floats");
    if (has_trait(op, trait::kFloatsOnly)) require(is_float(type), "floats only");
    if (has_trait(op, trait::kNoFloats)) require(!is_float(type), "no floats");
  }

  void indexed(const Node& array, const Dims& space, int first_index) const {
    int next = first_index;
    for (int i = 0; i < array.rank(); ++i) {
      const int64_t follows = node_.attrs[i];
      if (follows >= 0) {
        require(follows < length(space) && space[follows] <= array.shape[i], "dimensions fit");
        continue;
      }
      require(next < length(node_.operands), "an index for each indexed dimension");
      require(operand(next).dtype == DType::I64 && broadcasts_to(operand(next), space),
              "indices are i64 and broadcast");
      ++next;
    }
  }

  void product_operands() const {
    require(is_float(node_.dtype) && operand(0).dtype == operand(1).dtype, "one float type");
    const Dims& a = operand(0).shape;
    const Dims& b = operand(1).shape;
    if (node_.op == Op::Conv || node_.op == Op::ConvInputGrad) {
      const int64_t channels = b[node_.op == Op::Conv ? 2 : 1];
      require(a.size() == b.size() && a[1] == b[0] && a[2] == channels,
              "groups and channels agree");
    } else if (node_.op == Op::ConvFilterGrad) {
      require(a.size() == b.size() && a[0] == b[0] && a[1] == b[1], "batch and groups agree");
    } else if (node_.op == Op::GroupedDot) {
      const int64_t groups = b.size() == 3 ? b[0] : node_.shape[0];
      require(a.size() == 2 && a[1] == b[b.size() - 2] && operand(2).dtype == DType::I32 &&
                  operand(2).shape == Dims{groups + 1} && operand(1).numel() > 0,
              "matrices agree, and each group has its bounds");
    } else {
      const int64_t batch = node_.attrs[0];
      require(std::equal(a.begin(), a.begin() + batch, b.begin()) &&
                  std::equal(a.end() - node_.attrs[1], a.end(), b.begin() + batch),
              "batch and summed dimensions agree");
    }
  }

  void coded_operands() const {
    const auto coding = static_cast<Coding>(node_.attrs[0]);
    const Dims& a = operand(0).shape;
    const Dims& b = operand(1).shape;
    require(operand(0).dtype == DType::I32 && operand(1).dtype == DType::I32, "takes words");
    require(b.size() > 2 && operand(1).numel() > 0, "sums something");
    if (has_groups(coding)) {
      require(a[1] == b[1] && a[2] == LeftGroup::meeting(coding, b[2]).words(), "groups agree");
      return;
    }
    require(a.size() >= b.size() && a[0] == b[0] &&
                std::equal(b.begin() + 2, b.end(), a.end() - (length(b) - 2)),
            "batch and summed dimensions agree");
    require(node_.attrs[1] == 0 || b.back() % node_.attrs[1] == 0, "blocks are whole");
  }

  void attention_operands() const {
    auto a = Attention<const Node*>::of(node_, [&](int i) { return &operand(i); });
    const int rank = a.query->rank();
    require(rank >= 3 && a.key->rank() == rank - 1 && a.value->rank() == rank - 1 &&
                std::equal(a.key->shape.begin(), a.key->shape.end() - 2, a.query->shape.begin()) &&
                std::equal(a.key->shape.begin(), a.key->shape.end() - 1, a.value->shape.begin()) &&
                a.key->shape.back() == a.query->shape.back(),
            "batches, keys and features agree");
    Dims scores = a.query->shape;
    scores.back() = a.slots != nullptr ? a.slots->shape.back() : a.key->shape[rank - 3];
    require(a.slots == nullptr ||
                (a.grad == nullptr && a.slots->rank() == rank - 2 &&
                 broadcasts_to(*a.slots, joined(to_dims(DimsRef(scores).first(rank - 3)),
                                                Dims{scores.back()}))),
            "slots are a table for each batch, with no gradient");
    for (const Node* each : {a.scale, a.bias, a.hidden, a.fill, a.keep, a.peak, a.share,
                             a.along_output, a.grad_scale, a.grad_fill, a.first, a.end}) {
      require(each == nullptr || broadcasts_to(*each, scores), "operands broadcast to the scores");
    }
  }

  void array() const {
    if (has_trait(node_.op, trait::kPlaces)) {
      require(operand(1).dtype == node_.dtype, "operands have the result's type");
    }
    switch (node_.op) {
      case Op::Reshape: require(operand(0).numel() == node_.numel(), "as many elements"); break;
      case Op::Bitcast: require(operand(0).bytes() == node_.bytes(), "as many bytes"); break;
      case Op::Broadcast: require(broadcasts_to(operand(0), node_.shape), "broadcasts"); break;
      case Op::Permute:
        require(std::ranges::is_permutation(node_.attrs, range(0, operand(0).rank())),
                "a permutation");
        break;
      case Op::Slice:
        require(box_fits(Box::of(node_, node_.shape), operand(0).shape), "the box fits");
        break;
      case Op::Update:
        require(box_fits(Box::of(node_, operand(1).shape), node_.shape), "the box fits");
        break;
      case Op::Pad: {
        Box box = Box::whole(operand(0).shape);
        box.starts = node_.attrs;
        require(box_fits(box, node_.shape) && operand(1).rank() == 0, "pads outwards, by a scalar");
        break;
      }
      case Op::Concat:
        for (const Id id : node_.operands) {
          Dims shape = graph_[id].shape;
          shape[node_.attrs[0]] = node_.shape[node_.attrs[0]];
          require(shape == node_.shape && graph_[id].dtype == node_.dtype, "parts agree");
        }
        break;
      case Op::Gather: indexed(operand(0), node_.shape, 1); break;
      case Op::Scatter: indexed(operand(0), operand(1).shape, 2); break;
      case Op::Reduce:
      case Op::Scan: require(!is_half(node_.dtype), "no arithmetic in 16-bit floats"); break;
      case Op::SoftmaxGrad:
        require(operand(1).shape == node_.shape && operand(1).dtype == node_.dtype,
                "operands agree");
        [[fallthrough]];
      case Op::Softmax: require(node_.dtype >= DType::F32, "takes wide floats"); break;
      case Op::Argsort:
        require(!is_float(operand(0).dtype) && node_.shape.back() <= operand(0).shape.back(),
                "takes some of a row of integers");
        break;
      case Op::Fft:
        require(node_.dtype >= DType::F32 && node_.rank() >= 2 && node_.shape.back() == 2,
                "takes pairs of wide floats");
        break;
      case Op::Dot:
      case Op::GroupedDot:
      case Op::Conv:
      case Op::ConvInputGrad:
      case Op::ConvFilterGrad: product_operands(); break;
      case Op::Encode:
        require(operand(0).dtype == DType::F32 && operand(0).shape[2] % 8 == 0, "takes groups");
        break;
      case Op::CodedDot: coded_operands(); break;
      case Op::Attention:
      case Op::AttentionGrad: attention_operands(); break;
      case Op::Result:
        require(operand(0).op == Op::Extern || is_attention(operand(0).op), "reads a call");
        break;
      case Op::Check: require(operand(0).dtype == DType::Bool, "takes a bool"); break;
      default: break;
    }
  }

  const Graph& graph_;
  const Node& node_;
  Id id_;
};

}  // namespace

void verify(const Graph& graph) {
  for (Id id = 0; id < graph.size(); ++id) Verifier(graph, id).run();
  for (const Output& output : graph.outputs) {
    LAZULI_ASSERT(output.value >= 0 && output.value < graph.size());
  }
}

}  // namespace lazuli::ir
