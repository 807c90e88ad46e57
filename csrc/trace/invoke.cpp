// Calls an ATen operator with the arguments that a signature describes.
#include "trace/invoke.h"

#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DefaultDtype.h>

#include "base/error.h"
#include "trace/draws.h"

namespace lazuli::trace {
namespace {

c10::Scalar scalar_of(const Argument& argument, ir::Word word) {
  if (argument.layout.dtype == ScalarType::Bool) return word != 0;
  if (argument.is_unsigned) return static_cast<uint64_t>(word);
  return argument.word_type() == ir::DType::F64 ? c10::Scalar(ir::to_double(word)) : word;
}

template <class T>
c10::List<T> list_of(const auto& items, const auto& convert) {
  c10::List<T> list;
  for (const auto& item : items) list.push_back(convert(item));
  return list;
}

c10::IValue value_of(const Argument& argument, std::span<const ir::Word> params,
                     std::span<const at::Tensor> tensors) {
  const auto item = [&](const Argument& inner) { return value_of(inner, params, tensors); };
  switch (argument.kind) {
    case Argument::None: return {};
    case Argument::Undefined: return at::Tensor();
    case Argument::Tensor: return tensors[argument.tensor];
    case Argument::Number: return scalar_of(argument, params[argument.param]);
    case Argument::Wrapped:
      return at::native::wrapped_scalar_tensor(scalar_of(argument, params[argument.param]));
    case Argument::HostScalar:
      return at::detail::scalar_tensor_static(scalar_of(argument, params[argument.param]),
                                              argument.layout.dtype, at::kCPU);
    case Argument::Int: return argument.ints[0];
    case Argument::Bool: return argument.ints[0] != 0;
    case Argument::Ints: return list_of<int64_t>(argument.ints, std::identity());
    case Argument::Bools: return list_of<bool>(argument.ints, [](int64_t i) { return i != 0; });
    case Argument::Floats: return list_of<double>(argument.ints, ir::to_double);
    case Argument::Text: return argument.text;
    case Argument::Device: return c10::Device(at::kCPU);
    case Argument::Tensors:
      return list_of<at::Tensor>(argument.items, [&](const auto& i) { return item(i).toTensor(); });
    default:
      return list_of<std::optional<at::Tensor>>(argument.items, [&](const Argument& inner) {
        return inner.present() ? std::optional(item(inner).toTensor()) : std::nullopt;
      });
  }
}

// The default dtype may have changed since the operator was recorded.
class DefaultDtype {
 public:
  explicit DefaultDtype(ScalarType wanted) : changed_(before_ != wanted) {
    if (changed_) c10::set_default_dtype(c10::scalarTypeToTypeMeta(wanted));
  }
  DefaultDtype(const DefaultDtype&) = delete;
  DefaultDtype& operator=(const DefaultDtype&) = delete;
  ~DefaultDtype() {
    if (changed_) c10::set_default_dtype(before_);
  }

 private:
  caffe2::TypeMeta before_ = c10::get_default_dtype();
  bool changed_;
};

c10::impl::LocalDispatchKeySet plain_keys() {
  using c10::DispatchKey;
  c10::impl::PODLocalDispatchKeySet keys{};
  keys.set_included(c10::DispatchKeySet(DispatchKey::BackendSelect));
  keys.set_excluded(c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                    c10::python_ks);
  return keys;
}

// On all threads, and in vectors.
bool is_met_in_bulk(const Requirement& requirement, const Layout& layout, const char* data) {
  const PlainDispatch plain;
  Layout distinct = layout;
  for (int dim = 0; dim < layout.rank(); ++dim) {
    if (layout.strides[dim] == 0) distinct.sizes[dim] = 1;
  }
  const Dims order = stride_order(layout.strides);
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): it is only read.
  at::Tensor x =
      tensor_on(borrowed_storage(const_cast<char*>(data), layout.span_bytes()), layout.dtype,
                pick(distinct.sizes, order), pick(layout.strides, order), 0);
  if (requirement.also_allowed) {
    x = x.to(at::kLong);
    x = x.masked_fill(x.eq(*requirement.also_allowed), requirement.low);
  }
  const auto [least, most] = x.aminmax();
  const auto is_inside = [&](auto low, auto high) {
    using Number = decltype(low);
    return low >= static_cast<Number>(requirement.low) &&
           high <= static_cast<Number>(requirement.high) &&
           (!requirement.nonzero || low > 0 || x.count_nonzero().item<int64_t>() == x.numel());
  };
  return x.is_floating_point() ? is_inside(least.item<double>(), most.item<double>())
                               : is_inside(least.item<int64_t>(), most.item<int64_t>());
}

}  // namespace

