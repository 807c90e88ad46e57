// Compiles a model's graphs for some processors, and writes them as one package.
#pragma once

#include <functional>

#include "ir/graph.h"
#include "package/format.h"

namespace lazuli::packager {

// A weight, a buffer or a constant of the model.
struct Held {
  std::string name;
  std::string_view bytes;
  bool is_state = false;  // Some example writes it.
};

struct Tensor {
  ir::DType dtype;
  Words shape;
};

// The model, or a body of one of its routines, for one set of shapes. It calls nothing of ATen.
struct Example {
  ir::Graph graph;
  Words params;
  std::vector<Tensor> inputs, outputs;
  // Each of these says which of the graph's inputs, or outputs, a tensor is; or -1.
  std::vector<int> input_numbers, held_numbers, output_numbers;
  std::vector<std::string> origins;  // The operator and the line, for an error in a run.
  std::vector<Example> bodies;
};

// What a caller knows of an input or an output.
struct Label {
  std::string name;
  bool is_complex = false;  // The graph has it as floats, with a last dimension of 2.
};

// The model for each row of a grid. With no sizes, that has one.
struct Family {
  package::Grid grid;
  std::vector<Label> inputs, outputs;
  std::string structure;
  std::function<Example(int64_t row)> example;  // Threads may call it at once.
  Words probes;                                 // Some rows, which show what all of them are like.
};

struct Model {
  std::vector<Held> held;
  std::vector<Family> families;
  std::vector<std::pair<int, int64_t>> signatures;  // A family and a row.
  std::optional<package::Language> language;
};

struct Options {
  std::vector<std::string> targets;
  int threads = 1;  // That will run it.
  int compile_threads = 1;
  int vector_bits = 0;  // Narrows the host, if it is not 0.
  bool winograd = true;
};

// It works in short turns, between which its caller can show progress, or give up.
class Writer {
 public:
  // Both throw std::invalid_argument for an unknown target, and std::system_error if a write fails.
  Writer(int descriptor, Model model, Options options);
  ~Writer();
  // Returns how many more plans it has made. After 0, the file is whole.
  int64_t advance();

  [[nodiscard]] int64_t plans() const;

 private:
  class Work;
  std::unique_ptr<Work> work_;
};

// Throws as a Writer does.
void check_target(const std::string& name);

}  // namespace lazuli::packager
