#include "cpu/codegen/library.h"

#include <cmath>

#include "base/text.h"

namespace lazuli::cpu {
namespace {

template <class T, class Function>
void each_lane(T* a, const T* b, int64_t count) {
  for (int64_t i = 0; i < count; ++i) a[i] = Function()(a[i], b[i]);
}

}  // namespace

std::string library_symbol(ir::Op op, ir::DType dtype) {
  return str("lazuli_", name(op), "_", name(dtype));
}

std::vector<std::pair<std::string, void*>> library_functions() {
  std::vector<std::pair<std::string, void*>> functions;
  const auto add = [&]<class Function>(ir::Op op, Function) {
    functions.emplace_back(library_symbol(op, ir::DType::F32),
                           reinterpret_cast<void*>(&each_lane<float, Function>));
    functions.emplace_back(library_symbol(op, ir::DType::F64),
                           reinterpret_cast<void*>(&each_lane<double, Function>));
  };
#define X(op, function) add(ir::Op::op, [](auto a, auto) { return std::function(a); });
  LAZULI_MATH_OPS(X)
#undef X
#define X(op, function) add(ir::Op::op, [](auto a, auto b) { return std::function(a, b); });
  LAZULI_BINARY_MATH_OPS(X)
  X(Rem, fmod)
#undef X
  return functions;
}

}  // namespace lazuli::cpu
