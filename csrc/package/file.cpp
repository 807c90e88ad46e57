#include "package/file.h"

#include <cstring>

#include "base/serialize.h"
#include "package/failure.h"
#include "package/format_1.h"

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
  // Python's array libraries stop at 64, and copies recurse over the dimensions.
  constexpr size_t kMostDimensions = 64;
  int64_t bytes = port.bits / 8;
  for (const int64_t size : port.shape) {
    if (size < 0 || __builtin_mul_overflow(bytes, std::max<int64_t>(size, 1), &bytes)) return false;
  }
  return port.bits >= 8 && std::has_single_bit(port.bits) && bytes < kMostBytes &&
         port.shape.size() <= kMostDimensions;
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

UsedBlobs::UsedBlobs(const Code& code) {
  for (const Schedule& schedule : code.schedules) {
    for (const Binding& binding : schedule.inputs) {
      if (binding.kind == Binding::Constant) plain.insert(binding.index);
    }
    packed.insert(schedule.weights.begin(), schedule.weights.end());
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
  try {
    return parse({contents_->data() + blob.offset, static_cast<size_t>(blob.bytes)});
  } catch (const FromLaterRelease& error) {
    throw Failure(LAZULI_UNSUPPORTED, "cannot read ", path_, ": ", error.what());
  } catch (const Malformed& error) {
    throw Failure(LAZULI_BAD_FILE, path_, " is damaged: ", error.what());
  }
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
}

Code File::code(const Variant& variant) const {
  Code code = read(index_.blobs[variant.code], format_ == 1 ? read_format_1 : deserialize<Code>);
  for (const plan::Image& image : code.images) require(is_sound(image), "a kernel is incomplete");
  std::set<int32_t> planned;
  for (const Schedule& schedule : code.schedules) {
    check_schedule(schedule, code);
    planned.insert(schedule.signature);
  }
  require(planned.size() == index_.signatures.size(), "a signature has no plan");
  return code;
}

// The launches are trusted, as the kernels are: the packager has verified them.
void File::check_schedule(const Schedule& schedule, const Code& code) const {
  const plan::Plan& plan = schedule.plan;
  require(is_within(schedule.signature, index_.signatures) && schedule.threads > 0 &&
              length(schedule.inputs) == plan.inputs && length(schedule.outputs) == plan.outputs &&
              length(schedule.kernels) == plan.kernels,
          "a plan does not fit its tables");
  for (const int64_t bytes : {plan.arena_bytes, plan.spare_bytes})
    require(bytes >= 0 && bytes < kMostBytes, "a plan has no possible size");
  for (const int32_t kernel : schedule.kernels)
    require(is_within(kernel, code.images), "a kernel is missing");
  for (const int32_t blob : schedule.weights)
    require(is_within(blob, index_.blobs), "a weight is missing");
  const Signature& signature = index_.signatures[schedule.signature];
  const std::array counts{1, length(signature.inputs), length(signature.outputs),
                          length(index_.states), length(index_.blobs)};
  for (const auto* bindings : {&schedule.inputs, &schedule.outputs}) {
    for (const auto [kind, index] : *bindings)
      require(kind < counts.size() && index >= 0 && index < counts[kind], "a tensor is missing");
  }
}

void File::check_data(const Code& code, executor::Crew& crew, int threads) const {
  const UsedBlobs used(code);
  std::set<int32_t> blobs = used.plain;
  blobs.insert(used.packed.begin(), used.packed.end());
  for (const State& state : index_.states) {
    if (state.blob >= 0) blobs.insert(state.blob);
  }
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
          if (is_table || contents_->access == Access::Sample)
            contents_->forget(chunk.offset, chunk.bytes);
        });
      });
  for (const int32_t blob : blobs)
    require(sums[blob] == index_.blobs[blob].checksum, "a weight does not match its checksum");
}

}  // namespace lazuli::package
