// DLPack's tensors, against the ports of a signature.
#pragma once

#include <lazuli.h>

#include <map>

#include "base/memory.h"
#include "package/format.h"

namespace lazuli::package {

// The strides of the tensors that a model's signatures show.
class ListedStrides {
 public:
  // Row-major, with no data. It points into the port, and into this.
  DLTensor tensor_for(const Port& port);
  // Null if the tensor has these strides: its caller may have copied it and given it another shape.
  [[nodiscard]] const int64_t* own_strides(const DLTensor& tensor) const {
    return strides_.contains(tensor.strides) ? nullptr : tensor.strides;
  }

 private:
  std::map<const int64_t*, Words> strides_;
};

// These two throw a Failure if one is not even a description of a tensor.
bool has_type_and_rank(const DLTensor& tensor, const Port& port);
bool fit(std::span<const DLTensor> tensors, std::span<const Port> ports);

// "float32"
std::string type_name(const Port& port);
// "(x: float32[2, 3], mask: bool[3])"
std::string text_of(std::span<const Port> ports);
// The same without names.
std::string text_of(std::span<const DLTensor> tensors);

// A caller's tensor in row-major order: where it lies, if it is so, and otherwise in a copy.
class Dense {
 public:
  // It has to fit the port. Throws a Failure if its memory cannot be used.
  Dense(const DLTensor& tensor, const int64_t* strides, const Port& port);

  [[nodiscard]] char* data() const { return copy_ ? copy_.get() : first_; }
  [[nodiscard]] const Port& port() const { return port_; }
  [[nodiscard]] bool is_copy() const { return copy_ != nullptr; }
  void copy_in() const;
  void copy_out() const;

  // Whether they have a byte in common, in the caller's memory.
  [[nodiscard]] bool overlaps(const Dense& other) const;

 private:
  // Calls `visit` with the start of each run of adjacent elements, in row-major order.
  template <class Visit>
  void for_each_run(const Visit& visit, char* from, int dim = 0) const;
  template <bool Inward>
  void copy() const;
  [[nodiscard]] std::vector<uintptr_t> sorted_runs() const;
  [[nodiscard]] bool overlaps_itself() const;

  const Port& port_;
  char* first_;
  // The dimensions that count the runs. A step is in bytes.
  struct Dimension {
    int64_t size, step;
  };
  std::vector<Dimension> outer_;
  int64_t run_bytes_ = 0;
  uintptr_t begin_ = 0, end_ = 0;  // All its bytes lie between them.
  memory::Block copy_;
};

// The inputs, copied in, and then the outputs. They have to fit the ports. Throws a Failure if
// they share memory in a way that a run would get wrong.
std::vector<Dense> dense_arguments(std::span<const DLTensor> inputs,
                                   std::span<const DLTensor> outputs,
                                   std::span<const Port> input_ports,
                                   std::span<const Port> output_ports, const ListedStrides& listed);

}  // namespace lazuli::package
