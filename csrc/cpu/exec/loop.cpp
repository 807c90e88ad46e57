#include "cpu/exec/loop.h"

namespace lazuli::cpu {
namespace {

// Expected cycles below which handing work to another core costs more than it saves.
constexpr double kWorthSharing = 4000;
constexpr int64_t kTasksPerThread = 8;
// A kernel call should cover this many points, or the loops around it dominate.
constexpr int64_t kPointsPerCall = 512;

bool lies_across(const Access& access, int row, int column, const Target& target) {
  return access.is_memory() && !access.indirect && access.strides[row] == 1 &&
         access.strides[column] != 0 && access.strides[column] != 1 &&
         target.transposes(access.dtype);
}

void move_axis(Nest& nest, int from, int to) {
  Dims order = range(0, nest.axes());
  order.erase(order.begin() + from);
  order.insert(order.begin() + to, from);
  nest.reorder_axes(order);
}

class LoopLaunch final : public Launch {
 public:
  LoopLaunch(Loop loop, double cost, int64_t lanes)
      : loop_(std::move(loop)), cost_(cost), lanes_(lanes) {
    scratch_bytes = loop_.scratch_bytes();
    parallel = cost > kWorthSharing;
  }

  bool run(const Frame& frame, Team& team) const override {
    const Loop::Addresses addresses = loop_.resolve(frame);
    const int64_t rows = loop_.rows();
    const int64_t columns = loop_.columns();
    if (!parallel || team.size() == 1) {
      loop_.run(frame.kernels, addresses, {0, rows}, {0, columns}, frame.scratch_of(0));
      return true;
    }
    const int64_t wanted =
        team.size() *
        std::clamp<int64_t>(static_cast<int64_t>(cost_ / (2 * kWorthSharing * team.size())), 1,
                            kTasksPerThread);
    const int64_t row_unit = loop_.transposes() ? 16 : 1;
    const int64_t row_units = ceil_div(rows, row_unit);
    const int64_t column_units = ceil_div(columns, lanes_);
    const bool enough_rows = row_units >= 4 * wanted || row_units % wanted == 0;
    const int64_t down = enough_rows ? wanted : std::min(row_units, 4 * wanted);
    const int64_t across = std::min(
        column_units, ceil_div(wanted, down) * (down % team.size() == 0 ? 1 : team.size()));
    const auto part = [](int64_t i, int64_t parts, int64_t units, int64_t unit, int64_t end) {
      return Loop::Range{units * i / parts * unit, std::min(units * (i + 1) / parts * unit, end)};
    };
    team.run(down * across, [&](int64_t task, int thread) {
      loop_.run(frame.kernels, addresses, part(task / across, down, row_units, row_unit, rows),
                part(task % across, across, column_units, lanes_, columns),
                frame.scratch_of(thread));
    });
    return true;
  }

