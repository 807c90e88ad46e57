// A call without its data: the operator, the layouts of its operands, and its options.
#pragma once

#include <c10/core/ScalarType.h>

#include <memory>
#include <mutex>
#include <optional>

#include "base/dims.h"
#include "base/lru.h"
#include "ir/scalar.h"
#include "trace/operator.h"

namespace lazuli::trace {

using c10::ScalarType;

// Empty for the types that only ATen computes with, such as complex numbers.
std::optional<ir::DType> ir_type(ScalarType type);

struct Layout {
  ScalarType dtype = ScalarType::Undefined;  // Undefined for a result that is left out.
  Dims sizes;
  Dims strides;

  bool operator==(const Layout&) const = default;
  [[nodiscard]] bool defined() const { return dtype != ScalarType::Undefined; }
  [[nodiscard]] int rank() const { return length(sizes); }
  [[nodiscard]] int64_t numel() const { return product(sizes); }
  [[nodiscard]] int64_t item_bytes() const { return static_cast<int64_t>(c10::elementSize(dtype)); }
  [[nodiscard]] int64_t span_bytes() const { return span_of(sizes, strides) * item_bytes(); }
  // Whether both put each element in the same place.
  [[nodiscard]] bool lies_as(const Layout& other) const;
};

// An argument, less what may change from call to call: which storage a tensor is in, its offset
// there, and the values of numbers.
struct Argument {
  enum Kind : uint8_t {
    None,
    Undefined,   // A tensor that is left out.
    Tensor,      // `layout`
    Number,      // A Python number of type `layout.dtype`.
    Wrapped,     // The same, passed as a tensor.
    HostScalar,  // A 0-d CPU tensor.
    Int,         // These five have `ints`; floats are there as words.
    Bool,
    Ints,
    Bools,
    Floats,
    Text,
    Device,
    Tensors,  // These two have `items`.
    OptionalTensors,
  };
  Kind kind = None;
  bool written = false;
  bool is_unsigned = false;  // An int64 number from 2**63 up, whose word therefore looks negative.
  int tensor = -1;           // Its position among the call's tensors.
  int param = -1;  // The position of its value, or of a tensor's offset, among the call's params.
  Layout layout;
  Dims ints;
  std::string text;
  std::vector<Argument> items;

  [[nodiscard]] bool present() const { return kind > Undefined; }
  [[nodiscard]] bool is_number() const { return kind >= Number && kind <= HostScalar; }
  // The type of a number's word.
  [[nodiscard]] ir::DType word_type() const {
    return c10::isFloatingType(layout.dtype) ? ir::DType::F64 : ir::DType::I64;
  }
  // A number's value, given its word.
  [[nodiscard]] double value_of(ir::Word word) const {
    if (word_type() == ir::DType::F64) return ir::to_double(word);
    return is_unsigned ? static_cast<double>(static_cast<uint64_t>(word))
                       : static_cast<double>(word);
  }
};

// What the elements of a tensor must satisfy for an operator not to raise.
struct Requirement {
  int tensor;
  int64_t low = INT64_MIN;  // Both ends are allowed.
  int64_t high = INT64_MAX;
  std::optional<int64_t> also_allowed;
  bool nonzero = false;
};

enum class Route : uint8_t { Generated, Library, Fallback };

// An operator with all that decides the layouts of its results. Equal calls share one.
struct Signature {
  const Operator* op;
  ScalarType default_dtype;
  bool allows_tf32 = false;  // It multiplies, and torch.set_float32_matmul_precision allowed less.
  std::vector<Argument> arguments;
  std::vector<const Argument*> tensors;
  int num_params = 0;
  uint64_t digest = 0;  // The same in every process. It names calls in reports, and keys no cache.

  std::vector<Layout> results;                  // For each return that is a new tensor.
  std::vector<std::pair<int, Layout>> resized;  // Tensors that the operator gives a new layout.
  bool traceable = true;                        // If not, the call runs at once.
  Route route = Route::Fallback;
  std::vector<Requirement> requirements;
  bool may_fail = false;  // Depending on data, even if the requirements are met.

  // What a trace holds in its place: the same call without idle strides. Null if this is that one,
  // or if those strides decide where eager puts the results' elements.
  std::shared_ptr<const Signature> traced;

  // Whether ATen has been seen to accept the call with numbers of these classes. Thread-safe.
  [[nodiscard]] bool was_accepted(uint64_t number_classes) const;
  void note_accepted(uint64_t number_classes) const;

  // A None argument if there is no such parameter.
  [[nodiscard]] const Argument& operator[](std::string_view name) const;
  // "aten::add(f32[2,3], f32[3])"
  [[nodiscard]] std::string text() const;

 private:
  mutable std::atomic<uint64_t> last_accepted_ = ~uint64_t{0};  // It is found without the lock.
  mutable std::mutex accepted_mutex_;
  mutable Small<uint64_t> accepted_;
};

using SignatureRef = std::shared_ptr<const Signature>;

// Spells a signature as words, argument by argument, without allocating.
class SignatureKey {
 public:
  void start(const Operator& op, ScalarType default_dtype);
  void plain(Argument::Kind kind) { words.push_back(kind); }
  void number(Argument::Kind kind, ScalarType type) { header(kind, type, 0); }
  void integers(Argument::Kind kind, DimsRef values) {
    header(kind, ScalarType::Undefined, values.size());
    words.insert(words.end(), values.begin(), values.end());
  }
  void tensor(ScalarType dtype, DimsRef sizes, DimsRef strides) {
    header(Argument::Tensor, dtype, sizes.size());
    words.insert(words.end(), sizes.begin(), sizes.end());
    words.insert(words.end(), strides.begin(), strides.end());
  }
  void text(std::string_view value) { integers(Argument::Text, Dims(value.begin(), value.end())); }
  // The items follow.
  void list(Argument::Kind kind, size_t count) { header(kind, ScalarType::Undefined, count); }

  // The stride of a dimension of size 1 is idle: it leads to no element. This gives each the value
  // that it has in a dense tensor, and returns whether any had another.
  bool forget_idle_strides();
  // Makes the int64 number that was spelled at this position an unsigned one.
  void make_unsigned(size_t position) {
    words[position] = (words[position] & 0xFF) | static_cast<int64_t>(ScalarType::UInt64) << 8;
  }

  // Tensors spelled after the last argument become the results.
  [[nodiscard]] std::shared_ptr<Signature> decode() const;

  Small<int64_t, 48> words;

 private:
  void header(Argument::Kind kind, ScalarType type, size_t count) {
    words.push_back(kind | static_cast<int64_t>(type) << 8 | static_cast<int64_t>(count) << 16);
  }
};

// Remembers the signatures used most recently. Thread-safe.
SignatureRef find_signature(const SignatureKey& key);
// Returns the one that another thread has added meanwhile, if there is one.
SignatureRef add_signature(const SignatureKey& key, SignatureRef signature);

}  // namespace lazuli::trace
