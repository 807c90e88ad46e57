// Generated code against the interpreter, with no PyTorch involved.
#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <functional>
#include <random>
#include <thread>

#include "base/settings.h"
#include "cpu/compile.h"
#include "cpu/plan/program.h"
#include "ir/arithmetic.h"
#include "ir/interpreter.h"
#include "passes/passes.h"

namespace lazuli::ir {
namespace {

constexpr int64_t kElements = 2 * 6 * 10 * 12;

Graph graph_of(const std::function<Value(Value)>& build, bool in_place = false) {
  Graph graph;
  const Value x = reshape(input(graph, 0, DType::F32, kElements), {2, 6, 10, 12});
  graph.outputs.push_back({build(x).id(), in_place ? 0 : -1});
  passes::optimize(graph);
  return graph;
}

// Inputs are small integers, so sums are exact in any order.
std::vector<float> run(const Executable& executable, const Graph& graph, int threads = 2) {
  std::vector<float> x(kElements);
  for (int i = 0; i < kElements; ++i) x[i] = static_cast<float>(i * i % 13 - 6);
  std::vector<float> y(graph[graph.outputs[0].value].numel());
  std::vector<float>& result = graph.outputs[0].replaces < 0 ? y : x;
  const std::array inputs{InputBuffer{reinterpret_cast<char*>(x.data())}};
  const std::array outputs{reinterpret_cast<char*>(result.data())};
  EXPECT_TRUE(executable.run({inputs, outputs, {}, threads}));
  return result;
}

void expect_interpreters_result(const Graph& graph) {
  settings::cache_dir.set("");
  const std::vector<float> expected = run(*make_interpreter(graph), graph);
  for (const int bits : {128, 256, 512}) {
    ASSERT_EQ(run(*cpu::compile(graph, {bits, true, 2}), graph), expected) << to_text(graph);
  }
}

Value random_step(Value x, std::mt19937& random) {
  const auto below = [&](int64_t bound) { return static_cast<int64_t>(random() % bound); };
  const int64_t dim = below(x.rank());
  Box box = Box::whole(x.shape());
  box.steps[dim] = 1 + below(2);
  box.sizes[dim] = 1 + below(ceil_div(x.size(dim), box.steps[dim]));
  box.starts[dim] = below(x.size(dim) - (box.sizes[dim] - 1) * box.steps[dim]);
  Dims order = range(0, x.rank());
  std::shuffle(order.begin(), order.end(), random);
  const int64_t rows = std::gcd(x.numel(), 2 + below(5));
  const Dims margins(x.rank(), 1);
  switch (below(x.numel() > 4 * kElements ? 3 : 10)) {
    case 0: return slice(x, box);
    case 1: return reduce(x, Op::Add, {dim});
    case 2: return x - reduce(x, Op::Max, {dim});
    case 3: return permute(x, order);
    case 4: return reshape(x, {rows, 1, x.numel() / rows});
    case 5: return window(x, dim, std::min<int64_t>(2, x.size(dim)), 1 + below(2));
    case 6: return pad(x, like(x, 2), margins, Dims(x.rank(), 0));
    case 7: return concat({x, -x}, dim);
    case 8: return update(x, slice(x, box) + 1, box);
    default: return maximum(scan(x, Op::Min, dim), 1) + x;
  }
}

TEST(Cpu, RandomChainsMatchTheInterpreter) {
  for (int seed = 0; seed < 100; ++seed) {
    std::mt19937 random(seed);
    expect_interpreters_result(graph_of([&](Value x) {
      for (int i = 0; i < 7; ++i) x = random_step(x, random);
      return x;
    }));
  }
}

TEST(Cpu, ProductsMatchTheInterpreter) {
  expect_interpreters_result(
      graph_of([](Value x) { return dot(x, permute(x, {0, 3, 2, 1}), 1, 1); }));
  const Sliding sliding{{2, 1}, {1, 2}, {1, 2}};
  expect_interpreters_result(graph_of([&](Value x) {
    const Value image = reshape(x, {1, 2, 6, 10, 12});
    const Value y = conv(image, reshape(x, {2, 20, 6, 3, 2}), {5, 12}, sliding);
    return conv_filter_grad(image, y, {3, 2}, sliding);
  }));
}

TEST(Cpu, AnInputIsOverwrittenOnlyOnceItHasBeenRead) {
  expect_interpreters_result(graph_of([](Value x) { return x * 2; }, true));
  expect_interpreters_result(graph_of([](Value x) { return permute(x, {3, 2, 1, 0}) + 1; }, true));
}

cpu::Program planned(const Graph& graph) {
  cpu::Program program = cpu::plan_steps(graph, {cpu::Target::host()});
  schedule(program);
  plan_memory(program);
  return program;
}

TEST(Plan, ARowKernelNeedsNoTemporary) {
  const cpu::Program program = planned(graph_of([](Value x) {
    const Value weights = exp(x - reduce(x, Op::Max, {3}));
    return weights / reduce(weights, Op::Add, {3});
  }));
  EXPECT_EQ(program.steps.size(), 1);
  EXPECT_EQ(program.arena_bytes, 0);
}

TEST(Plan, BuffersAreReused) {
  const cpu::Program program = planned(graph_of([](Value x) {
    for (int i = 0; i < 20; ++i) x = scan(x, Op::Add, 2);
    return x;
  }));
  EXPECT_EQ(program.steps.size(), 20);
  EXPECT_LT(program.arena_bytes, 3 * kElements * size_of(DType::F32));
}

TEST(Threads, ShareKernelsTheDiskCacheAndThePool) {
  const std::string folder = testing::TempDir() + "lazuli_threads_" + std::to_string(getpid());
  settings::cache_dir.set(folder);
  const auto work = [](int first_seed) {
    for (int seed = first_seed; seed < first_seed + 12; ++seed) {
      std::mt19937 random(seed);
      const Graph graph = graph_of([&](Value x) { return random_step(x * 3, random); });
      EXPECT_EQ(run(*cpu::compile(graph, {0, true, 1}), graph, 1),
                run(*make_interpreter(graph), graph));
    }
  };
  {
    const std::array threads{std::jthread(work, 0), std::jthread(work, 0), std::jthread(work, 6)};
  }
  std::filesystem::remove_all(folder);
}

}  // namespace
}  // namespace lazuli::ir