 private:
  Loop loop_;
  double cost_;
  int64_t lanes_;
};

}  // namespace

int arrange_axes(Nest& nest, int column, const Target& target) {
  Dims order = range(0, nest.axes());
  move_to_front(order, [&](int64_t axis) { return nest.tags[axis] == kOuter; });
  nest.reorder_axes(order);
  int outer = static_cast<int>(std::ranges::count(nest.tags, kOuter));
  if (column >= 0) move_axis(nest, static_cast<int>(inverse(order)[column]), outer - 1);
  for (; outer < 2; ++outer) nest.insert_axis(0, 1, kOuter);

  int row = outer - 2;
  if (nest.extents[row] * nest.extents[outer - 1] * nest.extent_of(kReduced) < kPointsPerCall) {
    for (int axis = row - 1; axis >= 0; --axis) {
      if (nest.extents[axis] > 2 * nest.extents[row]) row = axis;
    }
  }
  for (int axis = 0; axis < outer - 1 && outer == nest.axes(); ++axis) {
    const auto across = [&](const Access& a) { return lies_across(a, axis, outer - 1, target); };
    if (nest.extents[axis] >= 4 && std::ranges::any_of(nest.accesses, across)) row = axis;
  }
  move_axis(nest, row, outer - 2);
  return outer;
}

Loop::Loop(Nest nest, int outer, int vector_axis, const Program& program, KernelSet& kernels)
    : extents_(nest.extents.begin(), nest.extents.begin() + outer),
      rows_(product(DimsRef(extents_).first(outer - 1))) {
  const int row = outer - 2;
  for (int axis = 0; axis < outer; ++axis) {
    for (const Access& access : nest.accesses) {
      strides_.push_back(access.strides[axis] * element_bytes(access));
    }
  }
  LoopKernel kernel{.code = {nest.code.begin(), nest.code.end()},
                    .axes = nest.axes() - row,
                    .vector_axis = vector_axis < 0 ? -1 : vector_axis - row};
  numbers_.append(nest.extents.begin() + outer, nest.extents.end());
  const bool may_stage = outer == nest.axes() && vector_axis >= 0 && nest.extents[row] >= 4;
  const auto shared_by_rows = [&](const Access& a) {
    return a.is_memory() && a.strides[row] == 0 && a.strides[row + 1] != 0;
  };
  const auto shared = std::ranges::count_if(nest.accesses, shared_by_rows);
  kernel.columns_outside =
      may_stage && 2 * shared >= std::ranges::count_if(nest.accesses, &Access::is_memory);
  if (kernel.columns_outside) rows_per_call_ = kBlock;
  Small<const Access*, 8> leaders;
  for (int i = 0; i < length(nest.accesses); ++i) {
    Access& access = nest.accesses[i];
    const int64_t bytes = element_bytes(access);
    places_.emplace_back(access, program);
    buffers_.push_back(access.buffer);
    const bool is_large =
        access.buffer >= 0 && program.buffers[access.buffer].bytes > kernels.target().l2_bytes / 2;
    if (is_large && !access.indirect && access.strides[row] != 0 && access.strides[row + 1] == 1 &&
        std::ranges::count(places_, places_.back()) == 1) {
      streamed_.push_back(i);
    }
    if (may_stage && lies_across(access, row, row + 1, kernels.target())) {
      staged_.push_back(
          {i, kernels.request(TransposeKernel{static_cast<int>(bytes)}), access.written, bytes});
      access.strides[row] = kBlock;
      access.strides[row + 1] = 1;
    }
    const auto* same = std::ranges::find_if(leaders, [&](const Access* leader) {
      return element_bytes(*leader) == bytes &&
             std::equal(access.strides.begin() + row, access.strides.end(),
                        leader->strides.begin() + row);
    });
    kernel.group_of_access.push_back(static_cast<int>(same - leaders.begin()));
    if (same != leaders.end()) continue;
    leaders.push_back(&access);
    LoopKernel::Group& group =
        kernel.groups.emplace_back(LoopKernel::Group{static_cast<int>(bytes), {}});
    for (int axis = row; axis < nest.axes(); ++axis) {
      const int64_t stride = access.strides[axis];
      const bool unit = stride == 1 && axis == vector_axis;
      // Rows count as moving even when there is one, which then needs no kernel of its own.
      const bool still =
          stride == 0 && (axis != row || access.buffer == kParams || kernel.columns_outside);
      group.strides.push_back(still ? LoopKernel::Zero : unit ? LoopKernel::Unit : LoopKernel::Any);
      if (!still && !unit) numbers_.push_back(stride * bytes);
    }
  }
  for (const Instr& instr : nest.code) {
    if (instr.kind == Instr::Literal) ir::store(&numbers_.emplace_back(0), instr.dtype, instr.word);
  }
  kernel_ = kernels.request(std::move(kernel));
}

Loop::Addresses Loop::resolve(const Frame& frame) const {
  Addresses addresses;
  for (const Place& place : places_) addresses.push_back(place.resolve(frame));
  return addresses;
}

Small<int> Loop::accesses_of(int buffer) const {
  Small<int> positions;
  for (int i = 0; i < length(buffers_); ++i) {
    if (buffers_[i] == buffer) positions.push_back(i);
  }
  return positions;
}

void Loop::append_identity(const KernelSet& kernels, Words& words) const {
  words.push_back(kernels.identity(kernel_));
  words.insert(words.end(), extents_.begin(), extents_.end());
  words.insert(words.end(), strides_.begin(), strides_.end());
}

void Loop::run(const KernelSet& kernels, const Addresses& addresses, Range rows, Range columns,
               char* scratch) const {
  const int count = length(addresses);
  const int row_axis = length(extents_) - 2;
  const LoopKernel::Function kernel = kernels.function<LoopKernel>(kernel_);
  Addresses first;
  while (rows.begin < rows.end) {
    first = addresses;
    const auto advance = [&](int axis, int64_t steps) {
      const int64_t* stride = strides(axis);
      for (int i = 0; steps != 0 && i < count; ++i) first[i] += steps * stride[i];
    };
    advance(row_axis + 1, columns.begin);
    int64_t rest = rows.begin;
    for (int axis = row_axis; axis > 0 && rest > 0; --axis) {
      advance(axis, rest % extents_[axis]);
      rest /= extents_[axis];
    }
    advance(0, rest);
    const int64_t in_run = row_axis == 0 ? rows.begin : rows.begin % extents_[row_axis];
    const int64_t run =
        std::min({rows.end - rows.begin, extents_[row_axis] - in_run, rows_per_call_});
    if (staged_.empty()) {
      kernel(first.data(), numbers_.data(), run, columns.end - columns.begin);
    } else {
      run_staged(kernels, first, run, columns.end - columns.begin, scratch);
    }
    rows.begin += run;
  }
}

void Loop::prefetch(const Addresses& addresses, Range rows, Range columns) const {
  const int row_axis = length(extents_) - 2;
  for (const int access : streamed_) {
    const int64_t element = strides(row_axis + 1)[access];
    int64_t address = addresses[access] + columns.begin * element;
    int64_t rest = rows.begin;
    for (int axis = row_axis; axis > 0; --axis) {
      address += rest % extents_[axis] * strides(axis)[access];
      rest /= extents_[axis];
    }
    address += rest * strides(0)[access];
    for (int64_t row = rows.begin; row < rows.end; ++row, address += strides(row_axis)[access]) {
      cpu::prefetch(Place::as_pointer(address), (columns.end - columns.begin) * element);
    }
  }
}

void Loop::run_staged(const KernelSet& kernels, const Addresses& first, int64_t rows,
                      int64_t columns, char* scratch) const {
  const int64_t* row_strides = strides(length(extents_) - 2);
  const int64_t* column_strides = strides(length(extents_) - 1);
  Addresses block(first.size());
  for (int64_t column = 0; column < columns; column += kBlock) {
    for (int64_t row = 0; row < rows; row += kBlock) {
      const int64_t height = std::min(kBlock, rows - row);
      const int64_t width = std::min(kBlock, columns - column);
      const auto origin = [&](int i) {
        return first[i] + row * row_strides[i] + column * column_strides[i];
      };
      for (int i = 0; i < length(first); ++i) block[i] = origin(i);
      const auto transpose = [&](bool written) {
        for (int k = 0; k < length(staged_); ++k) {
          const Staged& s = staged_[k];
          char* tile = scratch + k * kBlock * kBlock * 8;
          char* array = Place::as_pointer(origin(s.access));
          const int64_t stride = column_strides[s.access];
          const TransposeKernel::Function kernel = kernels.function<TransposeKernel>(s.kernel);
          block[s.access] = reinterpret_cast<int64_t>(tile);
          if (s.written && written)
            kernel(tile, kBlock * s.element_bytes, array, stride, height, width);
          if (!s.written && !written)
            kernel(array, stride, tile, kBlock * s.element_bytes, width, height);
        }
      };
      transpose(false);
      kernels.function<LoopKernel>(kernel_)(block.data(), numbers_.data(), height, width);
      transpose(true);
    }
  }
}

std::unique_ptr<Launch> make_loop_launch(const Step& step, const Program& program,
                                         KernelSet& kernels) {
  const Target& target = kernels.target();
  Nest nest = step.nest;
  nest.coalesce();
  auto [axis, cost] = vectorize(nest, target);
  double traffic = 0;
  for (const Access& access : nest.accesses) {
    if (access.is_memory())
      traffic += static_cast<double>(nest.reach(access) * size_of(access.dtype));
  }
  const bool along_reduced = axis >= 0 && nest.tags[axis] == kReduced;
  if (along_reduced) move_axis(nest, axis, nest.axes() - 1);
  const int outer = arrange_axes(nest, along_reduced ? -1 : axis, target);
  // A single point may as well use the kernel that longer runs do.
  const bool single = nest.points() == 1 && !step.sealed;
  if (single) {
    for (Access& access : nest.accesses) access.strides.back() = access.buffer == kParams ? 0 : 1;
  }
  const int vector_axis = along_reduced ? nest.axes() - 1 : axis >= 0 || single ? outer - 1 : -1;
  auto launch =
      std::make_unique<LoopLaunch>(Loop(std::move(nest), outer, vector_axis, program, kernels),
                                   cost, vector_axis == outer - 1 ? target.lanes() : 1);
  launch->traffic = traffic;
  return launch;
}

}  // namespace lazuli::cpu
