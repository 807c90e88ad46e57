#include "trace/miniature.h"

namespace lazuli::trace {
namespace {

// Up to this many elements, the real thing is as quick as a miniature.
constexpr int64_t kSmallOperands = 4096;
// Small operands can still have a large result, though none larger than their outer product.
constexpr double kSmallOuterProduct = 1 << 14;

// Integer arguments that give the sizes of a tensor.
bool holds_sizes(const Operator::Parameter& parameter) {
  constexpr std::array<std::string_view, 4> kNames{"size", "input_size", "normalized_shape",
                                                   "num_weights"};
  return contains(kNames, parameter.name);
}

// The number of last dimensions that a call pools, resizes or pads.
int plane_rank(const Signature& call) {
  if (call["pad"].present()) return length(call["pad"].ints) / 2;
  const std::string& family = call.op->family;
  return family[family.find_first_of("123")] - '0';
}

bool is_small(const Signature& call) {
  int64_t elements = 0;
  double outer_product = 1;
  for (const Argument* tensor : call.tensors) {
    elements += tensor->layout.numel();
    outer_product *= static_cast<double>(tensor->layout.numel());
  }
  for (int i = 0; i < length(call.arguments); ++i) {
    if (holds_sizes(call.op->parameters[i]))
      outer_product *= static_cast<double>(product(call.arguments[i].ints));
  }
  return elements <= kSmallOperands && outer_product <= kSmallOuterProduct;
}

// Keeps the order of the strides, their ties, and whether each is below, at or above the stride
// that would leave no gap. Empty if elements overlap.
std::optional<Layout> with_sizes(const Layout& old, const Dims& sizes, bool allows_gaps) {
  Layout layout{old.dtype, sizes, old.strides};
  std::pair<int64_t, int64_t> last{0, 0};  // A stride, and what it became.
  std::pair<int64_t, int64_t> end{1, 1};   // The same for the stride that would leave no gap.
  int64_t span = 1;
  const Dims order = stride_order(old.strides);
  for (const int64_t dim : reversed(order)) {
    const int64_t stride = old.strides[dim];
    if (stride != last.first) {
      const int64_t next = stride > end.first ? std::max(end.second, last.second) + 1
                                              : end.second - (stride < end.first ? 1 : 0);
      if (next <= last.second || (stride != end.first && !allows_gaps)) return std::nullopt;
      last = {stride, next};
    }
    layout.strides[dim] = last.second;
    if (old.sizes[dim] <= 1 || stride == 0) continue;
    if (stride < span) return std::nullopt;
    span += stride * (old.sizes[dim] - 1);
    end = {stride * old.sizes[dim], last.second * sizes[dim]};
  }
  return layout;
}

}  // namespace

bool Miniature::may_shrink(const Operator& op) {
  // An out= tensor's stand-in would not be the sum of the parts'.
  const bool joins = op.has(kJoinsAlongDim) && op.returned_parameters[0] < 0;
  return op.pointwise || joins || op.has(kAnySizes | kAnyPlanes | kAnyButDim | kAnyPositions);
}

std::optional<Miniature> Miniature::of(const Signature& call) {
  const Operator& op = *call.op;
  if (!may_shrink(op) || is_small(call)) return std::nullopt;
  Miniature miniature(call);
  Small<Dims*> size_arguments;
  for (int i = 0; i < length(call.arguments); ++i) {
    if (holds_sizes(op.parameters[i])) size_arguments.push_back(&miniature.arguments[i].ints);
  }
  const auto note = [&](const Dims& sizes) {
    for (int dim = 0; dim < length(sizes); ++dim) {
      if (!miniature.is_kept(dim, length(sizes))) miniature.small_[sizes[dim]] = sizes[dim];
    }
  };
  for (const Argument* tensor : call.tensors) note(tensor->layout.sizes);
  for (const Dims* sizes : size_arguments) note(*sizes);
  // Sizes of 0, 1 and 2 stay. The others stay different, and in their order.
  for (int64_t next = 3; auto& [size, stand_in] : miniature.small_) {
    if (size > 2) stand_in = next++;
    miniature.large_[stand_in] = size;
  }
  for (Dims* sizes : size_arguments) *sizes = miniature.shrunk(*sizes);
  for (const Argument* tensor : call.tensors) {
    const auto layout = with_sizes(tensor->layout, miniature.shrunk(tensor->layout.sizes), true);
    if (!layout) return std::nullopt;
    miniature.layouts.push_back(*layout);
  }
  for (int i = 0; i < length(call.arguments) && op.has(kAnyPositions); ++i) {
    if (op.parameters[i].name != "HxW") continue;
    const auto positions = [](const Dims& sizes) { return product(DimsRef(sizes).subspan(2)); };
    const Dims& sizes = call["input"].layout.sizes;
    if (sizes.size() < 2 || call.arguments[i].ints[0] != positions(sizes)) return std::nullopt;
    miniature.arguments[i].ints[0] = positions(miniature.shrunk(sizes));
  }
  return miniature;
}

std::optional<Layout> Miniature::grow(const Layout& result) const {
  Dims sizes = result.sizes;
  for (int dim = 0; dim < result.rank(); ++dim) {
    if (const int64_t sum = joined_size(dim, result.rank()); sum > 0) {
      sizes[dim] = sum;
    } else if (sizes[dim] > 1 && !is_kept(dim, result.rank())) {
      if (!large_.contains(sizes[dim])) return std::nullopt;
      sizes[dim] = large_.at(sizes[dim]);
    }
  }
  if (auto dense = with_sizes(result, sizes, false)) return dense;
  // Eager leaves a gap only by copying an operand's strides.
  std::optional<Layout> copied;
  for (int i = 0; i < length(layouts); ++i) {
    if (layouts[i].sizes != result.sizes || layouts[i].strides != result.strides) continue;
    const Dims& strides = call_->tensors[i]->layout.strides;
    if (copied && copied->strides != strides) return std::nullopt;
    copied = {result.dtype, sizes, strides};
  }
  return copied;
}

Words Miniature::key() const {
  Words words{reinterpret_cast<int64_t>(call_->op), static_cast<int64_t>(call_->default_dtype)};
  const auto add_all = [&](const auto& values) {
    words.push_back(length(values));
    words.insert(words.end(), values.begin(), values.end());
  };
  const auto add = [&](const auto& self, const Argument& argument) -> void {
    words.insert(words.end(), {argument.kind, static_cast<int64_t>(argument.layout.dtype),
                               argument.is_unsigned, length(argument.items)});
    add_all(argument.ints);
    add_all(argument.text);
    for (const Argument& item : argument.items) self(self, item);
  };
  for (const Argument& argument : arguments) add(add, argument);
  for (const Layout& layout : layouts) {
    add_all(layout.sizes);
    add_all(layout.strides);
  }
  return words;
}

bool Miniature::is_kept(int dim, int rank) const {
  if (call_->op->has(kAnyPlanes)) return dim >= rank - plane_rank(*call_);
  if (call_->op->has(kAnyPositions)) return dim < 2;
  if (!call_->op->has(kAnyButDim)) return false;
  const Dims& named = (*call_)[(*call_)["dim"].present() ? "dim" : "dims"].ints;
  return contains(named, dim) || contains(named, dim - rank);
}

Dims Miniature::shrunk(Dims sizes) const {
  for (int dim = 0; dim < length(sizes); ++dim) {
    if (!is_kept(dim, length(sizes))) sizes[dim] = small_.at(sizes[dim]);
  }
  return sizes;
}

// The real size of the result's dimension if operands are joined along it; otherwise 0.
int64_t Miniature::joined_size(int dim, int rank) const {
  if (!call_->op->has(kJoinsAlongDim)) return 0;
  const int64_t named = (*call_)["dim"].ints[0];
  if (named != dim && named != dim - rank) return 0;
  int64_t sum = 0;
  for (const Argument& part : (*call_)["tensors"].items) {
    // A part of lower rank is stacked, or is an empty vector, which cat skips.
    sum += part.layout.rank() == rank ? part.layout.sizes[dim] : part.layout.numel() > 0 ? 1 : 0;
  }
  return sum;
}

}  // namespace lazuli::trace
