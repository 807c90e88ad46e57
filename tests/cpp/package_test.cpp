// The C interface on the kept package, and its reader on files that lie. `make sanitize` gives
// these their edge.
#include <gtest/gtest.h>
#include <lazuli.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <random>
#include <thread>

#include "base/serialize.h"
#include "package/failure.h"
#include "package/grid.h"
#include "package/model.h"
#include "package/quota.h"

namespace lazuli::package {
namespace {

const std::string kKept = TESTS "/packages/format_1/model.lazuli";
const std::string kKeptLanguage = TESTS "/packages/format_2/language.lazuli";
const std::array<std::string, 4> kAllKept{kKept, TESTS "/packages/format_2/model.lazuli",
                                          TESTS "/packages/format_2/flexible.lazuli",
                                          kKeptLanguage};

using Model = std::unique_ptr<lazuli_model, decltype(&lazuli_close)>;

Model opened() {
  lazuli_model* model = nullptr;
  EXPECT_EQ(lazuli_open(kKept.c_str(), &model), LAZULI_OK) << lazuli_last_error();
  return {model, lazuli_close};
}

// Tensors for the kept package, which takes 24 by 24 ids and returns fp32.
struct Call {
  explicit Call(const lazuli_model* model) {
    const lazuli_signature& signature = *lazuli_signature_at(model, 0);
    for (int i = 0; i < length(ids); ++i) ids[i] = i * 7 % 50;
    input = signature.inputs[0];
    input.data = ids.data();
    outputs.assign(signature.outputs, signature.outputs + signature.output_count);
    for (DLTensor& output : outputs)
      output.data =
          results.emplace_back(product({output.shape, output.shape + output.ndim})).data();
  }

  lazuli_status operator()(lazuli_model* model) {
    return lazuli_run(model, &input, 1, outputs.data(), length(outputs));
  }

