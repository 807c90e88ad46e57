// One ATen call as a lowering sees it, and the registry of lowerings.
#pragma once

#include <functional>

#include "ir/arithmetic.h"
#include "lower/storage.h"

namespace lazuli::lower {

using ir::Box;
using ir::concat;
using ir::DType;
using ir::Op;
using ir::Value;
using ir::Values;
using trace::Argument;
using trace::Signature;
using Name = std::string_view;

// One recorded call, as its lowering sees it. Arguments go by their names in ATen's schema, so one
// lowering serves all overloads, with their in-place and out= forms.
class Call {
 public:
  Call(ir::Graph& graph, Params& params, std::vector<Storage>& storages, const trace::Trace& trace,
       int node, bool is_off_host);

  ir::Graph& graph;
  const Signature& signature;
  const bool is_off_host;

  // What PyTorch promotes the operands to.
  [[nodiscard]] DType common() const { return common_; }
  void set_common(DType type) { common_ = type; }
  // Integer operands will be computed on as the default float type.
  void promote_to_float();

  // An operand, rounded to the common type and then widened for arithmetic.
  Value operator[](Name name) { return stored(name).to(common_).to(widened(common_)); }
  // An operand in the type that arithmetic is done in, without rounding first.
  Value wide(Name name) { return stored(name).to(widened(common_)); }
  Value stored(Name name) { return read(signature[name]); }
  Value read(const Argument& argument);
  // Absent items are null.
  Values list(Name name);

  [[nodiscard]] bool has(Name name) const { return signature[name].present(); }
  [[nodiscard]] int64_t integer(Name name) const { return signature[name].ints[0]; }
  [[nodiscard]] bool flag(Name name) const { return has(name) && integer(name) != 0; }
  [[nodiscard]] const Dims& ints(Name name) const { return signature[name].ints; }
  // A list with one item stands for `count` equal ones.
  [[nodiscard]] Dims ints(Name name, int count) const;
  [[nodiscard]] const std::string& text(Name name) const { return signature[name].text; }
  [[nodiscard]] const Dims& sizes(Name name) const { return signature[name].layout.sizes; }
  // A dimension of an array of this rank, counted from the front.
  [[nodiscard]] int64_t dim(Name name, int rank) const;
  // The same for a list, sorted; all dimensions if it is absent or empty.
  [[nodiscard]] Dims dims(Name name, int rank) const;

  // The value of a number. The graph is then good for that value alone.
  double fixed(Name name);
  // The same, unless the number has been seen to change.
  std::optional<double> steady(Name name);
  // Whether a factor such as `alpha` is absent, or the integer 1 that it defaults to.
  bool is_one(Name name);

  // The results are the new tensors; or the out= arguments; or, in place, the first argument.
  [[nodiscard]] const trace::Layout& result(int i = 0) const { return *targets_[i].layout; }
  [[nodiscard]] DType result_type(int i = 0) const { return *trace::ir_type(result(i).dtype); }
  [[nodiscard]] int num_results() const { return length(targets_); }
  [[nodiscard]] bool wants(int i) const { return result(i).defined() && result(i).numel() > 0; }
  // Values are converted to the type of their place, and reshaped or broadcast to its shape.
  void give(int i, Value value);
  void write(const Argument& argument, Value value);

  Storage& storage_of(const Argument& argument) { return storages_[slots_[argument.tensor]]; }
  Storage& result_storage(int i) { return storages_[targets_[i].slot]; }
  [[nodiscard]] Offset offset_of(const Argument& argument) const { return {0, param_of(argument)}; }
  [[nodiscard]] int param_of(const Argument& argument) const {
    return first_param_ + argument.param;
  }
  Params& params;

  template <ir::Number T>
  Value number(T value) {
    return constant(graph, widened(common_), value);
  }
  Value filled(DType dtype, double value, const Dims& shape) {
    return broadcast(constant(graph, dtype, value), shape);
  }
  // 0, 1, ... along one dimension of an array of this rank.
  Value positions(int64_t count, int64_t dim, int rank);

 private:
  struct Target {
    const trace::Layout* layout;
    int slot;
    Offset offset;
  };
  void put(const Target& target, Value value);

  std::vector<Storage>& storages_;
  std::span<const int32_t> slots_;
  int first_param_;
  Small<Target> targets_;
  DType common_ = DType::F32;
};

// The promoted type of a call's operands, by the rules of torch.result_type.
c10::ScalarType promoted_type(const Signature& signature);

struct Lowering {
  std::function<Values(Call&)> build;  // A null value leaves that result alone.
  std::function<bool(const Signature&)> accepts;
  std::function<std::vector<trace::Requirement>(const Signature&)> requirements;
  // Calls that ATen's kernel runs faster. On the host they are library calls.
  std::function<bool(const Signature&)> is_slower;
  // Calls that are left to ATen for the values of their numbers, which no signature holds.
  std::function<bool(Call&)> declines;
  bool may_fail = false;  // `build` adds checks of its own.
  bool enabled = true;

  Lowering& when(decltype(accepts) test) { return accepts = std::move(test), *this; }
  Lowering& requiring(decltype(requirements) list) { return requirements = std::move(list), *this; }
  Lowering& slower_when(decltype(is_slower) test) { return is_slower = std::move(test), *this; }
  Lowering& unless(decltype(declines) test) { return declines = std::move(test), *this; }
  Lowering& checked() { return may_fail = true, *this; }
};

// The lowerings of all operator families, by family name.
class Registry {
 public:
  using Names = std::initializer_list<const char*>;

  // `build` returns a Value or Values.
  template <class Build>
  Lowering& add(Names families, const Build& build) {
    if constexpr (std::is_same_v<decltype(build(std::declval<Call&>())), Value>) {
      return insert(families, [build](Call& c) { return Values{build(c)}; });
    } else {
      return insert(families, build);
    }
  }

  Lowering* find(const std::string& family);
  static Registry& instance();
  // Those that a back end off the host has in place of library calls.
  static Registry& off_host();
  static Registry& cudnn();

 private:
  Lowering& insert(Names families, std::function<Values(Call&)> build);
  std::unordered_map<std::string, std::shared_ptr<Lowering>> lowerings_;
};

// One for each file in ops/.
// clang-format off
#define LAZULI_FAMILIES(X) \
  X(activation) X(arithmetic) X(attention) X(convolution) X(creation) X(embedding) X(indexing) \
  X(loss) X(matmul) X(normalization) X(optimizer) X(pooling) X(quantized) X(reduction) \
  X(recurrent) X(resampling) X(sampling) X(scattering) X(shaping) X(special) \
  X(adaptive_pooling) X(distributed) X(grouped)
// clang-format on
#define X(family) void add_##family(Registry& r);
LAZULI_FAMILIES(X)
#undef X
void add_library_calls(Registry& r);
void add_cudnn(Registry& r);

// Hands the call to ATen, at its place in the graph.
void lower_as_extern(Call& call, const trace::SignatureRef& signature);

}  // namespace lazuli::lower
