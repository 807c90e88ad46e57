// The collectives of data parallelism, as the last operator of an XLA program.
//
// Each ends its step. So the processes meet in the order of their calls, whatever else their
// programs hold, and none waits for a collective that another has only recorded.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_like.h>
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "device/capture.h"
#include "device/device.h"
#include "device/step.h"
#include "runtime/platform.h"
#include "trace/invoke.h"
#include "xla/client.h"

namespace lazuli::device {
namespace {

at::Tensor combined(const at::Tensor& x, ir::Op combine) {
  static const auto op = [] {
    auto* ours = new torch::Library(torch::Library::FRAGMENT, "lazuli", {}, __FILE__, __LINE__);
    ours->def("all_reduce(Tensor self, int combine) -> Tensor");
    ours->impl("all_reduce", c10::DispatchKey::Meta,
               [](const at::Tensor& like, int64_t) { return at::empty_like(like); });
    ours->impl("all_reduce", c10::DispatchKey::CPU, [](const at::Tensor&, int64_t) -> at::Tensor {
      TORCH_CHECK(false, "XLA has not run this step, so its collective has not taken place");
    });
    return c10::Dispatcher::singleton()
        .findSchemaOrThrow("lazuli::all_reduce", "")
        .typed<at::Tensor(const at::Tensor&, int64_t)>();
  }();
  return op.call(x, static_cast<int64_t>(combine));
}

std::optional<ir::Op> combiner_of(const c10d::ReduceOp& reduction, const at::Tensor& x) {
  if (x.scalar_type() == at::kBool) return std::nullopt;
  switch (reduction.op_) {
    case c10d::ReduceOp::SUM: return ir::Op::Add;
    case c10d::ReduceOp::PRODUCT: return ir::Op::Mul;
    case c10d::ReduceOp::MIN: return ir::Op::Min;
    case c10d::ReduceOp::MAX: return ir::Op::Max;
    case c10d::ReduceOp::AVG:
      return x.is_floating_point() ? std::optional(ir::Op::Add) : std::nullopt;
    default: return std::nullopt;
  }
}

// A sum of integers keeps every bit.
at::Tensor as_integers(const at::Tensor& x) {
  constexpr std::array kTypes{at::kByte, at::kShort, at::kInt, at::kLong};
  return x.view(kTypes[std::countr_zero(x.itemsize())]);
}

}  // namespace

bool run_among_replicas(const c10::OperatorHandle& handle, std::span<const c10::IValue> arguments) {
  const std::string& name = handle.schema().name();
  const bool broadcasts = name == "c10d::broadcast_";
  if ((!broadcasts && name != "c10d::allreduce_") || !runtime::backend_has_own_memory() ||
      Recording::active() != nullptr || arguments[0].toListRef().size() != 1)
    return false;
  const at::Tensor x = arguments[0].toListRef()[0].toTensor();
  if (x.layout() != at::kStrided || !trace::ir_type(x.scalar_type()) || x.numel() == 0 ||
      x.is_neg())
    return false;
  const auto group = arguments[1].toCustomClass<c10d::ProcessGroup>();
  const auto reduction = broadcasts ? c10d::ReduceOp(c10d::ReduceOp::SUM)
                                    : *arguments[2].toCustomClass<c10d::ReduceOp>();
  const std::optional<ir::Op> combine = broadcasts ? ir::Op::Add : combiner_of(reduction, x);
  if (!combine || !xla::client->has_replicas(group->getSize())) return false;

  const trace::PlainDispatch plain;
  const bool only_listens = broadcasts && arguments[2].toInt() != group->getRank();
  // In a storage of its own, since one in shared memory cannot wait for the step.
  at::Tensor all = only_listens ? at::empty_like(x).zero_() : x.clone();
  all = combined(broadcasts ? as_integers(all) : all, *combine).view(x.scalar_type());
  if (reduction.op_ == c10d::ReduceOp::AVG) all.div_(group->getSize());
  x.copy_(all);
  all.reset();
  step::end({runtime::Ending::Collective});
  return true;
}

}  // namespace lazuli::device