  Words ids = Words(24 * 24);
  DLTensor input;
  std::vector<DLTensor> outputs;
  std::vector<std::vector<float>> results;
};

TEST(Package, TakesAnyStridesAndAlignment) {
  const Model model = opened();
  Call plain(model.get());
  ASSERT_EQ(plain(model.get()), LAZULI_OK);
  ASSERT_EQ(lazuli_reset(model.get()), LAZULI_OK);

  Call odd(model.get());
  std::vector<char> bytes(1 + 8 * odd.ids.size());
  for (int i = 0; i < length(odd.ids); ++i)
    std::memcpy(&bytes[1 + 8 * (i % 24 * 24 + i / 24)], &odd.ids[i], 8);
  std::array<int64_t, 2> transposed{1, 24};
  odd.input.data = bytes.data();
  odd.input.byte_offset = 1;
  odd.input.strides = transposed.data();
  int64_t backwards = -1;
  odd.outputs[0].data = &odd.results[0].back();
  odd.outputs[0].strides = &backwards;
  ASSERT_EQ(odd(model.get()), LAZULI_OK);
  std::ranges::reverse(odd.results[0]);
  EXPECT_EQ(odd.results, plain.results);
}

TEST(Package, NamesWhatIsWrongWithACall) {
  const Model model = opened();
  const auto refusal = [&](const auto& spoil) {
    Call call(model.get());
    spoil(call);
    const lazuli_status status = call(model.get());
    return std::to_string(status) + " " + lazuli_last_error();
  };
  EXPECT_EQ(
      refusal([](Call& c) { c.input.dtype.bits = 32; }),
      "1 the package was not compiled for (int32[24, 24]). It takes:\n  (ids: int64[24, 24])");
  EXPECT_EQ(refusal([](Call& c) { c.input.data = nullptr; }), "1 ids has no data");
  EXPECT_EQ(refusal([](Call& c) { c.input.shape = nullptr; }), "1 a tensor has no shape");
  EXPECT_EQ(refusal([](Call& c) { std::memset(&c.input.device, 0, sizeof(DLDevice)); }),
            "1 ids is not on the CPU");
  EXPECT_EQ(refusal([](Call& c) { c.outputs[0].data = c.ids.data(); }),
            "1 ids and total overlap, and the model writes to one of them");
  EXPECT_TRUE(refusal([](Call& c) { c.outputs.pop_back(); }).starts_with("1 for these inputs"));
  EXPECT_TRUE(refusal([](Call& c) { c.ids[99] = 50; }).starts_with("2 an index"));

  int32_t number = -1;
  EXPECT_EQ(lazuli_find_signature(model.get(), &lazuli_signature_at(model.get(), 0)->inputs[0], 1,
                                  &number),
            LAZULI_OK);
  EXPECT_EQ(number, 0);
  EXPECT_EQ(lazuli_signature_at(model.get(), 1), nullptr);
  EXPECT_EQ(lazuli_run(model.get(), nullptr, 1, nullptr, 0), LAZULI_BAD_ARGUMENT);
  EXPECT_EQ(lazuli_run(nullptr, nullptr, 0, nullptr, 0), LAZULI_BAD_ARGUMENT);
  EXPECT_EQ(lazuli_open(nullptr, nullptr), LAZULI_BAD_ARGUMENT);
}

TEST(Package, ListsRowMajorStrides) {
  const Model model = opened();
  const lazuli_signature& signature = *lazuli_signature_at(model.get(), 0);
  const int64_t* strides = signature.inputs[0].strides;
  EXPECT_EQ(Words(strides, strides + 2), (Words{24, 1}));
  for (const DLTensor& output : std::span(signature.outputs, signature.output_count))
    EXPECT_EQ(output.strides[std::max(output.ndim - 1, 0)], 1);

  // As when a caller copies one signature's tensor, and gives it the shape of another's.
  Call plain(model.get());
  ASSERT_EQ(plain(model.get()), LAZULI_OK);
  ASSERT_EQ(lazuli_reset(model.get()), LAZULI_OK);
  Call reshaped(model.get());
  reshaped.outputs[0].strides = signature.inputs[0].strides;
  reshaped.outputs.back().strides = nullptr;
  ASSERT_EQ(reshaped(model.get()), LAZULI_OK);
  EXPECT_EQ(reshaped.results, plain.results);
}

std::optional<double> quota_given(const std::map<std::string, std::string>& files) {
  const std::string root = testing::TempDir() + "lazuli_groups_" + std::to_string(getpid());
  for (const auto& [name, text] : files) {
    std::filesystem::create_directories(std::filesystem::path(root + name).parent_path());
    std::ofstream(root + name) << text << "\n";
  }
  const std::optional<double> quota = cpu_quota(root);
  std::filesystem::remove_all(root);
  return quota;
}

TEST(Quota, IsTheLeastOfAGroupAndThoseAboveIt) {
  std::map<std::string, std::string> files{
      {"/proc/self/mountinfo",
       "20 1 8:1 / / rw - ext4 /dev/sda1 rw\n30 20 0:26 / /cg rw shared:4 - cgroup2 cgroup2 rw"},
      {"/proc/self/cgroup", "0::/pod/box"},
      {"/cg/pod/box/cpu.max", "max 100000"},
      {"/cg/other/cpu.max", "1000 100000"}};
  EXPECT_EQ(quota_given(files), std::nullopt);
  files["/cg/pod/cpu.max"] = "250000 100000";
  EXPECT_EQ(quota_given(files), 2.5);
  files["/cg/pod/box/cpu.max"] = "25000 50000";
  EXPECT_EQ(quota_given(files), 0.5);
  files["/proc/self/cgroup"] = "0::/";  // In a namespace of its own.
  files["/cg/cpu.max"] = "300000 100000";
  EXPECT_EQ(quota_given(files), 3);
  EXPECT_EQ(quota_given({}), std::nullopt);
}

TEST(Quota, IsFoundInVersion1UnderAMountOfOneGroup) {
  std::map<std::string, std::string> files{
      {"/proc/self/mountinfo",
       "31 20 0:27 /a\\134b /cg/set rw - cgroup cgroup rw,cpuset\n"
       "32 20 0:28 /a\\134b /cg/c\\040pu rw master:9 - cgroup cgroup rw,cpu,cpuacct\n"
       "33 20 0:29 / /cg/unified rw - cgroup2 cgroup2 rw"},
      {"/proc/self/cgroup", "5:cpuset:/\n4:cpu,cpuacct:/a\\b/job\n0::/"},
      {"/cg/c pu/job/cpu.cfs_quota_us", "-1"},
      {"/cg/c pu/job/cpu.cfs_period_us", "100000"}};
  EXPECT_EQ(quota_given(files), std::nullopt);
  files["/cg/c pu/cpu.cfs_quota_us"] = "400000";
  files["/cg/c pu/cpu.cfs_period_us"] = "100000";
  EXPECT_EQ(quota_given(files), 4);
  files["/cg/c pu/job/cpu.cfs_quota_us"] = "150000";
  EXPECT_EQ(quota_given(files), 1.5);
}

TEST(Threads, RunInstancesOfAPackageAtOnce) {
  const Model model = opened();
  Call expected(model.get());
  ASSERT_EQ(expected(model.get()), LAZULI_OK);
  const auto work = [&](int threads) {
    lazuli_model* own = nullptr;
    ASSERT_EQ(lazuli_new_instance(model.get(), &own), LAZULI_OK);
    for (int i = 0; i < 20; ++i) {
      EXPECT_EQ(lazuli_set_threads(own, 1 + (threads + i) % 4), LAZULI_OK);
      for (lazuli_model* instance : {own, model.get()}) {
        Call call(instance);
        EXPECT_EQ(call(instance), LAZULI_OK);
        EXPECT_EQ(call.results.back(), expected.results.back());
      }
    }
    lazuli_close(own);
  };
  const std::array threads{std::jthread(work, 0), std::jthread(work, 1), std::jthread(work, 2)};
}

// Each text follows from its prompt, whatever the other thread has left in the cache.
TEST(Threads, GenerateOnOneInstanceAtOnce) {
  lazuli_model* model = nullptr;
  ASSERT_EQ(lazuli_open(kKeptLanguage.c_str(), &model), LAZULI_OK) << lazuli_last_error();
  const auto text_after = [&](int32_t first) {
    const std::array prompt{first, 4, 5};
    const lazuli_sampling sampling{.temperature = 1, .top_k = 20, .top_p = 0.9F, .seed = 1};
    const auto add = [](int32_t token, void* text) {
      static_cast<Words*>(text)->push_back(token);
      return 0;
    };
    Words text;
    EXPECT_EQ(lazuli_generate(model, prompt.data(), 3, 100, &sampling, add, &text), LAZULI_OK);
    return text;
  };
  const auto work = [&](int32_t first, const Words& wanted) {
    EXPECT_EQ(length(wanted), lazuli_language_of(model)->context - 2);
    for (int i = 0; i < 20; ++i) EXPECT_EQ(text_after(first), wanted);
  };
  {
    const std::array texts{text_after(7), text_after(9)};
    const std::array threads{std::jthread(work, 7, texts[0]), std::jthread(work, 9, texts[1])};
  }
  lazuli_close(model);
}

struct Old {
  int32_t count = 0;
  auto fields() { return std::tie(count); }
};

struct New {
  int64_t count = 0;
  std::string name = "default";
  auto fields() { return std::tie(count, name); }
};

TEST(Serialization, LetsAStructGainFields) {
  const New read = deserialize<std::vector<New>>(serialize(std::vector{Old{1}, Old{-5}}))[1];
  EXPECT_EQ(read.count, -5);
  EXPECT_EQ(read.name, "default");
  EXPECT_THROW(deserialize<Old>(serialize(New())), FromLaterRelease);
  const Words extremes{INT64_MIN, -1, 0, 63, 64, INT64_MAX};
  EXPECT_EQ(deserialize<Words>(serialize(extremes)), extremes);
  EXPECT_THROW(deserialize<std::vector<int32_t>>(serialize(extremes)), Malformed);
}

// Two forms of a struct that is stored by tags. The later has other names, and another order.
struct Earlier {
  int32_t count = 0;
};
struct Later {
  std::string name = "default";
  int64_t total = 0;
};
void describe(auto& visitor, Earlier& x) { visitor.member(1, x.count); }
void describe(auto& visitor, Later& x) { visitor.member(1, x.total), visitor.member(2, x.name); }

TEST(Serialization, LetsAStructWithTagsChange) {
  const Later read =
      deserialize<std::vector<Later>>(serialize(std::vector{Earlier{1}, Earlier{-5}}))[1];
  EXPECT_EQ(read.total, -5);
  EXPECT_EQ(read.name, "default");
  EXPECT_THROW(deserialize<Earlier>(serialize(Later())), FromLaterRelease);
}

// Changes the index, the code or a table, and then makes every checksum right again.
class Forger {
 public:
  explicit Forger(int seed) : file_(kAllKept[seed % kAllKept.size()], Access::Map), random_(seed) {}

