#pragma once

#include <atomic>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/residence.h"
#include "ir/executable.h"
#include "ir/sharding.h"

// What the XLA back end needs of PJRT. The bindings supply it from jaxlib, so every call takes the
// GIL; destructors do not.
namespace lazuli::xla {

// The devices that run a program.
enum class Span : uint8_t {
  Local,    // This process's own.
  Mesh,     // All of all processes, among which XLA partitions it.
  Replicas  // One of each process. Each has a program and arrays of its own.
};

// To join other processes is to start a new client, which cannot use the arrays of the last.
inline std::atomic<int> client_number = 0;

struct ArrayType {
  ir::DType dtype;
  int64_t count;
  const ir::Sharding* sharding = nullptr;  // Without one, it is flat.
  bool is_everywhere = false;              // It is for the programs of Span::Mesh.
  int client = client_number;

  static ArrayType of(const ir::Sharding& sharding, bool is_everywhere) {
    return {sharding.dtype, product(sharding.shape()), &sharding, is_everywhere};
  }
  [[nodiscard]] int64_t bytes() const { return count * size_of(dtype); }
  bool operator==(const ArrayType&) const = default;
};

class Array : public Remote {
 public:
  explicit Array(ArrayType type) : type(type) {}
  [[nodiscard]] int64_t bytes() const final { return type.bytes(); }
  [[nodiscard]] bool is_worth_a_copy() const final {
    return !is_on_a_mesh(type.sharding) || !is_float(type.dtype);
  }

  const ArrayType type;
};
using ArrayRef = std::shared_ptr<Array>;

class Program {
 public:
  virtual ~Program() = default;
  // Returns as soon as the work is queued, which it is once few enough programs are.
  [[nodiscard]] virtual std::vector<ArrayRef> run(std::span<const ArrayRef> arguments,
                                                  std::span<const ArrayType> results) const = 0;
  // How XLA has chosen to spread a result that was left to it.
  [[nodiscard]] virtual ir::Sharding choice(int result, ir::DType dtype, DimsRef shape) const = 0;
  [[nodiscard]] virtual std::vector<ir::Collective> collectives() const = 0;
};

class Client {
 public:
  virtual ~Client() = default;
  // "cpu", "cuda", "tpu" or another.
  virtual std::string platform() = 0;
  // Runs two programs on the same random floats. Unless they agree, says what the first has done.
  virtual std::string disagreement(const std::string& tried, const std::string& reference,
                                   std::span<const ArrayType> arguments) = 0;
  // `chooses` marks the results whose sharding is left to XLA.
  virtual std::unique_ptr<Program> compile(const std::string& stablehlo, Span span,
                                           const std::vector<bool>& chooses) = 0;
  // It has copied the data when it returns.
  virtual ArrayRef upload(ArrayType type, const char* data) = 0;
  // The same whole array for one device instead of all, or the reverse. Null if only the host can.
  virtual ArrayRef move(const Array& array) = 0;
  // Whether a process group of this size can be the replicas of a program. All its members ask.
  virtual bool has_replicas(int size) = 0;
  // Returns once all queued work has run. If there has been none, it does not take the GIL.
  virtual void wait() = 0;
};

inline Client* client = nullptr;

}  // namespace lazuli::xla
