#include "package/file.h"

#include <cstring>

#include "base/serialize.h"
#include "package/failure.h"
#include "package/format_1.h"
#include "package/grid.h"

namespace lazuli::package {
namespace {

// No tensor is this large, and sums of such sizes cannot overflow.
constexpr int64_t kMostBytes = int64_t{1} << 56;

bool is_within(int64_t index, const auto& items) { return index >= 0 && index < std::ssize(items); }

bool lies_before(const Blob& blob, int64_t end) {
  return blob.offset >= int64_t{sizeof(Header)} && blob.offset % plan::kLine == 0 &&
         blob.offset <= end && blob.bytes >= 0 && blob.bytes <= end - blob.offset;
}

bool is_sound(const Port& port) {
  int64_t bytes = port.bits / 8;
  for (const int64_t size : port.shape) {
    if (size < 0 || __builtin_mul_overflow(bytes, std::max<int64_t>(size, 1), &bytes)) return false;
  }
  return port.bits >= 8 && std::has_single_bit(port.bits) && bytes < kMostBytes &&
         port.shape.size() <= LAZULI_MAX_NDIM;
}

bool is_sound(const plan::Image& image) {
  return is_within(image.entry, image.bytes) &&
         std::ranges::all_of(image.imports, [&](const plan::Image::Import& import) {
           return import.offset >= 0 && import.offset <= std::ssize(image.bytes) - 8;
         });
}

struct Chunk {
  int64_t offset, bytes, number;

  Chunk(const Blob& blob, int64_t number)
      : offset(blob.offset + number * kChunkBytes),
        bytes(std::min(kChunkBytes, blob.padded_bytes() - number * kChunkBytes)),
        number(number) {}

