// Reads a package. Whatever its bytes are, the result is a Failure or a consistent set of tables.
#pragma once

#include <memory>
#include <set>

#include "executor/team.h"
#include "package/contents.h"
#include "package/table.h"

namespace lazuli::package {

class File {
 public:
  // Reads its index.
  File(std::string path, Access access);

  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] int64_t bytes() const { return contents_->bytes(); }
  [[nodiscard]] uint32_t format() const { return format_; }
  [[nodiscard]] const Index& index() const { return index_; }
  // Of a blob that check_data has read.
  [[nodiscard]] const char* data(int32_t blob) const {
    return contents_->data() + index_.blobs[blob].offset;
  }

  [[nodiscard]] Code code(const Variant& variant) const;
  // Reads the weights and the state that the code uses, and compares them with their checksums.
  void check_data(const Code& code, executor::Crew& crew, int threads) const;
  // Of a grid, and of a blob that check_data has read.
  [[nodiscard]] TableReader table(const Table& table, const Grid& grid) const;
  // From a row of the table of a signature's grid.
  [[nodiscard]] Schedule schedule(const TableReader& table, int64_t row, int signature,
                                  const Code& code) const;
  [[nodiscard]] std::vector<Port> outputs(const TableReader& table, int64_t row,
                                          int signature) const;
  // Nothing more can be read afterwards.
  void close() const { contents_->seal(); }

  void require(bool holds, const char* fault) const;

 private:
  [[nodiscard]] Header read_header() const;
  void check_index(const Blob& own) const;
  void check_grids() const;
  void check_language(const Language& language) const;
  // A body's inputs and outputs are its routine's, which the launches give.
  void check_schedule(const Schedule& schedule, const Code& code, const Signature* own) const;
  // Turns what is wrong with stored bytes into a Failure.
  auto parsed(const auto& parse) const;
  template <class T>
  [[nodiscard]] T read(const Blob& blob, T (*parse)(std::string_view)) const;

  std::string path_;
  std::unique_ptr<Contents> contents_;
  uint32_t format_ = kFormat;
  Index index_;
};

// The blobs that some code reads: as its model has them, and packed.
struct UsedBlobs {
  explicit UsedBlobs(const Code& code);
  void add(const Schedule& schedule);

  std::set<int32_t> plain, packed;
};

}  // namespace lazuli::package
