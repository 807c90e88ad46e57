#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/residence.h"
#include "ir/dtype.h"

// What the XLA back end needs of PJRT. The bindings supply it from jaxlib, so every call takes the
// GIL; destructors do not.
namespace lazuli::xla {

struct ArrayType {
  ir::DType dtype;
  int64_t count;

  [[nodiscard]] int64_t bytes() const { return count * size_of(dtype); }
  bool operator==(const ArrayType&) const = default;
};

// Always flat.
class Array : public Remote {
 public:
  explicit Array(ArrayType type) : type(type) {}
  [[nodiscard]] int64_t bytes() const final { return type.bytes(); }

  const ArrayType type;
};
using ArrayRef = std::shared_ptr<Array>;

class Program {
 public:
  virtual ~Program() = default;
  // Returns as soon as the work is queued, which it is once few enough programs are.
  [[nodiscard]] virtual std::vector<ArrayRef> run(std::span<const ArrayRef> arguments,
                                                  std::span<const ArrayType> results) const = 0;
};

class Client {
 public:
  virtual ~Client() = default;
  // "cpu", "cuda", "tpu" or another.
  virtual std::string platform() = 0;
  // Runs two programs on the same random floats. Unless they agree, says what the first has done.
  virtual std::string disagreement(const std::string& tried, const std::string& reference,
                                   std::span<const ArrayType> arguments) = 0;
  virtual std::unique_ptr<Program> compile(const std::string& stablehlo) = 0;
  // It has copied the data when it returns.
  virtual ArrayRef upload(ArrayType type, const char* data) = 0;
  // Returns once all queued work has run. If there has been none, it does not take the GIL.
  virtual void wait() = 0;
};

inline Client* client = nullptr;

}  // namespace lazuli::xla
