#include "lower/call.h"
#include "trace/invoke.h"

namespace lazuli::lower {
namespace {

using trace::Layout;

// The same order in memory, with no gaps and no overlap.
Layout densified(const Layout& layout) {
  return {layout.dtype, layout.sizes, dense_strides(layout.sizes, memory_order(layout))};
}

// Its results are the operator's new tensors, then new versions of the tensors that it writes.
class AtenCall final : public ir::ExternCall {
 public:
  AtenCall(trace::SignatureRef signature, int first_param)
      : signature_(std::move(signature)), first_param_(first_param) {}

  [[nodiscard]] std::string name() const override { return signature_->op->name; }
  // One that may raise has to run, as it does in eager.
  [[nodiscard]] bool has_effects() const override {
    return signature_->op->random || signature_->may_fail;
  }

  [[nodiscard]] bool run(std::span<char* const> operands, std::span<char* const> results,
                         std::span<const ir::Word> params) const override {
    const trace::PlainDispatch plain;
    const auto at_address = [](char* data, const Layout& layout) {
      const Layout dense = densified(layout);
      return trace::tensor_on(trace::borrowed_storage(data, dense.span_bytes()), dense);
    };
    try {
      Small<at::Tensor> tensors;
      size_t next = signature_->results.size();
      for (const Argument* tensor : signature_->tensors) {
        tensors.push_back(at_address(operands[tensor->tensor], tensor->layout));
        if (!tensor->written) continue;
        char* place = results[next++];
        tensors.back() = place == nullptr ? tensors.back().clone()
                                          : at_address(place, tensor->layout).copy_(tensors.back());
      }
      const Small<at::Tensor> made = invoke(*signature_, params.subspan(first_param_), tensors);
      for (int i = 0; i < length(made); ++i) {
        if (results[i] != nullptr) at_address(results[i], signature_->results[i]).copy_(made[i]);
      }
      return true;
    } catch (const std::exception&) {
      return false;  // The replay raises it again, at the right moment.
    }
  }

 private:
  trace::SignatureRef signature_;
  int first_param_;
};

}  // namespace

void lower_as_extern(Call& call, const trace::SignatureRef& signature) {
  Values operands;
  Small<const Argument*> written;
  for (const Argument* tensor : signature->tensors) {
    operands.push_back(permute(call.read(*tensor), memory_order(tensor->layout)));
    if (tensor->written) written.push_back(tensor);
  }
  const int fresh = length(signature->results);
  const Value run =
      extern_call(call.graph, std::make_shared<AtenCall>(signature, call.param_of({.param = 0})),
                  operands, fresh + length(written));
  const auto take = [&](int i, const Layout& layout) {
    if (!layout.defined() || layout.numel() == 0) return Value();
    const Dims order = memory_order(layout);
    return permute(result(run, i, *trace::ir_type(layout.dtype), pick(layout.sizes, order)),
                   inverse(order));
  };
  for (int i = 0; i < fresh; ++i)
    call.give(call.num_results() - fresh + i, take(i, signature->results[i]));
  for (int i = 0; i < length(written); ++i)
    call.write(*written[i], take(fresh + i, written[i]->layout));
}

}  // namespace lazuli::lower