  // Returns the checksum of the very bytes that will be used.
  [[nodiscard]] uint64_t fetch(const Contents& contents) const {
    contents.fetch(offset, bytes);
    return chunk_checksum(contents.data() + offset, bytes, number);
  }
};

}  // namespace

UsedBlobs::UsedBlobs(const Code& code)
    : plain(code.plain.begin(), code.plain.end()), packed(code.packed.begin(), code.packed.end()) {
  for (const Schedule& schedule : code.schedules) add(schedule);
}

void UsedBlobs::add(const Schedule& schedule) {
  for (const Binding& binding : schedule.inputs) {
    if (binding.kind == Binding::Constant) plain.insert(binding.index);
  }
  packed.insert(schedule.weights.begin(), schedule.weights.end());
  for (const Routine& routine : schedule.routines) {
    for (const Schedule& body : routine.bodies) add(body);
  }
}

auto File::parsed(const auto& parse) const {
  try {
    return parse();
  } catch (const FromLaterRelease& error) {
    throw Failure(LAZULI_UNSUPPORTED, "cannot read ", path_, ": ", error.what());
  } catch (const Malformed& error) {
    throw Failure(LAZULI_BAD_FILE, path_, " is damaged: ", error.what());
  }
}

File::File(std::string path, Access access)
    : path_(std::move(path)), contents_(std::make_unique<Contents>(path_, access)) {
  const Header header = read_header();
  format_ = header.format;
  index_ = read(header.index, deserialize<Index>);
  check_index(header.index);
}

void File::require(bool holds, const char* fault) const {
  if (!holds) throw Failure(LAZULI_BAD_FILE, path_, " is damaged: ", fault);
}

Header File::read_header() const {
  Header header;
  const int64_t present = std::min<int64_t>(bytes(), sizeof(header));
  contents_->fetch(0, present);
  std::memcpy(static_cast<void*>(&header), contents_->data(), present);
  if (header.magic != kMagic) throw Failure(LAZULI_BAD_FILE, path_, " is not a Lazuli package");
  if (bytes() < int64_t{sizeof(header)})
    throw Failure(LAZULI_BAD_FILE, path_, " is truncated: it ends within its header");
  if (header.format > kFormat || header.convention > plan::kCallingConvention) {
    throw Failure(LAZULI_UNSUPPORTED, path_,
                  header.checksum == header.computed_checksum() ? " is" : " is damaged, or",
                  " from a later release: it has format version ", header.format,
                  " and calling convention ", header.convention, ", and this runtime has ", kFormat,
                  " and ", plan::kCallingConvention);
  }
  require(header.checksum == header.computed_checksum() && header.format >= 1 &&
              header.convention == plan::kCallingConvention &&
              lies_before(header.index, kMostBytes),
          "its header does not match its checksum");
  const int64_t expected = header.index.offset + header.index.padded_bytes();
  if (bytes() < expected) {
    throw Failure(LAZULI_BAD_FILE, path_, " is truncated: it has ", bytes(), " of its ", expected,
                  " bytes");
  }
  require(bytes() == expected, "bytes follow its end");
  return header;
}

template <class T>
T File::read(const Blob& blob, T (*parse)(std::string_view)) const {
  uint64_t checksum = 0;
  for (int64_t i = 0; i * kChunkBytes < blob.bytes; ++i)
    checksum += Chunk(blob, i).fetch(*contents_);
  require(checksum == blob.checksum, "its tables or its code do not match their checksum");
  return parsed(
      [&] { return parse({contents_->data() + blob.offset, static_cast<size_t>(blob.bytes)}); });
}

void File::check_index(const Blob& own) const {
  for (const Blob& blob : index_.blobs) require(lies_before(blob, own.offset), "a blob is outside");
  for (const Signature& signature : index_.signatures) {
    for (const auto* ports : {&signature.inputs, &signature.outputs}) {
      for (const Port& port : *ports) require(is_sound(port), "a tensor has no possible size");
    }
  }
  for (const State& state : index_.states) {
    require(state.blob < 0 ? state.bytes >= 0 && state.bytes < kMostBytes
                           : is_within(state.blob, index_.blobs) &&
                                 index_.blobs[state.blob].bytes == state.bytes,
            "its state has no contents");
  }
  for (const Variant& variant : index_.variants)
    require(is_within(variant.code, index_.blobs), "a target has no code");
  require(!index_.signatures.empty() && !index_.variants.empty() && index_.threads > 0,
          "it holds nothing to run");
  check_grids();
  if (index_.language) check_language(*index_.language);
}

void File::check_grids() const {
  // Products of two such numbers cannot overflow.
  const auto is_small = [](int64_t number) { return number >= -INT32_MAX && number <= INT32_MAX; };
  for (const Grid& grid : index_.grids) {
    int64_t rows = 1;
    for (const auto& [name, min, max] : grid.sizes) {
      require(min >= 0 && min <= max && is_small(max) && is_small(rows *= max - min + 1),
              "a size has no possible range");
    }
    for (const std::vector<Grid::Axis>& axes : grid.inputs) {
      for (const Grid::Axis& axis : axes) {
        require(axis.size < 0 ? axis.offset >= 0
                              : is_within(axis.size, grid.sizes) && axis.factor > 0 &&
                                    is_small(axis.factor) && is_small(axis.offset) &&
                                    range_of(grid, axis).min >= 0,
                "a dimension has no possible range");
      }
    }
    require(is_within(grid.output_shapes.blob, index_.blobs), "a table is missing");
  }
  const auto has_rank = [](const Port& port, const std::vector<Grid::Axis>& axes) {
    return port.shape.size() == axes.size();
  };
  for (const Signature& signature : index_.signatures) {
    require(
        signature.grid < 0 ||
            (is_within(signature.grid, index_.grids) &&
             std::ranges::equal(signature.inputs, index_.grids[signature.grid].inputs, has_rank)),
        "a signature does not fit its ranges");
  }
}

void File::check_language(const Language& language) const {
  const Signature& step = index_.signatures[0];
  require(language.context > 0 && language.tokens > 0 && step.grid == 0 &&
              index_.grids[0].sizes.size() == 1 && step.inputs.size() == 2 &&
              step.inputs[0].shape.size() == 1 &&
              range_of(index_.grids[0], index_.grids[0].inputs[0][0]).min == 1 &&
              step.outputs.size() == 1 &&
              step.outputs[0].bytes() == language.tokens * int64_t{sizeof(float)},
          "its language model has no step");
}

Code File::code(const Variant& variant) const {
  Code code = read(index_.blobs[variant.code], format_ == 1 ? read_format_1 : deserialize<Code>);
  for (const plan::Image& image : code.images) require(is_sound(image), "a kernel is incomplete");
  std::set<int32_t> planned;
  for (Schedule& schedule : code.schedules) {
    require(is_within(schedule.signature, index_.signatures), "a plan has no signature");
    const Signature& signature = index_.signatures[schedule.signature];
    check_schedule(schedule, code, &signature);
    if (schedule.params.empty()) schedule.params = signature.params;
    planned.insert(schedule.signature);
  }
  for (int i = 0; i < length(index_.signatures); ++i)
    require(planned.contains(i) == (index_.signatures[i].grid < 0), "a signature has no plan");
  require(code.tables.size() == index_.grids.size(), "a signature has no plan");
  for (const Table& table : code.tables)
    require(is_within(table.blob, index_.blobs), "a table is missing");
  for (const auto* blobs : {&code.plain, &code.packed}) {
    for (const int32_t blob : *blobs) require(is_within(blob, index_.blobs), "a weight is missing");
  }
  require(code.working_bytes >= 0 && code.working_bytes < kMostBytes,
          "a plan has no possible size");
  return code;
}

TableReader File::table(const Table& table, const Grid& grid) const {
  const std::string_view bytes(data(table.blob), index_.blobs[table.blob].bytes);
  TableReader reader = parsed([&] { return TableReader(table, bytes); });
  require(reader.rows() == rows_of(grid), "a table lacks some shapes");
  return reader;
}

Schedule File::schedule(const TableReader& table, int64_t row, int signature,
                        const Code& code) const {
  Schedule schedule = parsed([&] { return deserialize<Schedule>(table.row(row)); });
  check_schedule(schedule, code, &index_.signatures[signature]);
  return schedule;
}

std::vector<Port> File::outputs(const TableReader& table, int64_t row, int signature) const {
  auto shapes = parsed([&] { return deserialize<std::vector<Words>>(table.row(row)); });
  std::vector<Port> ports = index_.signatures[signature].outputs;
  require(shapes.size() == ports.size(), "an output has no shape");
  for (int i = 0; i < length(ports); ++i) {
    ports[i].shape = std::move(shapes[i]);
    require(is_sound(ports[i]), "a tensor has no possible size");
  }
  return ports;
}

// The launches are trusted, as the kernels are: the packager has verified them.
void File::check_schedule(const Schedule& schedule, const Code& code, const Signature* own) const {
  const plan::Plan& plan = schedule.plan;
  require(schedule.threads > 0 && length(schedule.inputs) == plan.inputs &&
              length(schedule.outputs) == plan.outputs && length(schedule.kernels) == plan.kernels,
          "a plan does not fit its tables");
  for (const int64_t bytes : {plan.arena_bytes, plan.spare_bytes})
    require(bytes >= 0 && bytes < kMostBytes, "a plan has no possible size");
  for (const int32_t kernel : schedule.kernels)
    require(is_within(kernel, code.images), "a kernel is missing");
  for (const int32_t blob : schedule.weights)
    require(is_within(blob, index_.blobs), "a weight is missing");
  const std::array counts{1, own != nullptr ? length(own->inputs) : INT32_MAX,
                          own != nullptr ? length(own->outputs) : INT32_MAX, length(index_.states),
                          length(index_.blobs)};
  for (const auto* bindings : {&schedule.inputs, &schedule.outputs}) {
    for (const auto [kind, index] : *bindings)
      require(kind < counts.size() && index >= 0 && index < counts[kind], "a tensor is missing");
  }
  for (const Routine& routine : schedule.routines) {
    if (routine.kind > Routine::While) parsed([] { throw FromLaterRelease(); });
    require(routine.kind >= Routine::Cond
                ? routine.bodies.size() == 2
                : routine.kind == Routine::None || routine.sizes.size() == 4,
            "a call is incomplete");
    for (const Schedule& body : routine.bodies) check_schedule(body, code, nullptr);
  }
}

void File::check_data(const Code& code, executor::Crew& crew, int threads) const {
  const UsedBlobs used(code);
  std::set<int32_t> blobs = used.plain;
  blobs.insert(used.packed.begin(), used.packed.end());
  for (const State& state : index_.states) {
    if (state.blob >= 0) blobs.insert(state.blob);
  }
  std::set<int32_t> tables;
  for (const Grid& grid : index_.grids) tables.insert(grid.output_shapes.blob);
  for (const Table& table : code.tables) tables.insert(table.blob);
  blobs.insert(tables.begin(), tables.end());
  std::vector<std::pair<int32_t, Chunk>> chunks;
  int64_t needed = 0;
  for (const int32_t number : blobs) {
    const Blob& blob = index_.blobs[number];
    needed += blob.bytes;
    for (int64_t i = 0; i * kChunkBytes < blob.bytes; ++i)
      chunks.emplace_back(number, Chunk(blob, i));
  }
  contents_->require_room(needed);
  std::vector<std::atomic<uint64_t>> sums(index_.blobs.size());
  executor::Team::gather(
      crew, std::min<int64_t>(threads, bytes() / kChunkBytes), [&](executor::Team& team) {
        team.run(threads, length(chunks), [&](int64_t i, int /*thread*/) {
          const auto& [blob, chunk] = chunks[i];
          sums[blob] += chunk.fetch(*contents_);
          // Runs read little of an embedding table, and need not keep the rest resident.
          const bool is_table =
              !used.packed.contains(blob) && index_.blobs[blob].bytes > kChunkBytes;
          if (contents_->access == Access::Sample ? !tables.contains(blob) : is_table)
            contents_->forget(chunk.offset, chunk.bytes);
        });
      });
  for (const int32_t blob : blobs) {
    require(sums[blob] == index_.blobs[blob].checksum,
            tables.contains(blob) ? "a table does not match its checksum"
                                  : "a weight does not match its checksum");
  }
}

}  // namespace lazuli::package
