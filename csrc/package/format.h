// A package on disk: a header, then blobs with no gaps between them. The last is the index.
// A new member goes last in `fields`; any other change needs a new format. schema.h has the plans.
#pragma once

#include <array>
#include <bit>

#include "package/schema.h"

namespace lazuli::package {

static_assert(std::endian::native == std::endian::little);

constexpr uint32_t kFormat = 2;
// As in PNG, the first and last bytes show a transfer that took the file for text.
constexpr std::array<char, 8> kMagic{'\x89', 'L', 'A', 'Z', 'U', 'L', 'I', '\n'};

// More than any machine has cores: a team's tables live on the caller's stack.
constexpr int32_t kMostThreads = 1024;

// A stretch of the file. It starts a cache line, and zeros fill its last one.
struct Blob {
  int64_t offset = 0, bytes = 0;
  uint64_t checksum = 0;  // The sum of those of its chunks.

  [[nodiscard]] int64_t padded_bytes() const { return round_up(bytes, plan::kLine); }
  auto fields() { return std::tie(offset, bytes, checksum); }
};

// Threads check a blob chunk by chunk.
constexpr int64_t kChunkBytes = 2 << 20;

// Of whole cache lines. It is against accidents, and any change within one word alters it.
uint64_t chunk_checksum(const char* data, int64_t bytes, int64_t number);

// Later formats keep its size, its first two fields and its last.
struct Header {
  std::array<char, 8> magic = kMagic;
  uint32_t format = kFormat;
  uint32_t convention = plan::kCallingConvention;
  Blob index;
  std::array<uint64_t, 2> unused{};
  uint64_t checksum = 0;

  [[nodiscard]] uint64_t computed_checksum() const {
    Header rest = *this;
    rest.checksum = 0;
    return chunk_checksum(reinterpret_cast<const char*>(&rest), sizeof(rest), 0);
  }
};
static_assert(sizeof(Header) == plan::kLine);

// A dense, row-major tensor that the caller supplies.
struct Port {
  std::string name;
  uint8_t code = 0, bits = 0;  // DLPack's.
  Words shape;
  bool written = false;

  [[nodiscard]] int64_t bytes() const { return product(shape) * (bits / 8); }
  auto fields() { return std::tie(name, code, bits, shape, written); }
};

struct Signature {
  std::vector<Port> inputs, outputs;
  std::string structure;
  Words params;       // Of its schedules, if those have none.
  int32_t grid = -1;  // If it takes other shapes than its ports have.

  auto fields() { return std::tie(inputs, outputs, structure, params, grid); }
};

// A blob that holds forms and then rows, as table.h reads them.
struct Table {
  int32_t blob = 0;
  std::vector<int32_t> form_bytes, row_bytes;

  auto fields() { return std::tie(blob, form_bytes, row_bytes); }
};

// Every combination of some sizes. Each is a row of its tables; the last size counts fastest.
struct Grid {
  struct Size {
    std::string name;
    int64_t min = 0, max = 0;

    auto fields() { return std::tie(name, min, max); }
  };
  // A dimension of an input: `factor` times a size, if it follows one, plus `offset`.
  struct Axis {
    int32_t size = -1;
    int64_t factor = 1, offset = 0;

    auto fields() { return std::tie(size, factor, offset); }
  };
  std::vector<Size> sizes;
  std::vector<std::vector<Axis>> inputs;
  Table output_shapes;
  Words holes;  // The rows for which the model raises, in order. The tables repeat another there.

  auto fields() { return std::tie(sizes, inputs, output_shapes, holes); }
};

// Its one signature takes int64 tokens, as many as its grid allows, and the int64 position of the
// first. It gives the fp32 logits after the last. Its state is the cache.
struct Language {
  int32_t context = 0, tokens = 0;
  std::vector<int32_t> stops;
  bool rewinds = true;  // If not, a step starts at position 0 or where the last one ended.

  auto fields() { return std::tie(context, tokens, stops, rewinds); }
};

// Memory that the model writes, of which each instance has its own.
struct State {
  std::string name;
  int64_t bytes = 0;
  int32_t blob = -1;  // Its first contents, unless those are zeros.

  auto fields() { return std::tie(name, bytes, blob); }
};

// What one input or output of a plan is.
struct Binding {
  enum Kind : uint8_t { Unused, Input, Output, State, Constant };
  Kind kind = Unused;
  int32_t index = 0;  // In the signature, the states or the blobs.

  auto fields() { return std::tie(kind, index); }
};

struct Schedule;

// What a plan::Call does. routines.h gives the sizes of the first two. Those of the others are the
// bytes of their results, and their two bodies take all of their operands as inputs.
struct Routine {
  enum Kind : uint8_t { None, Argsort, Fourier, Cond, While };
  Kind kind = None;
  Words sizes;
  std::vector<Schedule> bodies;
};

// By tags, since the reader limits the depth of such trees.
void describe(auto& v, Routine& x) {
  v.member(1, x.kind), v.member(2, x.sizes), v.member(3, x.bodies);
}

// How one signature runs on up to so many threads.
struct Schedule {
  int32_t signature = 0, threads = kMostThreads;
  plan::Plan plan;
  std::vector<int32_t> kernels;  // In Code::images.
  std::vector<Binding> inputs, outputs;
  std::vector<int32_t> weights;  // The blobs that Place::Packed counts.
  Words params;
  std::vector<Routine> routines;

  auto fields() {
    return std::tie(signature, threads, plan, kernels, inputs, outputs, weights, params, routines);
  }
};

struct Code {
  std::vector<plan::Image> images;
  std::vector<Schedule> schedules;  // Those of one signature in order of their threads.
  std::vector<Table> tables;        // For each grid, the schedules of its rows.
  // So that no table need be read for them: the blobs that those use, and their largest memory.
  std::vector<int32_t> plain, packed;
  int64_t working_bytes = 0;

  auto fields() { return std::tie(images, schedules, tables, plain, packed, working_bytes); }
};

// The model for one kind of processor.
struct Variant {
  std::string name, architecture;
  std::vector<std::string> features;  // All that its kernels may use, in LLVM's names.
  int32_t code = 0;                   // The blob of its Code.

  auto fields() { return std::tie(name, architecture, features, code); }
};

struct Index {
  std::vector<Blob> blobs;
  std::vector<Signature> signatures;
  std::vector<State> states;
  std::vector<Variant> variants;  // The fastest first.
  int32_t threads = 1;            // What it was tuned for.
  std::vector<Grid> grids;
  std::optional<Language> language;

  auto fields() { return std::tie(blobs, signatures, states, variants, threads, grids, language); }
};

}  // namespace lazuli::package