  std::string operator()() {
    Index index = file_.index();
    std::string bytes(file_.data(0) - sizeof(Header), file_.bytes());
    const bool in_code = below(2) == 0;
    const Variant& variant = index.variants[below(length(index.variants))];
    if (in_code && !index.grids.empty() && below(2) == 0) {
      const Table table =
          below(4) == 0 ? index.grids[0].output_shapes : file_.code(variant).tables[0];
      Blob& blob = index.blobs[table.blob];
      std::string rows = garbled(bytes.substr(blob.offset, blob.bytes));
      rows.resize(blob.bytes);
      blob = append(bytes, rows);
    } else if (in_code) {
      Blob& blob = index.blobs[variant.code];
      const bool is_old = file_.format() < kFormat;
      blob = append(bytes, is_old ? garbled(bytes.substr(blob.offset, blob.bytes))
                                  : spoiled(file_.code(variant)));
    }
    Header header{.format = file_.format(),
                  .index = append(bytes, in_code ? serialize(index) : spoiled(index))};
    if (below(20) == 0) (below(2) == 0 ? header.index.offset : header.index.bytes) = number();
    header.checksum = header.computed_checksum();
    return bytes.replace(0, sizeof(header), reinterpret_cast<const char*>(&header), sizeof(header));
  }

