// Runs a serialized plan of one input and one output, with the runtime alone:
//   run_bundle STEM OUTPUT_BYTES   reads STEM.plan and STEM.in, and writes STEM.out.
#include <array>
#include <fstream>
#include <iostream>
#include <sstream>

#include "rt/run.h"

namespace {

std::string contents(const std::string& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path).rdbuf();
  return bytes.str();
}

bool run(const std::string& stem, size_t output_bytes) {
  using namespace lazuli;
  const auto bundle = plan::deserialize<plan::Bundle>(contents(stem + ".plan"));
  verify(bundle.plan);
  std::vector<rt::Code> kernels(bundle.images.size());
  std::ranges::transform(bundle.images, kernels.begin(), rt::load);
  std::string input = contents(stem + ".in");
  std::string output(output_bytes, 0);
  const std::array inputs{rt::Input{input.data()}};
  const std::array outputs{output.data()};
  return rt::run(bundle.plan, kernels, {inputs, outputs, {}, 2}) && std::ofstream(stem + ".out")
                                                                        << output;
}

}  // namespace

int main(int count, char** arguments) {
  try {
    return count == 3 && run(arguments[1], std::stoul(arguments[2])) ? 0 : 1;
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return 1;
  }
}
