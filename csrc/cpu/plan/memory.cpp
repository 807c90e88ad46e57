// Writing in place is decided here and nowhere else, from the liveness of values that never change.
#include <map>
#include <utility>

#include "cpu/plan/program.h"

namespace lazuli::cpu {
namespace {

constexpr int64_t kAlignment = 64;

// Whether a step may write `to` over `from`: every point reads `from` only where it then writes.
bool may_overwrite(const Step& step, int from, int to) {
  if (step.kind == Step::Copy) return true;
  if (step.kind > Step::Multiply) return false;
  if (step.product &&
      std::ranges::count(step.product->operands.accesses, from, &Access::buffer) > 0) {
    return false;
  }
  const Nest& nest = step.nest;
  if (std::ranges::count(nest.accesses, to, &Access::buffer) != 1) return false;
  const Access& write = *std::ranges::find(nest.accesses, to, &Access::buffer);
  bool stored = false;
  for (const Instr& instr : nest.code) {
    if (instr.access < 0) continue;
    const Access& access = nest.accesses[instr.access];
    stored |= access.buffer == to;
    if (access.buffer == from && (stored || access.written || !access.same_place(write)))
      return false;
  }
  return true;
}

// Gives out offsets, the best fit first.
class Arena {
 public:
  int64_t take(int64_t bytes) {
    auto best = holes_.end();
    for (auto hole = holes_.begin(); hole != holes_.end(); ++hole) {
      if (hole->second >= bytes && (best == holes_.end() || hole->second < best->second))
        best = hole;
    }
    if (best == holes_.end()) {
      const bool open_end =
          !holes_.empty() && holes_.rbegin()->first + holes_.rbegin()->second == size;
      const int64_t offset = open_end ? holes_.rbegin()->first : size;
      holes_.erase(offset);
      size = offset + bytes;
      return offset;
    }
    const auto [offset, room] = *best;
    holes_.erase(best);
    if (room > bytes) holes_[offset + bytes] = room - bytes;
    return offset;
  }

  void give_back(int64_t offset, int64_t bytes) {
    if (const auto next = holes_.find(offset + bytes); next != holes_.end()) {
      bytes += next->second;
      holes_.erase(next);
    }
    const auto next = holes_.lower_bound(offset);
    if (next != holes_.begin() && std::prev(next)->first + std::prev(next)->second == offset) {
      std::prev(next)->second += bytes;
    } else {
      holes_[offset] = bytes;
    }
  }

  int64_t size = 0;

 private:
  std::map<int64_t, int64_t> holes_;
};

class MemoryPlanner {
 public:
  explicit MemoryPlanner(Program& program)
      : program_(program), buffers_(program.buffers), lives_(program.buffers.size()) {}

  void run() {
    measure_lives();
    for (int i = 0; i < length(program_.steps); ++i) {
      const Step& step = program_.steps[i];
      if (step.kind == Step::Copy)
        reuse(i, step.nest.accesses[0].buffer, step.nest.accesses[1].buffer);
    }
    for (const Program::Output& output : program_.outputs) {
      if (output.replaces >= 0 && output.buffer != output.replaces) send_home(output);
    }
    for (int i = 0; i < length(program_.steps); ++i) reuse_operands(i);
    place_in_arena();
    for (int buffer = 0; buffer < length(buffers_); ++buffer) {
      buffers_[buffer].home = buffers_[host(buffer)].home;
      buffers_[buffer].position = buffers_[host(buffer)].position;
    }
  }

 private:
  // Buffers that share memory form a chain; the last one, the host, has the home and the whole
  // life.
  struct Life {
    int first = INT32_MAX;
    int last = -1;
    int first_buffer = -1;
    int next = -1;
  };

  int host(int buffer) {
    int last = buffer;
    while (lives_[last].next >= 0) last = lives_[last].next;
    while (buffer != last) buffer = std::exchange(lives_[buffer].next, last);
    return last;
  }

  void measure_lives() {
    for (int i = 0; i < length(program_.steps); ++i) {
      program_.steps[i].for_each_access([&](const Access& access) {
        if (access.buffer < 0) return;
        Life& life = lives_[access.buffer];
        life = {std::min(life.first, i), i, access.buffer};
      });
      if (program_.steps[i].kind >= Step::Call) last_failure_ = i;
    }
  }

  // Lets step `i` write `to` over `from`, if that is the end of one and the start of the other.
  bool reuse(int i, int from, int to) {
    Life& earlier = lives_[from];
    Life& later = lives_[host(to)];
    if (buffers_[from].home != Buffer::Nowhere || earlier.next >= 0 || earlier.last != i ||
        later.first != i || later.first_buffer != to || buffers_[host(to)].home == Buffer::Input ||
        buffers_[from].bytes != buffers_[to].bytes || !may_overwrite(program_.steps[i], from, to)) {
      return false;
    }
    later.first = earlier.first;
    later.first_buffer = earlier.first_buffer;
    earlier.next = host(to);
    return true;
  }

  void send_home(const Program::Output& output) {
    Buffer& result = buffers_[output.buffer];
    Life& life = lives_[output.buffer];
    const int last_read = lives_[output.replaces].last;
    if (result.bytes == 0) return;
    if (life.first > last_failure_ &&
        (life.first > last_read ||
         (life.first == last_read &&
          may_overwrite(program_.steps[life.first], output.replaces, life.first_buffer)))) {
      result.home = Buffer::Input;
      result.position = buffers_[output.replaces].position;
      return;
    }
    // The old value is needed for too long: the new one waits in the arena until the end.
    result.home = Buffer::Nowhere;
    life.last = length(program_.steps);
    Step copy{.kind = Step::Copy};
    copy.nest.accesses = {{.buffer = output.buffer}, {.buffer = output.replaces, .written = true}};
    program_.steps.push_back(std::move(copy));
  }

  void reuse_operands(int i) {
    const Step& step = program_.steps[i];
    if (step.kind > Step::Multiply || step.sealed) return;
    for (const Access& write : step.nest.accesses) {
      if (!write.written ||
          step.nest.reach(write) * size_of(write.dtype) != buffers_[write.buffer].bytes) {
        continue;
      }
      for (const Access& read : step.nest.accesses) {
        if (read.buffer < 0 || read.written || !reuse(i, read.buffer, write.buffer)) continue;
        if (step.product) ++program_.fused_in_place;
        break;
      }
    }
  }

  void place_in_arena() {
    std::vector<Small<int>> born(program_.steps.size());
    std::vector<Small<int>> dying(program_.steps.size());
    for (int buffer = 0; buffer < length(buffers_); ++buffer) {
      const Life& life = lives_[buffer];
      if (buffers_[buffer].home != Buffer::Nowhere || life.next >= 0 || life.last < 0) continue;
      born[life.first].push_back(buffer);
      dying[life.last].push_back(buffer);
    }
    Arena arena;
    const auto room = [&](int buffer) { return round_up(buffers_[buffer].bytes + 1, kAlignment); };
    for (int i = 0; i < length(program_.steps); ++i) {
      for (const int buffer : born[i]) {
        buffers_[buffer].home = Buffer::Arena;
        buffers_[buffer].position = arena.take(room(buffer));
      }
      for (const int buffer : dying[i]) arena.give_back(buffers_[buffer].position, room(buffer));
    }
    program_.arena_bytes = arena.size;
  }

  Program& program_;
  std::vector<Buffer>& buffers_;
  std::vector<Life> lives_;
  int last_failure_ = -1;
};

}  // namespace

void plan_memory(Program& program) { MemoryPlanner(program).run(); }

}  // namespace lazuli::cpu
