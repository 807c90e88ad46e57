// Takes the memory of a run, and walks its tree.
#include "executor/run.h"

#include <utility>

#include "base/memory.h"
#include "executor/frame.h"
#include "observe/metrics.h"

namespace lazuli::executor {
namespace {

using plan::Node;
using plan::Seq;

const Seq& branch_of(const plan::If& choice, const Frame& frame) {
  if (choice.flags.base == plan::Place::Packed)
    return frame.weights[choice.flags.index] != nullptr ? choice.body : choice.otherwise;
  const std::string_view flags(frame.pointer(choice.flags), choice.bytes);
  return flags.find_first_not_of('\0') == flags.npos ? choice.body : choice.otherwise;
}

Range range_of(const plan::For& loop, const Frame& frame) {
  const Range range = frame.resolve(loop.turns.span);
  if (!loop.hull) return range;
  const char* begins = frame.pointer(loop.hull->begins);
  const char* ends = frame.pointer(loop.hull->ends);
  const auto read = [](const char* at) { return int64_t{*std::bit_cast<const int32_t*>(at)}; };
  Range hull{range.end, range.begin};
  for (int64_t i = frame.number(loop.hull->count) - 1; i >= 0; --i) {
    hull = {std::min(hull.begin, read(begins + i * loop.hull->begin_step)),
            std::max(hull.end, read(ends + i * loop.hull->end_step))};
  }
  return {std::max(hull.begin, range.begin), std::min(hull.end, range.end)};
}

// Goes into one turn of a For.
void enter(Frame& frame, int64_t first, Range block, int64_t turn) {
  const int depth = frame.depth++;
  frame.counters[~plan::position_at(depth)] = first + block.begin;
  frame.counters[~plan::extent_at(depth)] = block.size();
  frame.counters[~plan::parity_at(depth)] = turn & 1;
}

// Takes a node that is no leaf apart, in order, and hands its bodies to `run` while that succeeds.
bool descend(const Node& node, Frame& frame, const auto& run) {
  if (const auto* choice = std::get_if<plan::If>(&node.work)) return run(branch_of(*choice, frame));
  if (const auto* par = std::get_if<plan::Par>(&node.work)) return run(par->body);
  bool good = true;
  if (const auto* alloc = std::get_if<plan::Alloc>(&node.work)) {
    std::memset(frame.free, 0, alloc->zeroed_bytes);
    frame.free += alloc->bytes;
    good = run(alloc->body);
    frame.free -= alloc->bytes;
  } else if (const auto* loop = std::get_if<plan::For>(&node.work)) {
    const Range range = range_of(*loop, frame);
    const plan::Cut blocks{range.size(), ceil_div(range.size(), loop->turns.block),
                           loop->turns.unit};
    for (int64_t i = 0, turn = 0; good && i < blocks.parts; i += loop->turns.stride, ++turn) {
      enter(frame, range.begin, blocks.part(i), turn);
      good = run(loop->body);
      --frame.depth;
    }
  } else {
    good = run(std::get<Seq>(node.work));
  }
  return good;
}

void run_task(const plan::Pack& leaf, Frame& frame, int64_t task) {
  const int64_t panels = leaf.packing.panels.parts;
  pack(leaf.packing, frame, task / panels, task % panels,
       frame.pointer(leaf.to) + task * leaf.packing.panel_bytes, frame.free);
}

void run_task(const plan::Copy& copy, Frame& frame, int64_t task) {
  const auto [begin, end] = copy.bytes.part(task);
  std::memcpy(frame.pointer(copy.to) + begin, frame.pointer(copy.from) + begin, end - begin);
}

// Returns whether the node is a leaf that has tasks.
bool run_leaf(const Node& node, Frame& frame, int64_t task) {
  if (!std::holds_alternative<plan::Gemm>(node.work)) frame.held = {};
  const auto run = [&](const auto& work) {
    constexpr bool kHasTasks = requires { run_task(work, frame, task); };
    if constexpr (kHasTasks) run_task(work, frame, task);
    return kHasTasks;
  };
  return std::visit(run, node.work);
}

// Inside a task.
bool run_alone(const Seq& nodes, Frame& frame) {
  for (const Node& node : nodes) {
    frame.held = {};
    for (int64_t task = 0; task < node.tasks; ++task) {
      if (!run_leaf(node, frame, task))
        descend(node, frame, [&](const Seq& body) { return run_alone(body, frame); });
    }
  }
  return true;
}

void run_launch(const Node& launch, Frame& frame, int64_t task) {
  const bool follows =
      std::exchange(frame.last_task, {&launch, task}) == std::pair(&launch, task - 1);
  if (run_leaf(launch, frame, task)) return;
  const int depth = frame.depth;
  const plan::For* innermost = nullptr;
  int64_t inside = launch.tasks;
  for (const auto* loop = &std::get<plan::For>(launch.work); loop != nullptr;
       loop = loop->inner_parallel()) {
    inside /= loop->parts;
    const plan::Cut blocks{loop->turns.span.size, loop->parts, loop->turns.unit};
    enter(frame, 0, blocks.part(task / inside), follows && inside == 1 && task > 0 ? 1 : 0);
    task %= inside;
    innermost = loop;
  }
  run_alone(innermost->body, frame);
  frame.depth = depth;
}

int64_t counter_bytes(const plan::Plan& plan) {
  return round_up(plan.depth * plan::kCountersOfAFor * int64_t{8}, 2 * plan::kLine);
}

class Run {
 public:
  Run(const plan::Plan& plan, std::span<const Code> kernels, const Arguments& arguments)
      : plan_(plan), arguments_(arguments), frames_(arguments.threads), frame_(frames_[0]) {
    if (arguments.workspace == nullptr)
      memory_ = memory::workspace(workspace_bytes(plan, arguments.threads));
    char* arena = memory_ ? memory_.get() : arguments.workspace;
    int64_t spare_bytes = plan.spare_bytes;
    for (int i = 0; i < length(plan.weights); ++i) {
      if (arguments.weights[i] == nullptr)
        spare_bytes = std::max(spare_bytes, plan.weights[i].spare_bytes);
    }
    if (spare_bytes > 0) spare_ = memory::workspace(spare_bytes);
    for (char* own = arena + plan.arena_bytes; Frame& frame : frames_) {
      frame = {kernels, arguments.inputs, arguments.outputs, arguments.params, arguments.weights,
               arena,   spare_.get()};
      frame.counters = std::bit_cast<int64_t*>(own);
      frame.scratch = frame.free = own + counter_bytes(plan);
      own += counter_bytes(plan) + plan.scratch_bytes;
    }
  }

