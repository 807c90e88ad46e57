#include "cpu/compile.h"

#include <cstring>
#include <iostream>
#include <utility>

#include "base/settings.h"
#include "cpu/codegen/jit.h"
#include "cpu/exec/frame.h"
#include "observe/metrics.h"

namespace lazuli::cpu {
namespace {

class CopyLaunch final : public Launch {
 public:
  CopyLaunch(Place from, Place to, int64_t bytes)
      : from_(std::move(from)), to_(std::move(to)), bytes_(bytes) {
    parallel = bytes > kPiece;
    traffic = 2 * static_cast<double>(bytes);
  }

  bool run(const Frame& frame, Team& team) const override {
    static auto& copied = metrics::counter("bytes_copied");
    copied += bytes_;
    team.run(ceil_div(bytes_, kPiece), [&](int64_t piece, int /*thread*/) {
      const int64_t at = piece * kPiece;
      std::memcpy(to_.pointer(frame) + at, from_.pointer(frame) + at,
                  std::min(kPiece, bytes_ - at));
    });
    return true;
  }

 private:
  static constexpr int64_t kPiece = 128 << 10;
  Place from_, to_;
  int64_t bytes_;
};

class CheckLaunch final : public Launch {
 public:
  explicit CheckLaunch(Place failed) : failed_(std::move(failed)) {}
  bool run(const Frame& frame, Team& /*team*/) const override {
    return *failed_.pointer(frame) == 0;
  }

 private:
  Place failed_;
};

class CallLaunch final : public Launch {
 public:
  CallLaunch(const Step& step, const Program& program) : call_(step.call), results_(step.results) {
    for (const Access& access : step.nest.accesses) {
      places_.emplace_back(access, program);
      if (!access.written) ++operands_;
    }
  }

  bool run(const Frame& frame, Team& /*team*/) const override {
    Small<char*> operands;
    Small<char*> results;
    for (int i = 0; i < operands_; ++i) operands.push_back(places_[i].pointer(frame));
    for (const int at : results_) results.push_back(at < 0 ? nullptr : places_[at].pointer(frame));
    return call_->run(operands, results, frame.invocation.params);
  }

 private:
  std::shared_ptr<const ir::ExternCall> call_;
  std::vector<Place> places_;
  Small<int> results_;
  int operands_ = 0;
};

// Null for a copy that the memory plan has made unnecessary.
std::unique_ptr<Launch> make_launch(const Step& step, const Program& program, KernelSet& kernels) {
  const auto place = [&](int i) { return Place(step.nest.accesses[i], program); };
  switch (step.kind) {
    case Step::Loop: return make_loop_launch(step, program, kernels);
    case Step::Multiply: return make_product_launch(step, program, kernels);
    case Step::Call: return std::make_unique<CallLaunch>(step, program);
    case Step::Check: return std::make_unique<CheckLaunch>(place(0));
    default:
      if (place(0) == place(1)) return nullptr;
      return std::make_unique<CopyLaunch>(place(0), place(1),
                                          program.buffers[step.nest.accesses[0].buffer].bytes);
  }
}

class CpuExecutable final : public ir::Executable {
 public:
  CpuExecutable(const Program& program, const Target& target, int threads)
      : kernels_(target), arena_bytes_(program.arena_bytes) {
    described_.reserve(program.steps.size());
    bool alone = true;
    for (const Step& step : program.steps) {
      std::unique_ptr<Launch> launch = make_launch(step, program, kernels_);
      if (!launch) continue;
      // A call uses the threads in its own way, so it runs outside the team.
      if (std::exchange(alone, step.kind == Step::Call) || alone) runs_.push_back({});
      runs_.back().parallel |= launch->parallel;
      runs_.back().end = length(launches_) + 1;
      scratch_bytes_ = std::max(scratch_bytes_, round_up(launch->scratch_bytes, 128));
      described_.push_back({describe(step), step.nest.origins, launch->flops, launch->traffic});
      if (settings::debug.number() >= 3) std::cerr << described_.back().name << "\n";
      launches_.push_back(std::move(launch));
    }
    kernels_.load(threads);
  }

  [[nodiscard]] bool run(const ir::Invocation& invocation) const override {
    static auto& launched = metrics::counter("kernels_launched");
    launched += length(launches_);
    const memory::Block memory = memory::block(arena_bytes_ + scratch_bytes_ * invocation.threads);
    const Frame frame{invocation, kernels_, memory.get(), memory.get() + arena_bytes_,
                      scratch_bytes_};
    bool good = true;
    int next = 0;
    for (const Run& run : runs_) {
      Team::gather(run.parallel ? invocation.threads : 1, [&](Team& team) {
        for (; good && next < run.end; ++next) {
          const auto launch = [&] { good = launches_[next]->run(frame, team); };
          invocation.around_kernel ? invocation.around_kernel(next, launch) : launch();
        }
      });
    }
    return good;
  }

  [[nodiscard]] bool derives_from(int input) const override {
    return std::ranges::any_of(launches_,
                               [&](const auto& launch) { return launch->derives_from == input; });
  }

  [[nodiscard]] std::span<const ir::Kernel> kernels() const override { return described_; }

  [[nodiscard]] size_t bytes() const override {
    constexpr size_t kTypicalLaunch = 950;
    return kernels_.bytes() + launches_.size() * kTypicalLaunch;
  }

 private:
  // Launches that share one gathering of the threads.
  struct Run {
    int end = 0;
    bool parallel = false;
  };
  KernelSet kernels_;
  std::vector<std::unique_ptr<Launch>> launches_;
  std::vector<Run> runs_;
  std::vector<ir::Kernel> described_;
  int64_t arena_bytes_;
  int64_t scratch_bytes_ = 0;
};

Program plan(const ir::Graph& graph, const CompileOptions& options) {
  Program program = plan_steps(graph, {Target::host(options.vector_bits), options.winograd});
  schedule(program);
  plan_memory(program);
  return program;
}

}  // namespace

std::unique_ptr<ir::Executable> compile(const ir::Graph& graph, const CompileOptions& options) {
  static auto& fused_inplace = metrics::counter("fused_inplace");
  const Program program = plan(graph, options);
  fused_inplace += program.fused_in_place;
  return std::make_unique<CpuExecutable>(program, Target::host(options.vector_bits),
                                         options.threads);
}

std::string listing(const ir::Graph& graph, const CompileOptions& options, bool assembly) {
  const Program program = plan(graph, options);
  KernelSet kernels(Target::host(options.vector_bits));
  std::string text;
  for (const Step& step : program.steps) {
    const size_t known = kernels.requested().size();
    make_launch(step, program, kernels);
    for (const KernelSpec& spec : kernels.requested().subspan(known)) {
      text += (assembly ? "# " : "; ") + describe(step) + "\n";
      text += compile_kernel(spec, kernels.target(), assembly ? Code::Assembly : Code::LlvmIr);
    }
  }
  return text;
}

}  // namespace lazuli::cpu
