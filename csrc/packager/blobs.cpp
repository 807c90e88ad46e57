#include "packager/blobs.h"

#include <unistd.h>

#include <system_error>

#include "base/serialize.h"

namespace lazuli::packager {
namespace {

using package::kChunkBytes;

// A file that is written in whole huge pages is cached in them too, and is then mapped at less
// cost.
constexpr size_t kBytesAtOnce = 2 << 20;

uint64_t checksum_of(std::string_view bytes) {
  uint64_t sum = 0;
  std::string padded;
  for (int64_t i = 0; i * kChunkBytes < std::ssize(bytes); ++i) {
    std::string_view chunk = bytes.substr(i * kChunkBytes, kChunkBytes);
    if (chunk.size() % plan::kLine != 0)
      chunk = padded.assign(chunk).append(-chunk.size() % plan::kLine, 0);
    sum += package::chunk_checksum(chunk.data(), static_cast<int64_t>(chunk.size()), i);
  }
  return sum;
}

}  // namespace

Blobs::Blobs(int descriptor) : descriptor_(descriptor), pending_(sizeof(package::Header), 0) {}

int32_t Blobs::add(std::string_view bytes) {
  const package::Blob blob{written_ + std::ssize(pending_), std::ssize(bytes), checksum_of(bytes)};
  for (auto [at, end] = by_checksum_.equal_range(blob.checksum); at != end; ++at) {
    if (holds(blobs_[at->second], bytes)) return at->second;
  }
  append(bytes);
  by_checksum_.emplace(blob.checksum, length(blobs_));
  blobs_.push_back(blob);
  return length(blobs_) - 1;
}

void Blobs::finish(package::Index index) {
  index.blobs = blobs_;
  const std::string bytes = serialize(index);
  package::Header header{
      .index = {written_ + std::ssize(pending_), std::ssize(bytes), checksum_of(bytes)}};
  header.checksum = header.computed_checksum();
  append(bytes);
  write_at(written_, pending_);
  write_at(0, {reinterpret_cast<const char*>(&header), sizeof(header)});
}

bool Blobs::holds(const package::Blob& blob, std::string_view bytes) const {
  if (blob.bytes != std::ssize(bytes)) return false;
  std::string piece(std::min(bytes.size(), kBytesAtOnce), 0);
  int64_t at = blob.offset;
  while (!bytes.empty() && at < written_) {
    const ssize_t count =
        pread(descriptor_, piece.data(), std::min(piece.size(), bytes.size()), at);
    if (count <= 0 || !bytes.starts_with({piece.data(), static_cast<size_t>(count)})) return false;
    bytes.remove_prefix(count);
    at += count;
  }
  return bytes.empty() || std::string_view(pending_).substr(at - written_).starts_with(bytes);
}

void Blobs::append(std::string_view bytes) {
  while (!bytes.empty()) {
    const size_t count = std::min(bytes.size(), kBytesAtOnce - pending_.size());
    pending_.append(bytes.substr(0, count));
    bytes.remove_prefix(count);
    if (bytes.empty()) pending_.append(-pending_.size() % plan::kLine, 0);
    if (pending_.size() < kBytesAtOnce) break;
    write_at(written_, pending_);
    written_ += std::ssize(pending_);
    pending_.clear();
  }
}

void Blobs::write_at(int64_t offset, std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = pwrite(descriptor_, bytes.data(), bytes.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw std::system_error(errno, std::generic_category());
    bytes.remove_prefix(count);
    offset += count;
  }
}

}  // namespace lazuli::packager
