// From a trace to an executable of the back end that the settings name.
#include "runtime/compile.h"

#include <ATen/Parallel.h>
#include <ATen/record_function.h>

#include <iostream>

#include "base/error.h"
#include "base/settings.h"
#include "executor/team.h"
#include "ir/interpreter.h"
#include "observe/metrics.h"
#include "passes/keep_dimensions_apart.h"
#include "passes/passes.h"
#include "runtime/ledger.h"
#include "runtime/link.h"
#include "runtime/piece_cache.h"
#include "runtime/pieces.h"
#include "xla/compile.h"

namespace lazuli::runtime {
namespace {

passes::AttentionSupport attention_support(lower::Venue venue, bool has_mesh) {
  // Tiles would cut across the shards.
  if (has_mesh) return {.tile_scores = INT64_MAX};
  if (venue >= lower::Venue::OffHost) return passes::AttentionSupport::off_host();
  return {settings::backend.number() == settings::kCpu, cpu::has_bf16_products(cpu_options())};
}

lower::Lowered timed_graph(const trace::Trace& trace, const std::vector<bool>& varying) {
  static auto& time = metrics::timer("lower");
  const bool avoids_cudnn =
      venue() == lower::Venue::Cudnn && !trace.has_mesh() && !cudnn_agrees(trace);
  const metrics::Stopwatch stopwatch(time);
  return optimized(trace, varying, avoids_cudnn ? lower::Venue::Cuda : venue());
}

std::vector<int> donated_slots(const trace::Trace& trace) {
  std::vector<int> slots;
  for (int slot = 0; slot < length(trace.slots); ++slot) {
    if (trace.slots[slot].donated) slots.push_back(slot);
  }
  return slots;
}

// A program but for its kernels.
struct Draft {
  lower::Lowered lowered;
  cpu::Plan plan;