  bool operator()() {
    const bool good = run_outside(plan_.body);
    launched_in_all += launched_;
    return good;
  }

 private:
  // A call uses the threads in its own way, so the team is gathered for what lies between two.
  bool run_outside(std::span<const Node> nodes) {
    bool good = true;
    while (good && !nodes.empty()) {
      const Node& node = nodes[0];
      const auto between = nodes.first(std::ranges::find_if(nodes, &Node::calls) - nodes.begin());
      nodes = nodes.subspan(std::max<size_t>(between.size(), 1));
      if (const auto* call = std::get_if<plan::Call>(&node.work)) {
        good = observed(node, [&] {
          return arguments_.call(call->number, pointers(call->operands), pointers(call->results));
        });
      } else if (node.calls) {
        good = descend(node, frame_, [&](const Seq& body) { return run_outside(body); });
      } else {
        const bool shares =
            std::ranges::any_of(between, [](const Node& each) { return each.threads > 1; });
        Team::gather(arguments_.crew, shares ? arguments_.threads : 1,
                     [&](Team& team) { good = lead(between, team); });
      }
    }
    return good;
  }

  bool lead(std::span<const Node> nodes, Team& team) {
    return std::ranges::all_of(nodes, [&](const Node& node) {
      if (const auto* check = std::get_if<plan::Check>(&node.work))
        return observed(node, [&] { return *frame_.pointer(check->failed) == 0; });
      if (node.launch >= 0) {
        return observed(node, [&] {
          share(team, node.threads, node.tasks,
                [&](int64_t task, Frame& frame) { run_launch(node, frame, task); });
          return true;
        });
      }
      // An observer times each launch by itself.
      const auto* par = std::get_if<plan::Par>(&node.work);
      if (par != nullptr && node.threads > 1 && !arguments_.around)
        return lead_together(par->body, team);
      return descend(node, frame_, [&](const Seq& body) { return lead(body, team); });
    });
  }

