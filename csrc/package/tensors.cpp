#include "package/tensors.h"

#include <cstring>

#include "package/failure.h"

namespace lazuli::package {
namespace {

DimsRef shape_of(const DLTensor& tensor) {
  if (tensor.ndim < 0 || (tensor.ndim > 0 && tensor.shape == nullptr))
    throw Failure(LAZULI_BAD_ARGUMENT, "a tensor has no shape");
  return {tensor.shape, static_cast<size_t>(tensor.ndim)};
}

std::string type_name(DLDataType type) {
  constexpr std::array kKinds{"int", "uint", "float", "handle", "bfloat", "complex", "bool"};
  const auto [code, bits, lanes] = type;
  std::string name = code < kKinds.size() ? kKinds[code] : str("type", int{code}, "_");
  if (name != "bool" || bits != 8) name += str(int{bits});
  return lanes == 1 ? name : str(name, "x", lanes);
}

std::string type_text(const DLTensor& tensor) {
  return str(type_name(tensor.dtype), "[", join(shape_of(tensor), ", "), "]");
}

DLTensor tensor_for(const Port& port) {
  return {.device = {kDLCPU, 0},
          .ndim = length(port.shape),
          .dtype = {port.code, port.bits, 1},
          .shape = const_cast<int64_t*>(port.shape.data())};
}

}  // namespace

DLTensor ListedStrides::tensor_for(const Port& port) {
  Words strides(std::max<size_t>(port.shape.size(), 1), 1);
  for (int dim = length(port.shape) - 1; dim > 0; --dim)
    strides[dim - 1] = strides[dim] * std::max<int64_t>(port.shape[dim], 1);
  DLTensor tensor = package::tensor_for(port);
  tensor.strides = strides.data();
  strides_[tensor.strides] = std::move(strides);
  return tensor;
}

bool has_type_and_rank(const DLTensor& tensor, const Port& port) {
  return tensor.dtype.code == port.code && tensor.dtype.bits == port.bits &&
         tensor.dtype.lanes == 1 && shape_of(tensor).size() == port.shape.size();
}

bool fit(std::span<const DLTensor> tensors, std::span<const Port> ports) {
  return std::ranges::equal(tensors, ports, [](const DLTensor& tensor, const Port& port) {
    return has_type_and_rank(tensor, port) && std::ranges::equal(shape_of(tensor), port.shape);
  });
}

std::string type_name(const Port& port) { return type_name(DLDataType{port.code, port.bits, 1}); }

std::string text_of(std::span<const Port> ports) {
  std::vector<std::string> parts;
  for (const Port& port : ports) parts.push_back(port.name + ": " + type_text(tensor_for(port)));
  return "(" + on_one_line(join(parts, ", ")) + ")";
}

std::string text_of(std::span<const DLTensor> tensors) {
  std::vector<std::string> parts(tensors.size());
  std::ranges::transform(tensors, parts.begin(), type_text);
  return "(" + join(parts, ", ") + ")";
}

Dense::Dense(const DLTensor& tensor, const int64_t* strides, const Port& port)
    : port_(port), first_(static_cast<char*>(tensor.data)) {
  // A caller's value may lie outside the enumeration.
  int32_t device = 0;
  std::memcpy(&device, &tensor.device.device_type, sizeof(device));
  if (device != kDLCPU) throw Failure(LAZULI_BAD_ARGUMENT, port.name, " is not on the CPU");
  if (port.bytes() == 0) return;
  if (first_ == nullptr) throw Failure(LAZULI_BAD_ARGUMENT, port.name, " has no data");
  first_ += tensor.byte_offset;
  const int64_t element = port.bits / 8;
  run_bytes_ = element;
  begin_ = end_ = reinterpret_cast<uintptr_t>(first_);
  for (int dim = length(port.shape) - 1; dim >= 0; --dim) {
    const int64_t size = port.shape[dim];
    if (size == 1) continue;
    const int64_t step = strides == nullptr ? run_bytes_ : strides[dim] * element;
    if (outer_.empty() && step == run_bytes_) {
      run_bytes_ *= size;
    } else {
      outer_.insert(outer_.begin(), {size, step});
      (step < 0 ? begin_ : end_) += (size - 1) * step;
    }
  }
  end_ += run_bytes_;
  if (outer_.empty() && begin_ % element == 0) return;
  if (port.written && overlaps_itself()) {
    throw Failure(LAZULI_BAD_ARGUMENT, port.name,
                  " is written, so its elements cannot overlap, as they do with a stride of 0");
  }
  copy_ = memory::block(port.bytes());
}

template <class Visit>
void Dense::for_each_run(const Visit& visit, char* from, int dim) const {
  if (outer_.empty()) return visit(from);
  const auto [size, step] = outer_[dim];
  if (dim + 1 == length(outer_)) {
    for (int64_t i = 0; i < size; ++i) visit(from + i * step);
  } else {
    for (int64_t i = 0; i < size; ++i) for_each_run(visit, from + i * step, dim + 1);
  }
}

template <bool Inward>
void Dense::copy() const {
  const auto runs_of = [&](auto bytes) {
    char* dense = copy_.get();
    for_each_run(
        [&dense, bytes](char* run) {
          std::memcpy(Inward ? dense : run, Inward ? run : dense, bytes);
          dense += bytes;
        },
        first_);
  };
  // A transposed tensor's runs are single elements, each of which is worth no call.
  switch (run_bytes_) {
    case 1: return runs_of(std::integral_constant<size_t, 1>());
    case 2: return runs_of(std::integral_constant<size_t, 2>());
    case 4: return runs_of(std::integral_constant<size_t, 4>());
    case 8: return runs_of(std::integral_constant<size_t, 8>());
    default: return runs_of(run_bytes_);
  }
}

void Dense::copy_in() const {
  if (copy_) copy<true>();
}

void Dense::copy_out() const {
  if (copy_ && port_.written) copy<false>();
}

std::vector<uintptr_t> Dense::sorted_runs() const {
  std::vector<uintptr_t> runs;
  for_each_run([&](char* run) { runs.push_back(reinterpret_cast<uintptr_t>(run)); }, first_);
  std::ranges::sort(runs);
  return runs;
}

bool Dense::overlaps_itself() const {
  // Usually each dimension steps over all that the shorter ones reach.
  std::vector<Dimension> dimensions = outer_;
  std::ranges::sort(dimensions, {}, [](const Dimension& d) { return std::abs(d.step); });
  int64_t reach = run_bytes_;
  bool is_nested = true;
  for (const auto [size, step] : dimensions) {
    is_nested = is_nested && std::abs(step) >= reach;
    reach += (size - 1) * std::abs(step);
  }
  if (is_nested) return false;
  const std::vector<uintptr_t> runs = sorted_runs();
  const auto touch = [&](uintptr_t run, uintptr_t next) { return run + run_bytes_ > next; };
  return std::ranges::adjacent_find(runs, touch) != runs.end();
}

bool Dense::overlaps(const Dense& other) const {
  if (std::max(begin_, other.begin_) >= std::min(end_, other.end_)) return false;
  // Columns of one matrix lie between each other, and share nothing.
  const std::vector<uintptr_t> theirs = other.sorted_runs();
  auto next = theirs.begin();
  for (const uintptr_t run : sorted_runs()) {
    while (next != theirs.end() && *next + other.run_bytes_ <= run) ++next;
    if (next != theirs.end() && *next < run + run_bytes_) return true;
  }
  return false;
}

std::vector<Dense> dense_arguments(std::span<const DLTensor> inputs,
                                   std::span<const DLTensor> outputs,
                                   std::span<const Port> input_ports,
                                   std::span<const Port> output_ports,
                                   const ListedStrides& listed) {
  std::vector<Dense> given;
  given.reserve(inputs.size() + outputs.size());
  const auto add = [&](const DLTensor& tensor, const Port& port, bool is_output) {
    const Dense& added = given.emplace_back(tensor, listed.own_strides(tensor), port);
    for (const Dense& earlier : std::span(given).first(given.size() - 1)) {
      // An output may take the place of an input that is only read, if a copy comes between them.
      const bool spoils = is_output ? !added.is_copy() && !earlier.is_copy() : port.written;
      if ((spoils || earlier.port().written) && added.overlaps(earlier)) {
        throw Failure(LAZULI_BAD_ARGUMENT, earlier.port().name, " and ", port.name,
                      " overlap, and the model writes to one of them");
      }
    }
    if (!is_output) added.copy_in();
  };
  for (int i = 0; i < length(inputs); ++i) add(inputs[i], input_ports[i], false);
  for (int i = 0; i < length(outputs); ++i) add(outputs[i], output_ports[i], true);
  return given;
}

}  // namespace lazuli::package
