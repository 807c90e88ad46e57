#pragma once

#include "fx/template.h"
#include "packager/packager.h"

namespace lazuli::fx {

// One trace of a model, or of a body in it, for some sets of shapes. Each view starts a slot of its
// own, and those of the inputs and outputs are dense and row-major.
struct PackageGraph {
  Template graph;
  Words values;
  // The terms that follow the sizes, and their values for each set in turn.
  Words open_terms, open_values;
  std::vector<View> inputs, outputs;
  std::vector<std::pair<int, View>> held;  // With its number among the model's tensors.
  std::vector<PackageGraph> bodies;
};

struct PackageFamily {
  packager::Family described;  // All but its examples and its probes.
  std::vector<PackageGraph> graphs;
  std::vector<int> graph_of_row;  // -1 for a hole.
};

// Gives `model` its families, and finds which of its held tensors are state. Throws c10::ValueError
// for state that shares its memory, and the writer does for an operator that only ATen can run.
std::unique_ptr<packager::Writer> package_writer(int descriptor, packager::Model model,
                                                 std::vector<PackageFamily> families,
                                                 const std::vector<std::string>& targets,
                                                 int threads);

}  // namespace lazuli::fx