  // Each thread has the tasks of each launch that it would have of that alone, and so finds the
  // same data in its cache. Launches for a part of the team go to one part after another.
  bool lead_together(const Seq& children, Team& team) {
    struct Member {
      const Node* node;
      int64_t first_thread, threads, slots;  // The last is the most tasks of one thread.
    };
    std::array<Member, plan::kMaxPar> members;
    int count = 0;
    int64_t wanted = 0;
    int64_t slots = 0;
    for (const Node& child : children) {
      std::span nodes(&child, 1);
      while (nodes.size() == 1 && std::holds_alternative<plan::If>(nodes[0].work))
        nodes = branch_of(std::get<plan::If>(nodes[0].work), frame_);
      if (nodes.size() != 1 || nodes[0].launch < 0 ||
          std::holds_alternative<plan::Check>(nodes[0].work)) {
        if (!lead(nodes, team)) return false;
        continue;
      }
      note(nodes[0]);
      const int64_t threads = std::min(nodes[0].threads, team.size());
      members[count] = {nodes.data(), threads > 1 ? wanted % team.size() : 0, threads,
                        ceil_div(nodes[0].tasks, threads)};
      wanted += threads > 1 ? threads : 0;
      slots += members[count++].slots;
    }
    const int64_t threads = std::clamp<int64_t>(wanted, 1, team.size());
    share(team, static_cast<int>(threads), threads * slots, [&](int64_t number, Frame& frame) {
      const Member* member = members.data();
      int64_t slot = number % slots;
      for (; slot >= member->slots; ++member) slot -= member->slots;
      const int64_t owner = (number / slots + threads - member->first_thread) % threads;
      const int64_t tasks = member->node->tasks;
      const int64_t task = tasks * owner / member->threads + slot;
      if (task < std::min(tasks, tasks * (owner + 1) / member->threads))
        run_launch(*member->node, frame, task);
    });
    return true;
  }

  // Each thread that takes part first learns where the leader is in its Fors.
  void share(Team& team, int threads, int64_t tasks, const auto& run) {
    frame_.held = {};
    frame_.last_task = {};
    frame_.barriers = ++barriers_;
    const auto run_one = [&run, frames = frames_.data(), counters = frame_.counters,
                          depth = frame_.depth, barriers = barriers_](int64_t task, int thread) {
      Frame& frame = frames[thread];
      if (std::exchange(frame.barriers, barriers) != barriers) {
        std::copy_n(counters, depth * plan::kCountersOfAFor, frame.counters);
        frame.depth = depth;
        frame.held = {};
        frame.last_task = {};
      }
      run(task, frame);
    };
    team.run(threads, tasks, run_one);
  }

  void note(const Node& launch) {
    if (const auto* copy = std::get_if<plan::Copy>(&launch.work)) copied_in_all += copy->bytes.size;
    const bool packs = std::holds_alternative<plan::Pack>(launch.work);
    if (packs) ++packed_in_all;
    launched_ += packs ? 0 : 1;
  }

  bool observed(const Node& launch, const auto& run) {
    note(launch);
    bool good = true;
    const auto work = [&] { good = run(); };
    arguments_.around ? arguments_.around(launch.launch, std::ref(work)) : work();
    if (!good && arguments_.on_failure) arguments_.on_failure(launch.launch);
    return good;
  }

  [[nodiscard]] std::vector<char*> pointers(const std::vector<plan::Place>& places) const {
    std::vector<char*> result(places.size());
    std::ranges::transform(places, result.begin(),
                           [&](const plan::Place& place) { return frame_.pointer(place); });
    return result;
  }

  static inline metrics::Counter& launched_in_all = metrics::counter("kernels_launched");
  static inline metrics::Counter& packed_in_all = metrics::counter("weights_packed");
  static inline metrics::Counter& copied_in_all = metrics::counter("bytes_copied");

  const plan::Plan& plan_;
  const Arguments& arguments_;
  memory::Block memory_, spare_;
  std::vector<Frame> frames_;
  Frame& frame_;  // The leader's.
  int64_t launched_ = 0, barriers_ = 0;
};

}  // namespace

int64_t workspace_bytes(const plan::Plan& plan, int threads) {
  return plan.arena_bytes + (counter_bytes(plan) + plan.scratch_bytes) * threads;
}

void pack(const plan::Packing& packing, std::span<const Code> kernels, const Arguments& arguments,
          char* to) {
  Node node{plan::Pack{packing, {.offset = as_number(to)}}, 0, 0, arguments.threads,
            packing.batches.count * packing.panels.parts};
  Run({.body = plan::seq_of(std::move(node)), .scratch_bytes = packing.nest.scratch_bytes()},
      kernels, arguments)();
}

bool run(const plan::Plan& plan, std::span<const Code> kernels, const Arguments& arguments) {
  return Run(plan, kernels, arguments)();
}

}  // namespace lazuli::executor
