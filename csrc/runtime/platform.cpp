#include "runtime/platform.h"

#include <ATen/Context.h>

#include <map>

#include "base/settings.h"
#include "observe/host.h"
#include "runtime/compile.h"
#include "xla/client.h"

namespace lazuli::runtime {
namespace {

enum class Hardware : uint8_t { Unknown, Cpu, Cuda, Other };
std::atomic<Hardware> known_hardware = Hardware::Unknown;

Hardware hardware_of(const std::string& platform) {
  return platform == "cpu" ? Hardware::Cpu : platform == "cuda" ? Hardware::Cuda : Hardware::Other;
}

Hardware hardware() {
  if (known_hardware == Hardware::Unknown) known_hardware = hardware_of(xla::client->platform());
  return known_hardware;
}

lower::Venue venue_of(Hardware hardware) {
  return hardware == Hardware::Cuda ? lower::Venue::Cudnn : lower::Venue::OffHost;
}

// One call, on inputs of its own.
trace::Trace alone(const trace::Trace& whole, int node) {
  const trace::SignatureRef& call = whole.nodes[node].signature;
  trace::Trace trace{.nodes = {{call, 0, 0}}};
  trace.params.assign(whole.params_of(node).begin(), whole.params_of(node).end());
  for (const trace::Argument* tensor : call->tensors) {
    trace.params[tensor->param] = 0;
    trace.slots.push_back({.bytes = tensor->layout.span_bytes(), .input = true, .live = true});
  }
  for (const trace::Layout& result : call->results)
    trace.slots.push_back({.bytes = result.span_bytes(), .written = true, .live = true});
  trace.wiring.resize(trace.slots.size());
  std::iota(trace.wiring.begin(), trace.wiring.end(), 0);
  return trace;
}

// Why not, or nothing.
std::string disagreement(const trace::Trace& trace) {
  std::vector<xla::ArrayType> types;
  const auto text_for = [&](lower::Venue venue) {
    ir::Graph graph = optimized(trace, {}, venue).graph;
    stablehlo::Function function = stablehlo::whole(graph);
    std::ranges::sort(function.arguments, {},
                      [&](const auto& a) { return graph[a.value].attrs[0]; });
    types.clear();
    for (const auto& port : function.arguments)
      types.push_back({graph[port.value].dtype, graph[port.value].numel()});
    function.num_params = 0;
    stablehlo::Options options = precisions(venue);
    options.params = trace.params;
    return emit(graph, function, options);
  };
  const std::string fused = text_for(lower::Venue::Cudnn);
  return xla::client->disagreement(fused, text_for(lower::Venue::Cuda), types);
}

std::mutex verdicts_mutex;
std::map<uint64_t, bool> verdicts;  // By the call's digest.

}  // namespace

bool backend_has_own_memory() { return settings::backend.number() == settings::kXla; }

lower::Venue venue() {
  return backend_has_own_memory() ? venue_of(hardware()) : lower::Venue::Host;
}

lower::Venue venue_of(const std::string& platform) { return venue_of(hardware_of(platform)); }

void assume_platform(const std::string& platform) {
  known_hardware = platform.empty() ? Hardware::Unknown : hardware_of(platform);
  const std::scoped_lock lock(verdicts_mutex);
  verdicts.clear();
}

bool is_on_xlas_cpu() { return backend_has_own_memory() && hardware() == Hardware::Cpu; }

bool draws_by_counter() {
  if (settings::draws.number() != settings::kAutoDraws)
    return settings::draws.number() == settings::kCounterDraws;
  return backend_has_own_memory() && hardware() != Hardware::Cpu;
}

stablehlo::Options precisions(lower::Venue venue) {
  using stablehlo::Precision;
  const auto is = [](at::Float32Backend backend, at::Float32Op op, at::Float32Precision precision) {
    return at::globalContext().float32Precision(backend, op) == precision;
  };
  const auto on_cuda = [&](at::Float32Op op) {
    return is(at::Float32Backend::CUDA, op, at::Float32Precision::TF32) ? Precision::High
                                                                        : Precision::Highest;
  };
  const bool allows_bf16 =
      is(at::Float32Backend::MKLDNN, at::Float32Op::MATMUL, at::Float32Precision::BF16);
  return {.of_matmuls = allows_bf16 ? Precision::Default : on_cuda(at::Float32Op::MATMUL),
          .of_convolutions =
              venue >= lower::Venue::Cuda ? on_cuda(at::Float32Op::CONV) : Precision::Highest};
}

bool cudnn_agrees(const trace::Trace& trace) {
  for (int node = 0; node < length(trace.nodes); ++node) {
    const trace::Signature& call = *trace.nodes[node].signature;
    if (!lower::goes_to_cudnn(call)) continue;
    std::unique_lock lock(verdicts_mutex);
    if (!verdicts.contains(call.digest)) {
      lock.unlock();  // The trial takes the GIL.
      const std::string reason = disagreement(alone(trace, node));
      if (!reason.empty())
        host::warn(
            str("attention is spelled out, since cuDNN's kernel ", reason, ", for ", call.text()));
      lock.lock();
      verdicts[call.digest] = reason.empty();
    }
    if (!verdicts[call.digest]) return false;
  }
  return true;
}

}  // namespace lazuli::runtime
