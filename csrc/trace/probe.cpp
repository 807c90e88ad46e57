#include "trace/probe.h"

#include <ATen/native/ConvUtils.h>
#include <c10/core/CPUAllocator.h>

#include <map>

#include "base/error.h"
#include "observe/metrics.h"
#include "trace/invoke.h"

namespace lazuli::trace {
namespace {

// Below this many elements the real thing is as quick as a miniature.
constexpr int64_t kSmall = 4096;

// Untouched pages from calloc cost nothing, however large the tensor.
at::Tensor zeros(const Layout& layout) {
  const auto bytes = static_cast<size_t>(layout.span_bytes());
  void* data = std::calloc(bytes + 1, 1);
  if (data == nullptr) throw OutOfMemory(str("lazuli: cannot allocate ", bytes, " bytes"));
  return tensor_on({c10::Storage::use_byte_size_t(),
                    bytes,
                    {data, data, std::free, at::kCPU},
                    c10::GetCPUAllocator(),
                    true},
                   layout);
}

Probe run(const Signature& signature, std::span<const ir::Word> params,
          const std::vector<Layout>& layouts) {
  Small<at::Tensor> tensors;
  for (const Layout& layout : layouts) tensors.push_back(zeros(layout));
  for (const Requirement& requirement : signature.requirements) {
    if (requirement.nonzero) tensors[requirement.tensor].fill_(1);
  }
  Probe found;
  for (const at::Tensor& result : invoke(signature, params, tensors)) {
    TORCH_CHECK_NOT_IMPLEMENTED(
        !result.defined() || (result.layout() == at::kStrided && !result.is_nested() &&
                              !result.is_conj() && !result.is_neg()),
        "only plain dense results can be traced");
    found.results.push_back(layout_of(result));
  }
  for (int i = 0; i < length(tensors); ++i) {
    if (layout_of(tensors[i]) != layouts[i]) found.resized.emplace_back(i, layout_of(tensors[i]));
  }
  return found;
}

// Operators whose results have only sizes that their operands have, and whose choice of strides
// does not depend on how large those are.
bool treats_sizes_alike(const Operator& op) {
  static const std::vector<std::string_view> families{
      "mm",
      "addmm",
      "bmm",
      "baddbmm",
      "copy",
      "clone",
      "fill",
      "zero",
      "masked_fill",
      "sum",
      "mean",
      "amax",
      "amin",
      "max",
      "min",
      "argmax",
      "argmin",
      "any",
      "all",
      "var",
      "std",
      "var_mean",
      "linalg_vector_norm",
      "cumsum",
      "_softmax",
      "_log_softmax",
      "_softmax_backward_data",
      "_log_softmax_backward_data",
      "native_batch_norm",
      "native_batch_norm_backward",
      "embedding",
      "index_select",
      "nll_loss_forward",
      "nll_loss_backward",
      "gelu",
      "gelu_backward",
      "hardtanh",
      "hardtanh_backward",
      "hardswish",
      "hardswish_backward",
      "leaky_relu",
      "leaky_relu_backward",
      "threshold_backward",
      "tril",
      "triu",
      "_scaled_dot_product_flash_attention_for_cpu",
      "_scaled_dot_product_flash_attention_for_cpu_backward",
      "_fused_adam",
      "_fused_adamw",
      "_fused_sgd"};
  return op.pointwise || contains(families, op.family);
}

// Stands each size above 2 in for a small one, keeping different sizes different.
class Miniature {
 public:
  explicit Miniature(const std::vector<Layout>& layouts) {
    for (const Layout& layout : layouts) {
      for (const int64_t size : layout.sizes) small_[size] = size;
    }
    int64_t next = 3;
    for (auto& [size, stand_in] : small_) {
      if (size > 2) stand_in = next++;
      large_[stand_in] = size;
    }
  }

  [[nodiscard]] std::optional<Layout> shrink(const Layout& layout) const {
    return scale(layout, small_, true);
  }
  [[nodiscard]] std::optional<Layout> grow(const Layout& layout) const {
    return scale(layout, large_, false);
  }

 private:
  // Keeps the order of the strides, their ties, and whether each dimension follows the last without
  // a gap.
  static std::optional<Layout> scale(Layout layout, const std::map<int64_t, int64_t>& sizes,
                                     bool allows_gaps) {
    const Layout old = layout;
    for (int64_t& size : layout.sizes) {
      if (size > 1 && !sizes.contains(size)) return std::nullopt;
      if (size > 1) size = sizes.at(size);
    }
    std::pair<int64_t, int64_t> last{0, 0};  // A stride, and what it became.
    std::pair<int64_t, int64_t> end{1, 1};   // The same for the stride that would leave no gap.
    const Dims order = stride_order(old.strides);
    for (const int64_t dim : reversed(order)) {
      const int64_t stride = old.strides[dim];
      if (stride != last.first) {
        if (stride < end.first || (stride > end.first && !allows_gaps)) return std::nullopt;
        last = {stride, stride == end.first ? end.second : std::max(end.second, last.second) + 1};
      }
      layout.strides[dim] = last.second;
      if (old.sizes[dim] <= 1 || stride == 0) continue;
      if (stride < end.first) return std::nullopt;
      end = {stride * old.sizes[dim], last.second * layout.sizes[dim]};
    }
    return layout;
  }

