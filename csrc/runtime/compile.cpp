// From a trace to an executable of the back end that the settings name.
#include "runtime/compile.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/record_function.h>

#include <iostream>

#include "base/error.h"
#include "base/settings.h"
#include "ir/interpreter.h"
#include "observe/metrics.h"
#include "passes/passes.h"
#include "runtime/ledger.h"
#include "xla/compile.h"

namespace lazuli::runtime {
namespace {

passes::AttentionSupport attention_support() {
  if (backend_has_own_memory()) return passes::AttentionSupport::off_host();
  return {settings::backend.number() == settings::kCpu, cpu::has_bf16_products(cpu_options())};
}

lower::Lowered timed_graph(const trace::Trace& trace, const std::vector<bool>& varying) {
  static auto& time = metrics::timer("lower");
  const metrics::Stopwatch stopwatch(time);
  return optimized(trace, varying);
}

std::vector<int> donated_slots(const trace::Trace& trace) {
  std::vector<int> slots;
  for (int slot = 0; slot < length(trace.slots); ++slot) {
    if (trace.slots[slot].donated) slots.push_back(slot);
  }
  return slots;
}

std::unique_ptr<ir::Executable> make_executable(const trace::Trace& trace, ir::Graph graph) {
  switch (settings::backend.number()) {
    case settings::kInterpreter: return ir::make_interpreter(std::move(graph));
    case settings::kXla:
      return xla::compile(std::move(graph), donated_slots(trace), matmul_precision());
    default: return cpu::compile(graph, cpu_options());
  }
}

}  // namespace

lower::Lowered optimized(const trace::Trace& trace, const std::vector<bool>& varying,
                         llvm::function_ref<void(const ir::Graph&, const char* pass)> after) {
  lower::Lowered lowered = lower::lower(trace, varying, venue());
  const auto show = [&](const char* pass) {
    if (after) after(lowered.graph, pass);
  };
  show(nullptr);
  passes::optimize(lowered.graph, attention_support(), show);
  return lowered;
}

bool backend_has_own_memory() { return settings::backend.number() == settings::kXla; }

lower::Venue venue() {
  return backend_has_own_memory() ? lower::Venue::OffHost : lower::Venue::Host;
}

cpu::CompileOptions cpu_options() {
  const auto width = static_cast<int>(settings::vector_bits.number());
  return {width == 0 ? 0 : 64 << width, static_cast<bool>(settings::winograd),
          at::get_num_threads()};
}

stablehlo::Precision matmul_precision() {
  const auto allowed = [](at::Float32Backend backend) {
    return at::globalContext().float32Precision(backend, at::Float32Op::MATMUL);
  };
  if (allowed(at::Float32Backend::MKLDNN) == at::Float32Precision::BF16) {
    return stablehlo::Precision::Default;
  }
  return allowed(at::Float32Backend::CUDA) == at::Float32Precision::TF32
             ? stablehlo::Precision::High
             : stablehlo::Precision::Highest;
}

int64_t fingerprint() {
  const bool rounds = settings::backend.number() == settings::kXla;
  // A plan says how many threads do each launch.
  const int64_t threads = settings::backend.number() == settings::kCpu ? at::get_num_threads() : 0;
  return threads << 32 | settings::fingerprint() << 2 |
         (rounds ? static_cast<int64_t>(matmul_precision()) : 0);
}

std::shared_ptr<Compiled> compile(const trace::Trace& trace, const std::vector<bool>& varying) {
  static auto& time = metrics::timer("compile");
  static auto& traces_compiled = metrics::counter("traces_compiled");
  RECORD_USER_SCOPE("lazuli::compile");
  const metrics::Stopwatch stopwatch(time);
  auto compiled = std::make_shared<Compiled>();
  try {
    lower::Lowered lowered = timed_graph(trace, varying);
    if (settings::debug.number() >= 2) std::cerr << to_text(lowered.graph);
    compiled->executable = make_executable(trace, std::move(lowered.graph));
    compiled->output_slots = std::move(lowered.output_slots);
    compiled->assumptions = std::move(lowered.assumptions);
  } catch (const InternalError& error) {
    compiled->defect = error.what();  // The user's work is still done, by ATen.
  }
  ++traces_compiled;
  compiled->draws = std::ranges::any_of(
      trace.nodes, [](const trace::Trace::Node& node) { return node.signature->op->random; });
  compiled->varying = varying;
  compiled->settings = fingerprint();
  compiled->start_ns = stopwatch.start_ns;
  compiled->compile_ns = stopwatch.elapsed();
  compiled->unreported = true;
  ledger::skip(compiled->compile_ns);
  if (settings::debug) {
    std::cerr << "lazuli: compiled " << trace.nodes.size() << " operators in "
              << static_cast<double>(compiled->compile_ns) / 1e6 << " ms\n";
  }
  return compiled;
}

CompiledRef replayed() {
  static const auto* const none = new CompiledRef(std::make_shared<Compiled>());
  return *none;
}

CompiledRef uncompiled() {
  static const auto* const none = new CompiledRef(std::make_shared<Compiled>());
  return *none;
}

}  // namespace lazuli::runtime
