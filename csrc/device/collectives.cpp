// torch.distributed for device tensors: the group's CPU back end works on their host memory.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "device/device.h"
#include "device/step.h"
#include "trace/invoke.h"

namespace lazuli::device {
namespace {

using WorkRef = c10::intrusive_ptr<c10d::Work>;
using Pairs = std::vector<std::pair<at::Tensor, at::Tensor>>;  // Device tensors, and their twins.

// A send or a receive, which has memory of its own, since steps may run before it ends.
class Transfer final : public c10d::Work {
 public:
  Transfer(WorkRef work, Pairs received)
      : Work(-1, work->retrieveOpType()), work_(std::move(work)), received_(std::move(received)) {}

  bool wait(std::chrono::milliseconds timeout) override {
    const bool completed = work_->wait(timeout);
    if (!completed) return false;
    const trace::PlainDispatch plain;
    for (const auto& [tensor, twin] : std::exchange(received_, {})) tensor.copy_(twin);
    return true;
  }
  bool isCompleted() override { return received_.empty() && work_->isCompleted(); }
  [[nodiscard]] bool isSuccess() const override { return work_->isSuccess(); }
  [[nodiscard]] std::exception_ptr exception() const override { return work_->exception(); }
  [[nodiscard]] int sourceRank() const override { return work_->sourceRank(); }
  void abort() override { work_->abort(); }

 private:
  WorkRef work_;
  Pairs received_;
};

// A collective. It has ended before the call returns, so that no step can meet it in a buffer.
class Finished final : public c10d::Work {
 public:
  Finished(c10d::OpType type, std::vector<at::Tensor> results)
      : Work(-1, type), results_(std::move(results)) {
    finish();
  }

  std::vector<at::Tensor> result() override { return results_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(results_);
    return future;
  }

 private:
  std::vector<at::Tensor> results_;
};

void run_collective(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = handle.schema();
  const std::span<c10::IValue> arguments = std::span(*stack).last(schema.arguments().size());
  const c10::IValue first = arguments[0];  // NOLINT(performance-*): it is replaced below.
  if (run_among_replicas(handle, arguments)) {
    const bool broadcasts = schema.name() == "c10d::broadcast_";
    torch::jit::drop(*stack, arguments.size());
    return torch::jit::push(*stack, first,
                            WorkRef(c10::make_intrusive<Finished>(
                                broadcasts ? c10d::OpType::BROADCAST : c10d::OpType::ALLREDUCE,
                                first.toTensorVector())));
  }
  const bool sends = schema.name() == "c10d::send";
  const bool transfers = sends || schema.name().starts_with("c10d::recv");
  const trace::PlainDispatch plain;

  // The schemas do not say so, but the first argument is the one that is written.
  Pairs written;
  Pairs sparse;
  for (int i = 0; i < length(arguments); ++i) {
    const bool writes = i == 0 && !sends;
    arguments[i] = map_tensors(arguments[i], [&](const at::Tensor& tensor) {
      if (!is_ours(tensor)) return tensor;
      // The number of its elements may change, so it is copied there and back.
      if (tensor.is_sparse()) return sparse.emplace_back(tensor, tensor.cpu()).second;
      step::acquire({{{&state_of(tensor.storage()), writes}}}, {runtime::Ending::Collective});
      at::Tensor twin = transfers ? on_host(tensor).clone() : on_host(tensor);
      if (writes) written.emplace_back(tensor, twin);
      return twin;
    });
  }
  handle.callBoxed(stack);
  if (schema.returns().empty()) return;

  // The results are the first argument, unless there is only one, and the work.
  if (schema.returns().size() > 1) stack->end()[-2] = first;
  const WorkRef work = stack->back().toCustomClass<c10d::Work>();
  if (!work) return;
  if (transfers) {
    stack->back() = WorkRef(c10::make_intrusive<Transfer>(work, std::move(written)));
    return;
  }
  work->wait();
  std::vector<at::Tensor> results;
  for (const auto& [tensor, twin] : written) results.push_back(tensor);
  for (const auto& [tensor, twin] : sparse) results.push_back(tensor.copy_(twin));
  stack->back() = WorkRef(c10::make_intrusive<Finished>(work->retrieveOpType(), results));
}

// PyTorch warns when its own kernels are replaced.
class Silence final : public c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

}  // namespace

void add_collectives(torch::Library& library) {
  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard quiet(&silence);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    if (!name.name.starts_with("c10d::") || !dispatcher.findSchema(name)) continue;
    library.impl(c10::toString(name).c_str(),
                 torch::CppFunction::makeFromBoxedFunction<&run_collective>());
  }
}

}  // namespace lazuli::device
