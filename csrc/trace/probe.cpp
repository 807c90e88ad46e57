// Finds a call's result layouts, or its error, by running eager's own kernel.
#include "trace/probe.h"

#include <ATen/EmptyTensor.h>
#include <ATen/native/ConvUtils.h>
#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>

#include <cfloat>

#include "base/error.h"
#include "base/heap.h"
#include "observe/metrics.h"
#include "trace/invoke.h"
#include "trace/miniature.h"

namespace lazuli::trace {
namespace {

// From this size, zeros are mapped: untouched pages cost nothing, and calloc would clear them.
constexpr size_t kMapFrom = size_t{64} << 10;

at::Tensor zeros(const Layout& layout) {
  const auto bytes = static_cast<size_t>(layout.span_bytes());
  const bool maps = bytes >= kMapFrom;
  void* data = maps ? mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)
                    : std::calloc(bytes + 1, 1);
  if (data == nullptr || data == MAP_FAILED)
    throw OutOfMemory(str("lazuli: cannot allocate ", bytes, " bytes"));
  const auto release = [=](void* held) { maps ? void(munmap(held, bytes)) : std::free(held); };
  return tensor_on({c10::Storage::use_byte_size_t(), bytes,
                    c10::InefficientStdFunctionContext::makeDataPtr(data, release, at::kCPU),
                    c10::GetCPUAllocator(), true},
                   layout);
}

at::Tensor without_data(const Layout& layout) {
  return at::detail::empty_strided_meta({layout.sizes.data(), layout.sizes.size()},
                                        {layout.strides.data(), layout.strides.size()},
                                        layout.dtype);
}

Probe run(const Signature& signature, std::span<const ir::Word> params,
          const std::vector<Layout>& layouts, std::span<const Argument> arguments = {}) {
  Small<at::Tensor> tensors;
  for (const Layout& layout : layouts)
    tensors.push_back(signature.op->has(kHasMeta) ? without_data(layout) : zeros(layout));
  for (const Requirement& requirement : signature.requirements) {
    if (requirement.nonzero) tensors[requirement.tensor].fill_(1);
  }
  // Zeros are no distribution to draw from.
  for (const at::Tensor& tensor : tensors) {
    if (signature.op->random) tensor.fill_(1);
  }
  Probe found;
  for (const at::Tensor& result : invoke(signature, params, tensors, arguments)) {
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

// Calls of every size share a few miniatures, so a new shape seldom runs ATen.
Probe run_or_recall(const Signature& signature, std::span<const ir::Word> params,
                    const Miniature& miniature) {
  constexpr size_t kMostRemembered = 2048;
  static std::mutex mutex;
  static auto& remembered = *new Lru<Probe>;
  uint64_t classes = 0;
  for (const Argument& argument : signature.arguments) {
    if (argument.is_number())
      classes = with_class_of(argument.value_of(params[argument.param]), classes);
  }
  Words key = miniature.key();
  key.push_back(static_cast<int64_t>(classes));
  std::unique_lock lock(mutex);
  if (const Probe* known = remembered.find(key)) return *known;
  lock.unlock();
  Probe found = run(signature, params, miniature.layouts, miniature.arguments);
  lock.lock();
  remembered.put(key, found);
  remembered.trim(kMostRemembered);
  return found;
}

std::optional<Probe> run_in_miniature(const Signature& signature,
                                      std::span<const ir::Word> params) {
  const std::optional<Miniature> miniature = Miniature::of(signature);
  if (!miniature) return std::nullopt;
  Probe found;
  try {
    found = run_or_recall(signature, params, *miniature);
  } catch (const c10::Error&) {
    return std::nullopt;  // The error should speak of the real sizes.
  }
  for (Layout& result : found.results) {
    const std::optional<Layout> large = miniature->grow(result);
    if (!large) return std::nullopt;
    result = *large;
  }
  return found.resized.empty() ? std::optional(found) : std::nullopt;
}

Probe run_at_full_size(const Signature& signature, std::span<const ir::Word> params) {
  std::vector<Layout> layouts;
  layouts.reserve(signature.tensors.size());
  for (const Argument* tensor : signature.tensors) layouts.push_back(tensor->layout);
  Probe found = run(signature, params, layouts);
  for (const Layout& result : found.results)
    note_holes_in_heap(result.defined() ? result.span_bytes() : 0);
  return found;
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
  const bool backward = call["grad_output"].present();
  // Asking does not check all that eager does, and a small convolution is as quick to run.
  constexpr int64_t kSmall = 4096;
  if (x.numel() + w.numel() + (backward ? call["grad_output"].layout.numel() : 0) <= kSmall)
    return std::nullopt;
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

// Whether every type of the call holds the number, with a sign that any operator takes.
bool is_harmless(const Signature& call, double number) {
  if (number >= 0 && number <= INT8_MAX) return true;
  const auto is_wide = [](const Layout& layout) {
    return !layout.defined() || layout.dtype == at::kFloat || layout.dtype == at::kDouble;
  };
  return (std::abs(number) <= FLT_MAX || !std::isfinite(number)) &&
         std::ranges::all_of(call.results, is_wide) &&
         std::ranges::all_of(call.tensors, is_wide, &Argument::layout);
}

}  // namespace

Probe probe(const Signature& signature, std::span<const ir::Word> params) {
  static auto& time = metrics::timer("probe");
  const metrics::Stopwatch stopwatch(time);
  const PlainDispatch plain;
  const std::optional<Probe> found = signature.op->has(kConvolves)
                                         ? ask_convolution(signature)
                                         : run_in_miniature(signature, params);
  return found ? *found : run_at_full_size(signature, params);
}

bool is_dear_to_probe(const Signature& signature) {
  // Below this, ending a step costs more than a second call does.
  constexpr int64_t kFewestElements = 4096;
  int64_t elements = 0;
  for (const Argument* tensor : signature.tensors) elements += tensor->layout.numel();
  return elements > kFewestElements && !signature.op->has(kHasMeta) &&
         !Miniature::may_shrink(*signature.op);
}

uint64_t with_class_of(double number, uint64_t classes) {
  constexpr std::array kEdges{
      -0x1.FFFFFEp127, -0x1.FEp127, -0x1p63, -0x1p31,    -65504.,       -32768., -255.,
      -128.,           -1.,         0.,      1.,         127.,          255.,    32767.,
      65504.,          0x1p31 - 1,  0x1p63,  0x1.FEp127, 0x1.FFFFFEp127};
  if (!std::isfinite(number)) return hash_mix(classes, std::isnan(number) ? 62 : 63);
  const auto* edge = std::ranges::lower_bound(kEdges, number);
  return hash_mix(classes,
                  2 * (edge - kEdges.begin()) + (edge != kEdges.end() && *edge == number ? 1 : 0));
}

bool refuses_numbers(const Signature& signature, std::span<const ir::Word> params) {
  uint64_t classes = 0;
  bool harmless = true;
  for (const Argument& argument : signature.arguments) {
    if (!argument.is_number()) continue;
    const double number = argument.value_of(params[argument.param]);
    classes = with_class_of(number, classes);
    harmless &= is_harmless(signature, number);
  }
  if (harmless || signature.was_accepted(classes)) return false;
  try {
    probe(signature, params);
  } catch (const OutOfMemory&) {
    throw;
  } catch (const std::exception&) {
    return true;
  }
  signature.note_accepted(classes);
  return false;
}

}  // namespace lazuli::trace
