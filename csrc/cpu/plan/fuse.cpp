// Fusion. A new step joins one that writes, or also reads, one of its operands, if their loops can
// be lined up so that each point reads only what the same point writes.
#include "cpu/plan/builder.h"

namespace lazuli::cpu {
namespace {

// Beyond these a kernel spills registers, and is slow to compile and unlikely to be shared.
constexpr size_t kMaxInstructions = 96;
constexpr size_t kMaxAccesses = 28;
// A later pass over a row finds it in cache only if the row is short enough.
constexpr int64_t kMaxRowRevisited = 1 << 17;
constexpr int kMaxStepsSearched = 256;

Dims moving_axes(const Access& access) {
  Dims axes = stride_order(access.strides);
  while (!axes.empty() && access.strides[axes.back()] == 0) axes.pop_back();
  return axes;
}

Dims still_axes(const Access& access) {
  Dims axes;
  for (int axis = 0; axis < length(access.strides); ++axis) {
    if (access.strides[axis] == 0) axes.push_back(axis);
  }
  return axes;
}

// Gives `guest` the axes of `host`, such that the two given accesses coincide.
bool line_up(Nest& host, int host_access, Nest& guest, int guest_access, bool host_reduces) {
  const auto axes = [](const Access& access) {
    return joined(moving_axes(access), still_axes(access));
  };
  if (guest.points() != host.points()) {
    // The guest may be the work done once for each row.
    if (!host_reduces || guest.points() != host.extent_of(kOuter) ||
        contains(guest.tags, kReduced)) {
      return false;
    }
    guest.insert_axis(guest.axes(), host.extent_of(kReduced), kReduced);
  }
  Dims host_axes = axes(host.accesses[host_access]);
  Dims guest_axes = axes(guest.accesses[guest_access]);
  if (!refine(host, host_axes, guest, guest_axes)) return false;
  guest.reorder_axes(pick(guest_axes, inverse(host_axes)));
  return guest.accesses[guest_access].same_place(host.accesses[host_access]);
}

bool reads_only_own_point(const Nest& host, const Nest& guest, const Program& program) {
  for (const Access& read : guest.accesses) {
    for (const Access& write : host.accesses) {
      if (read.written || !write.written || read.buffer != write.buffer) continue;
      const bool one_piece = program.buffers[read.buffer].writers.size() == 1;
      if (!one_piece || !read.same_place(write)) return false;
    }
  }
  return true;
}

// An epilogue's vectors run along the columns, whatever suits the guest.
bool suits_epilogue(const Nest& host, const Nest& guest, const Target& target) {
  if (contains(guest.tags, kReduced) || std::ranges::count(host.tags, kColumn) != 1) return false;
  const int column = host.axes() - 1;
  // One operand may be transposed on the way. With more, a kernel of its own streams them better.
  int transposed = 0;
  for (const Nest* nest : {&host, &guest}) {
    for (const Access& access : nest->accesses) {
      const int64_t stride = access.strides[column];
      if (!access.is_memory() || stride == 1 || (stride == 0 && !access.indirect)) continue;
      const bool forwarded = nest == &guest && !access.written &&
                             std::ranges::count(host.accesses, access.buffer, &Access::buffer) > 0;
      if (forwarded) continue;
      if (column == 0 || access.strides[column - 1] != 1 || access.indirect ||
          !target.transposes(access.dtype) || ++transposed > 1) {
        return false;
      }
    }
  }
  return true;
}

}  // namespace

// Whether `step` needs, through some other step, the results of `earlier`.
bool Builder::waits_for(const Step& step, int earlier) {
  Small<int, 32> reached{earlier};
  for (int i = 0; i < length(reached); ++i) {
    for (const int next : followers_[reached[i]]) {
      if (contains(step.after, next) || length(reached) > kMaxStepsSearched) return true;
      if (!contains(reached, next)) reached.push_back(next);
    }
  }
  return false;
}

bool Builder::try_fuse(int into, const Step& step) {
  Step& host = program.steps[into];
  if (host.sealed || host.kind > Step::Multiply ||
      host.nest.code.size() + step.nest.code.size() > kMaxInstructions ||
      host.nest.accesses.size() + step.nest.accesses.size() > kMaxAccesses) {
    return false;
  }
  const bool host_reduces = host.kind == Step::Loop && contains(host.nest.tags, kReduced);
  const bool guest_reduces = contains(step.nest.tags, kReduced);
  if (host.nest.points() != step.nest.points() &&
      !(host_reduces && host.nest.extent_of(kOuter) == step.nest.points())) {
    return false;
  }

  // The loops are lined up by the largest access to a common buffer.
  int host_anchor = -1;
  int guest_anchor = -1;
  int64_t most = 0;
  for (int g = 0; g < length(step.nest.accesses); ++g) {
    const Access& read = step.nest.accesses[g];
    if (read.buffer < 0 || read.written || read.indirect) continue;
    for (int h = 0; h < length(host.nest.accesses); ++h) {
      const Access& other = host.nest.accesses[h];
      if (other.buffer != read.buffer || other.offset != read.offset || other.indirect) continue;
      const int64_t size = step.nest.reach(read);
      if (size != host.nest.reach(other) || size <= most) continue;
      std::tie(most, host_anchor, guest_anchor) = std::tuple(size, h, g);
    }
  }
  if (host_anchor < 0 || waits_for(step, into)) return false;

  Nest fused = host.nest;
  Nest guest = step.nest;
  if (!line_up(fused, host_anchor, guest, guest_anchor, host_reduces) ||
      !reads_only_own_point(fused, guest, program)) {
    return false;
  }
  if (host.kind == Step::Multiply) {
    if (!suits_epilogue(fused, guest, target)) return false;
  } else if (contains(guest.tags, kReduced)) {
    if (host_reduces && guest.tags != fused.tags) return false;
    fused.tags = guest.tags;
  }
  fused.append(guest, true);
  if (host.kind == Step::Loop && (host_reduces || guest_reduces)) {
    if (host_reduces && contains(step.after, into) &&
        fused.extent_of(kReduced) > kMaxRowRevisited && step.nest.points() == fused.points()) {
      return false;
    }
    // Fused code that needs gathers, where the two apart did not, is a loss.
    const double apart = vectorize(host.nest, target).cost + vectorize(step.nest, target).cost;
    if (vectorize(fused, target).cost > 1.5 * apart) return false;
  }
  host.nest = std::move(fused);
  link(into, step);
  return true;
}

void Builder::link(int position, const Step& step) {
  Small<int>& after = program.steps[position].after;
  for (const int earlier : step.after) {
    if (earlier == position || contains(after, earlier)) continue;
    after.push_back(earlier);
    followers_[earlier].push_back(position);
  }
  step.for_each_access([&](const Access& access) {
    if (access.buffer < 0) return;
    Buffer& buffer = program.buffers[access.buffer];
    if (access.written) {
      buffer.writers.push_back(position);
    } else {
      buffer.last_reader = position;
    }
  });
}

void Builder::emit(Step step) {
  if (step.kind != Step::Loop || step.nest.origins.empty() || contains(step.nest.tags, kReduced)) {
    step.nest.add_origin(origin);
  }
  Small<int, 8> siblings;
  step.for_each_access([&](const Access& access) {
    // Pieces of one buffer do not wait for each other, but an update waits for what it updates.
    if (access.buffer < 0 || (access.written && !step.sealed)) return;
    const Buffer& buffer = program.buffers[access.buffer];
    for (const int writer : buffer.writers) {
      if (!contains(step.after, writer)) step.after.push_back(writer);
    }
    if (step.kind == Step::Loop && buffer.last_reader >= 0 &&
        step.nest.reach(access) == step.nest.points()) {
      siblings.push_back(buffer.last_reader);
    }
  });
  if (step.kind == Step::Loop && !step.sealed) {
    std::ranges::sort(step.after, std::greater());
    for (const int producer : step.after) {
      if (try_fuse(producer, step)) return;
    }
    for (const int sibling : siblings) {
      if (!contains(step.after, sibling) && try_fuse(sibling, step)) return;
    }
  }
  program.steps.emplace_back();
  followers_.emplace_back();
  link(length(program.steps) - 1, step);
  step.after = std::move(program.steps.back().after);
  program.steps.back() = std::move(step);
}

}  // namespace lazuli::cpu