PlainDispatch::PlainDispatch() : keys_(plain_keys()) {}

at::Tensor tensor_on(c10::Storage storage, ScalarType dtype, DimsRef sizes, DimsRef strides,
                     int64_t offset) {
  const c10::DispatchKeySet keys(storage.device_type() == at::kCPU ? c10::DispatchKey::CPU
                                                                   : c10::DispatchKey::PrivateUse1);
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys,
                                                               c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(c10::IntArrayRef(sizes.data(), sizes.size()),
                                                      {strides.data(), strides.size()}, offset);
  return tensor;
}

c10::Storage borrowed_storage(void* data, int64_t bytes) {
  return {c10::Storage::use_byte_size_t(), static_cast<size_t>(bytes),
          c10::DataPtr(data, at::kCPU)};
}

void copy_into(const at::Tensor& to, const at::Tensor& from) {
  at::Tensor target = to;
  at::Tensor source = from;
  for (int64_t dim = 0; dim < to.dim(); ++dim) {
    if (to.stride(dim) != 0 || to.size(dim) <= 1) continue;
    target = target.narrow(dim, 0, 1);
    source = source.narrow(dim, 0, 1);
  }
  target.copy_(source);
}

Small<at::Tensor> invoke(const Signature& signature, std::span<const ir::Word> params,
                         std::span<const at::Tensor> tensors, std::span<const Argument> arguments) {
  const DefaultDtype default_dtype(signature.default_dtype);
  torch::jit::Stack stack;
  for (const Argument& argument : arguments.empty() ? signature.arguments : arguments) {
    stack.push_back(value_of(argument, params, tensors));
  }
  if (!draw_faster(*signature.op, stack)) signature.op->handle->callBoxed(stack);
  Small<at::Tensor> results;
  for (int i = 0; i < length(stack); ++i) {
    if (signature.op->returned_parameters[i] >= 0) continue;
    results.push_back(stack[i].isTensor() ? std::move(stack[i]).toTensor() : at::Tensor());
  }
  return results;
}

bool is_met(const Requirement& requirement, const Layout& layout, const char* data) {
  // Fewer elements take less time one by one than a call of ATen does.
  constexpr int64_t kFewestInBulk = 1024;
  if (layout.numel() >= kFewestInBulk) return is_met_in_bulk(requirement, layout, data);
  const ir::DType type = *ir_type(layout.dtype);
  const auto allowed = [&](ir::Word word) {
    if (is_float(type)) {
      return ir::to_double(word) >= static_cast<double>(requirement.low) &&
             ir::to_double(word) <= static_cast<double>(requirement.high);
    }
    return word == requirement.also_allowed ||
           (word >= requirement.low && word <= requirement.high &&
            (word != 0 || !requirement.nonzero));
  };
  const auto walk = [&](const auto& self, int dim, const char* at) -> bool {
    if (dim == layout.rank()) return allowed(ir::load(at, type));
    const int64_t count =
        layout.strides[dim] == 0 ? std::min<int64_t>(layout.sizes[dim], 1) : layout.sizes[dim];
    for (int64_t i = 0; i < count; ++i) {
      if (!self(self, dim + 1, at + i * layout.strides[dim] * size_of(type))) return false;
    }
    return true;
  };
  return walk(walk, 0, data);
}

}  // namespace lazuli::trace