 private:
  int64_t below(int64_t bound) { return static_cast<int64_t>(random_() % bound); }
  int64_t number() {
    return std::array<int64_t, 6>{below(70) - 3,        below(1 << 20),
                                  -below(1 << 20),      INT64_MAX - below(70),
                                  INT64_MIN + below(2), int64_t{1} << below(63)}[below(6)];
  }

  static Blob append(std::string& file, std::string bytes) {
    Blob blob{std::ssize(file), std::ssize(bytes)};
    bytes.resize(blob.padded_bytes());
    blob.checksum = bytes.empty() ? 0 : chunk_checksum(bytes.data(), std::ssize(bytes), 0);
    file += bytes;
    return blob;
  }

  // A field, which is the more likely the nearer it is to the root; or some bytes.
  template <class T>
  std::string spoiled(T value) {
    if (below(3) > 0) {
      spoil(value);
      return serialize(value);
    }
    return garbled(serialize(value));
  }

  std::string garbled(std::string bytes) {
    for (int64_t changes = 1 + below(3); changes > 0; --changes)
      bytes.replace(below(std::ssize(bytes)), below(3), below(3), static_cast<char>(below(256)));
    return bytes;
  }

  template <class T>
  void spoil(T& value) {
    if constexpr (std::is_scalar_v<T>) {
      value = static_cast<T>(number());
    } else if constexpr (requires { value.fields(); }) {
      int64_t chosen = below(std::tuple_size_v<decltype(value.fields())>);
      std::apply([&](auto&... field) { ((chosen-- == 0 ? spoil(field) : void()), ...); },
                 value.fields());
    } else if constexpr (requires { value.resize(0); }) {
      if (value.empty() || below(5) == 0) return value.resize(below(std::ssize(value) + 3));
      spoil(value[below(std::ssize(value))]);
    } else if constexpr (requires { value.has_value(); }) {
      spoil(value ? *value : value.emplace());
    } else {
      value = T();
    }
  }

  const File file_;
  std::mt19937_64 random_;
};

// Opening a file reads none of them. Launches are trusted, so no forged one is run.
void read_every_row(const std::string& path) {
  Threads crew;
  const package::Model model(path, Access::Copy, crew);
  const Index& index = model.file.index();
  for (int signature = 0; signature < length(index.signatures); ++signature) {
    const int grid = index.signatures[signature].grid;
    for (int64_t row = 0; row < (grid < 0 ? 1 : rows_of(index.grids[grid])); ++row) {
      try {
        std::ignore = model.outputs_for({signature, row});
        std::ignore = model.runnable({signature, row}, model.schedule_for(signature, 1));
      } catch (const Failure& failure) {
        EXPECT_TRUE(failure.status == LAZULI_BAD_FILE || failure.status == LAZULI_UNSUPPORTED);
      }
    }
  }
}

TEST(Package, ReadsOrRefusesForgedTables) {
  const std::string path = testing::TempDir() + "lazuli_forged_" + std::to_string(getpid());
  const char* wanted = std::getenv("LAZULI_FORGED_PACKAGES");
  const int count = wanted != nullptr ? std::stoi(wanted) : 500;
  std::map<lazuli_status, int> seen;
  for (int seed = 0; seed < count; ++seed) {
    std::filesystem::remove(path);
    std::ofstream(path) << Forger(seed)();
    const char* text = nullptr;
    ++seen[lazuli_inspect(path.c_str(), &text)];
    lazuli_model* model = nullptr;
    const lazuli_status status = lazuli_open(path.c_str(), &model);
    EXPECT_EQ(model != nullptr, status == LAZULI_OK) << seed;
    if (const lazuli_signature* signature = lazuli_signature_at(model, 0)) {
      std::array<int64_t, LAZULI_MAX_NDIM> shape{};
      int32_t ndim = 0;
      lazuli_output_shape(model, signature->inputs, signature->input_count, 0, shape.data(), &ndim);
      read_every_row(path);
    }
    lazuli_close(model);
  }
  std::filesystem::remove(path);
  // The forgeries get past the checksums, and reach each kind of verdict.
  EXPECT_GT(seen[LAZULI_OK], count / 10);
  EXPECT_GT(seen[LAZULI_BAD_FILE], count / 10);
  EXPECT_GT(seen[LAZULI_UNSUPPORTED], 0);
}

}  // namespace
}  // namespace lazuli::package