  void make(const trace::Trace& trace, const std::vector<bool>& varying,
            const cpu::CompileOptions* options = nullptr) {
    lowered = timed_graph(trace, varying);
    if (settings::debug.number() >= 2) std::cerr << to_text(lowered.graph);
    if (options != nullptr) plan = cpu::plan_for(lowered.graph, *options);
  }
};

ProgramRef make_program(const trace::Trace& trace, Draft& draft) {
  lower::Lowered& lowered = draft.lowered;
  Program program{nullptr, std::move(lowered.output_slots), std::move(lowered.assumptions)};
  if (draft.plan) {
    program.executable = draft.plan();
  } else if (backend_has_own_memory()) {
    stablehlo::Options options = precisions(venue());
    options.is_for_cpu = is_on_xlas_cpu();
    program.executable =
        xla::compile(std::move(lowered.graph), donated_slots(trace), lowered.shardings, options);
  } else {
    program.executable = ir::make_interpreter(std::move(lowered.graph));
  }
  program.signatures.reserve(trace.nodes.size());
  for (const trace::Trace::Node& node : trace.nodes) {
    program.signatures.push_back(node.signature);
    program.draws |= node.signature->op->random;
  }
  return std::make_shared<Program>(std::move(program));
}

std::vector<Compiled::Stage> compile_whole(const trace::Trace& trace,
                                           const std::vector<bool>& varying) {
  std::vector<int> slots(trace.slots.size());
  std::iota(slots.begin(), slots.end(), 0);
  Draft draft;
  draft.make(trace, varying);
  return {{make_program(trace, draft), 0, 0, length(trace.params), std::move(slots)}};
}

std::vector<Compiled::Stage> compile_pieces(const trace::Trace& trace,
                                            const std::vector<bool>& varying) {
  static auto& planned = metrics::counter("pieces_planned");
  static auto& reused = metrics::counter("pieces_reused");
  const cpu::CompileOptions options = cpu_options(trace);
  Pieces cut = cut_into_pieces(trace, varying);
  std::vector<Pieces::Form>& forms = cut.forms;
  for (Pieces::Form& form : forms)
    form.key.push_back(fingerprint() << 1 | static_cast<int64_t>(options.streams_inputs));
  std::vector<ProgramRef> latest(forms.size());
  std::vector<Draft> drafts(forms.size());
  std::vector<int> missing;
  for (int i = 0; i < length(forms); ++i) {
    latest[i] = piece_cache::find(forms[i].key, forms[i].trace.params);
    if (!latest[i]) missing.push_back(i);
  }
  executor::in_parallel(settings::debug ? 1 : options.threads, length(missing), [&](int64_t i) {
    drafts[missing[i]].make(forms[missing[i]].trace, forms[missing[i]].varying, &options);
  });
  std::vector<Compiled::Stage> stages;
  for (Pieces::Piece& piece : cut.pieces) {
    Pieces::Form& form = forms[piece.form];
    ProgramRef& program = latest[piece.form];
    if (program && !program->assumptions.hold(piece.params)) {
      program = piece_cache::find(form.key, piece.params);
      form.trace.params = piece.params;
      if (!program) drafts[piece.form].make(form.trace, form.varying, &options);
    }
    ++(program ? reused : planned);
    if (!program) {
      program = make_program(form.trace, drafts[piece.form]);
      piece_cache::add(form.key, program);
    }
    stages.push_back({program, piece.first_node, piece.first_param, length(piece.params),
                      std::move(piece.slots)});
  }
  return stages;
}

}  // namespace

lower::Lowered optimized(const trace::Trace& trace, const std::vector<bool>& varying,
                         lower::Venue venue,
                         llvm::function_ref<void(const ir::Graph&, const char* pass)> after) {
  // The partitioner knows nothing of cuDNN's calls, and would give each device all of their work.
  if (venue == lower::Venue::Cudnn && trace.has_mesh()) venue = lower::Venue::Cuda;
  lower::Lowered lowered = lower::lower(trace, varying, venue);
  const bool has_mesh = lowered.shardings.has_mesh;
  const auto show = [&](const char* pass) {
    if (after) after(lowered.graph, pass);
  };
  show(nullptr);
  passes::optimize(lowered.graph, attention_support(venue, has_mesh), show);
  if (has_mesh) {
    passes::keep_dimensions_apart(lowered.graph, lowered.shardings);
    show("keep_dimensions_apart");
  }
  if (venue >= lower::Venue::Cuda) {
    passes::narrow_products(lowered.graph);
    show("narrow_products");
  }
  return lowered;
}

cpu::CompileOptions cpu_options() {
  const auto width = static_cast<int>(settings::vector_bits.number());
  return {width == 0 ? 0 : 64 << width, static_cast<bool>(settings::winograd),
          at::get_num_threads()};
}

cpu::CompileOptions cpu_options(const trace::Trace& whole) {
  int64_t bytes = 0;
  for (const trace::Slot& slot : whole.slots) bytes += slot.input ? slot.bytes : 0;
  cpu::CompileOptions options = cpu_options();
  options.streams_inputs = cpu::outgrows_caches(bytes);
  return options;
}

int64_t fingerprint() {
  const stablehlo::Options allowed =
      backend_has_own_memory() ? precisions(lower::Venue::Cuda) : stablehlo::Options();
  // A plan says how many threads do each launch.
  const int64_t threads = settings::backend.number() == settings::kCpu ? at::get_num_threads() : 0;
  return threads << 32 | settings::fingerprint() << 4 |
         static_cast<int64_t>(allowed.of_convolutions) << 2 |
         static_cast<int64_t>(allowed.of_matmuls);
}

std::shared_ptr<Compiled> compile(const trace::Trace& trace, const std::vector<bool>& varying) {
  static auto& time = metrics::timer("compile");
  static auto& traces_compiled = metrics::counter("traces_compiled");
  RECORD_USER_SCOPE("lazuli::compile");
  const metrics::Stopwatch stopwatch(time);
  auto compiled = std::make_shared<Compiled>();
  try {
    const bool is_cut = settings::backend.number() == settings::kCpu;
    compiled->stages = is_cut ? compile_pieces(trace, varying) : compile_whole(trace, varying);
    link(*compiled, trace);
  } catch (const InternalError& error) {
    compiled->defect = error.what();  // The user's work is still done, by ATen.
  }
  ++traces_compiled;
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
