// Gives storages their shardings, and hands those on to copies and gradients.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_like.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>
#include <torch/library.h>

#include "device/capture.h"
#include "device/device.h"
#include "device/step.h"
#include "lower/sharded_views.h"
#include "runtime/platform.h"
#include "trace/invoke.h"

namespace lazuli::device {
namespace {

using at::Tensor;

bool can_be_sharded(const Tensor& tensor) {
  return is_ours(tensor) && tensor.layout() == at::kStrided && tensor.has_storage() &&
         !tensor.key_set().has(c10::DispatchKey::Python) && !tensor._is_zerotensor() &&
         !tensor.key_set().has_any(c10::functorch_transforms_ks) &&
         !tensor.key_set().has(c10::DispatchKey::FuncTorchGradWrapper) &&
         trace::ir_type(tensor.scalar_type()) && tensor.numel() > 0 &&
         tensor.storage().nbytes() % tensor.itemsize() == 0;
}

bool is_on_a_mesh(const Tensor& tensor) {
  return can_be_sharded(tensor) && ir::is_on_a_mesh(state_of(tensor.storage()).sharding);
}

bool fills_its_storage(const Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense() && tensor.nbytes() == tensor.storage().nbytes();
}

const ir::Sharding* for_storage_of(const Tensor& tensor, ir::Sharding wanted) {
  wanted.dtype = *trace::ir_type(tensor.scalar_type());
  return lower::sharding_of_storage(trace::layout_of(tensor), wanted,
                                    static_cast<int64_t>(tensor.storage().nbytes()));
}

void shard_storage(const Tensor& tensor, const ir::Sharding& wanted) {
  static const auto op = c10::Dispatcher::singleton()
                             .findSchemaOrThrow("lazuli::shard_", "")
                             .typed<const Tensor&(const Tensor&, std::string_view, std::string_view,
                                                  at::IntArrayRef)>();
  if (!can_be_sharded(tensor) || !runtime::backend_has_own_memory()) return;
  State& state = state_of(tensor.storage());
  const ir::Sharding* sharding = for_storage_of(tensor, wanted);
  if (Recording::active() == nullptr && step::shard(state, sharding)) return;
  Dims parts;
  for (const ir::Sharding::Dim& dim : sharding->dims) parts.push_back(dim.parts);
  const Dims shape = sharding->shape();
  const trace::PlainDispatch plain;
  op.call(
      trace::tensor_on(tensor.storage(), {tensor.scalar_type(), shape, row_major_strides(shape)}),
      sharding->mesh, lower::axes_text(*sharding), {parts.data(), parts.size()});
  state.sharding = sharding;
}

class ShardGradient final : public torch::autograd::FunctionPreHook {
 public:
  ShardGradient(ir::Sharding wanted, uint32_t output)
      : wanted_(std::move(wanted)), output_(output) {}

  torch::autograd::variable_list operator()(const torch::autograd::variable_list& grads) override {
    torch::autograd::variable_list sharded = grads;
    Tensor& grad = sharded[output_];
    if (!can_be_sharded(grad) || grad.dim() != length(wanted_.dims)) return sharded;
    if (!fills_its_storage(grad)) grad = grad.contiguous();
    shard_storage(grad, wanted_);
    return sharded;
  }

 private:
  ir::Sharding wanted_;
  uint32_t output_;
};

void shard_gradients(const Tensor& tensor, const ir::Sharding& wanted) {
  auto hook = std::make_unique<ShardGradient>(wanted, tensor.output_nr());
  if (tensor.grad_fn()) return tensor.grad_fn()->add_tensor_pre_hook(std::move(hook));
  torch::autograd::impl::materialize_autograd_meta(tensor);
  auto& hooks = torch::autograd::impl::hooks(tensor);
  std::erase_if(hooks, [](const auto& old) { return dynamic_cast<ShardGradient*>(old.get()); });
  hooks.push_back(std::move(hook));
  if (tensor.grad().defined()) shard_storage(tensor.grad(), wanted);
}

}  // namespace

void define_sharding_ops() {
  auto* ours = new torch::Library(torch::Library::FRAGMENT, "lazuli", {}, __FILE__, __LINE__);
  ours->def("shard(Tensor self, str mesh, str axes, int[] parts) -> Tensor");
  ours->def("shard_(Tensor(a!) self, str mesh, str axes, int[] parts) -> Tensor(a!)");
  for (const c10::DispatchKey key : {c10::DispatchKey::CPU, c10::DispatchKey::Meta}) {
    ours->impl("shard", key,
               [](const Tensor& x, std::string_view, std::string_view, at::IntArrayRef) {
                 return x.clone();
               });
    ours->impl("shard_", key,
               [](const Tensor& x, std::string_view, std::string_view,
                  at::IntArrayRef) -> const Tensor& { return x; });  // NOLINT(bugprone-return-*)
  }
}

void shard(const Tensor& tensor, const ir::Sharding& wanted, bool with_gradients) {
  shard_storage(tensor, wanted);
  const bool may_get_one = tensor.requires_grad() || tensor.is_floating_point();
  if (with_gradients && may_get_one && !tensor.is_inference()) shard_gradients(tensor, wanted);
}

std::optional<ir::Sharding> sharding_of(const Tensor& tensor) {
  if (!is_on_a_mesh(tensor)) return std::nullopt;
  return lower::sharding_of_view(trace::layout_of(tensor), *state_of(tensor.storage()).sharding);
}

void shard_like(const Tensor& tensor, const Tensor& model) {
  const std::optional<ir::Sharding> wanted = sharding_of(model);
  if (!wanted || !can_be_sharded(tensor) || tensor.sizes() != model.sizes()) return;
  State& state = state_of(tensor.storage());
  const ir::Sharding* sharding = for_storage_of(tensor, *wanted);
  if (state.sharding == sharding) return;
  if (step::has_contents(state)) return shard_storage(tensor, *wanted);
  state.sharding = sharding;
}

void return_to_mesh(const Tensor& tensor) {
  if (!is_on_a_mesh(tensor) || !runtime::backend_has_own_memory()) return;
  State& state = state_of(tensor.storage());
  std::ignore = step::shard(state, state.sharding);
}

}  // namespace lazuli::device