  std::map<int64_t, int64_t> small_, large_;
};

std::optional<Probe> run_in_miniature(const Signature& signature, std::span<const ir::Word> params,
                                      std::vector<Layout> layouts) {
  const Miniature miniature(layouts);
  for (Layout& layout : layouts) {
    const std::optional<Layout> small = miniature.shrink(layout);
    if (!small) return std::nullopt;
    layout = *small;
  }
  Probe found;
  try {
    found = run(signature, params, layouts);
  } catch (const c10::Error&) {
    return std::nullopt;  // The error should speak of the real sizes.
  }
  for (Layout& result : found.results) {
    const std::optional<Layout> large = miniature.grow(result);
    if (!large) return std::nullopt;
    result = *large;
  }
  return found.resized.empty() ? std::optional(found) : std::nullopt;
}

// A convolution's layout depends on the library that eager would pick, and eager can be asked.
std::optional<Probe> ask_convolution(const Signature& call) {
  const Layout& x = call["input"].layout;
  const Layout& w = call["weight"].layout;
  const Argument& bias = call["bias"];
  const Dims& stride = call["stride"].ints;
  const Dims& padding = call["padding"].ints;
  const Dims& dilation = call["dilation"].ints;
  const auto is_pair = [](const Dims& values) { return values.size() == 2; };
  const bool backward = call.op->family == "convolution_backward";
  if (call.op->returned_parameters[0] >= 0 || x.rank() != 4 || w.rank() != 4 ||
      x.dtype != w.dtype || !c10::isFloatingType(x.dtype) || x.numel() == 0 ||
      call["transposed"].ints[0] != 0 || !is_pair(stride) || !is_pair(padding) ||
      !is_pair(dilation) || (bias.present() && bias.layout.dtype != x.dtype)) {
    return std::nullopt;
  }
  const auto symbolic = [](const Dims& values) {
    return c10::fromIntArrayRefSlow(c10::IntArrayRef(values.data(), values.size()));
  };
  const at::Tensor input = zeros(x);
  const at::Tensor weight = zeros(w);
  const at::native::ConvBackend backend = at::native::select_conv_backend(
      input, weight, bias.present() ? std::optional(zeros(bias.layout)) : std::nullopt,
      symbolic(stride), symbolic(padding), symbolic(dilation), false,
      symbolic(call["output_padding"].ints), call["groups"].ints[0], std::nullopt);
  if (backend != at::native::ConvBackend::Mkldnn && backend != at::native::ConvBackend::Slow2d)
    return std::nullopt;
  const bool channels_last = at::native::_determine_backend_memory_format(input, weight, backend) ==
                             at::MemoryFormat::ChannelsLast;
  const auto laid_out = [&](const Dims& sizes) {
    return Layout{x.dtype, sizes,
                  dense_strides(sizes, channels_last ? Dims{0, 2, 3, 1} : range(0, 4))};
  };
  Dims sizes{x.sizes[0], w.sizes[0]};
  for (int i = 0; i < 2; ++i) {
    sizes.push_back(
        (x.sizes[2 + i] + 2 * padding[i] - dilation[i] * (w.sizes[2 + i] - 1) - 1) / stride[i] + 1);
  }
  // Where dimensions of size 1 leave a choice of strides, the libraries differ.
  if (channels_last &&
      (contains(DimsRef(sizes).subspan(1), 1) || (backward && contains(w.sizes, 1))))
    return std::nullopt;
  if (!backward) return Probe{{laid_out(sizes)}, {}};
  const Layout& grad = call["grad_output"].layout;
  if (grad.sizes != sizes || grad.dtype != x.dtype) return std::nullopt;
  const Dims& wanted = call["output_mask"].ints;
  return Probe{
      {wanted[0] != 0 ? laid_out(x.sizes) : Layout(), wanted[1] != 0 ? laid_out(w.sizes) : Layout(),
       wanted[2] != 0 ? Layout{x.dtype, {w.sizes[0]}, {1}} : Layout()},
      {}};
}

}  // namespace

Probe probe(const Signature& signature, std::span<const ir::Word> params) {
  static auto& time = metrics::timer("probe");
  const metrics::Stopwatch stopwatch(time);
  const PlainDispatch plain;
  std::vector<Layout> layouts;
  int64_t elements = 0;
  for (const Argument* tensor : signature.tensors) {
    layouts.push_back(tensor->layout);
    elements += tensor->layout.numel();
  }
  std::optional<Probe> found;
  if (elements > kSmall && treats_sizes_alike(*signature.op)) {
    found = run_in_miniature(signature, params, layouts);
  } else if (elements > kSmall && (signature.op->family == "convolution" ||
                                   signature.op->family == "convolution_backward")) {
    found = ask_convolution(signature);
  }
  return found ? *found : run(signature, params, layouts);
}

}  // namespace lazuli::trace
