// Generated code against the interpreter, with no PyTorch involved.
#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <functional>
#include <random>
#include <regex>
#include <set>
#include <thread>

#include "amx_emulator.h"
#include "base/settings.h"
#include "base/text.h"
#include "cpu/compile.h"
#include "cpu/jit/host.h"
#include "cpu/jit/kernel_cache.h"
#include "cpu/jit/machine.h"
#include "cpu/select/select.h"
#include "ir/arithmetic.h"
#include "ir/attention.h"
#include "ir/interpreter.h"
#include "ir/repeat.h"
#include "ir/shaping.h"
#include "passes/passes.h"

namespace lazuli::ir {
namespace {

constexpr int64_t kElements = 2 * 6 * 10 * 12;

Graph graph_of(const std::function<Value(Value)>& build, bool in_place = false,
               const passes::AttentionSupport& support = {}) {
  Graph graph;
  const Value x = reshape(input(graph, 0, DType::F32, kElements), {2, 6, 10, 12});
  graph.outputs.push_back({build(x).id(), in_place ? 0 : -1});
  passes::optimize(graph, support);
  return graph;
}

Value narrowed(Value x, int dim, int64_t size) {
  Box box = Box::whole(x.shape());
  box.sizes[dim] = size;
  return slice(x, box);
}

// Their sums are exact in any order.
std::vector<float> small_integers() {
  std::vector<float> x(kElements);
  for (int i = 0; i < kElements; ++i) x[i] = static_cast<float>(i * i % 13 - 6);
  return x;
}

std::vector<float> run(const Executable& executable, const Graph& graph, int threads = 2) {
  std::vector<float> x = small_integers();
  std::vector<float> y(graph[graph.outputs[0].value].numel());
  std::vector<float>& result = graph.outputs[0].replaces < 0 ? y : x;
  const std::array inputs{InputBuffer{reinterpret_cast<char*>(x.data())}};
  const std::array outputs{reinterpret_cast<char*>(result.data())};
  EXPECT_TRUE(executable.run({inputs, outputs, {}, threads}));
  return result;
}

std::vector<float> run_for(const loops::Target& target, const Graph& graph) {
  const loops::Program program = make_program(graph, target);
  const cpu::Selection selection = cpu::select(graph, program, target);
  std::vector<float> x = small_integers();
  std::vector<float> y(graph[graph.outputs[0].value].numel());
  const std::array inputs{reinterpret_cast<char*>(x.data())};
  const std::array outputs{reinterpret_cast<char*>(y.data())};
  const std::vector<char*> unpacked(selection.plan.weights.size());
  EXPECT_TRUE(
      executor::run(selection.plan, load_kernels(selection.kernels, target).code,
                    {executor::openmp_crew(), inputs, outputs, {}, target.threads, unpacked}));
  return y;
}

void expect_interpreters_result(const Graph& graph) {
  settings::cache_dir.set("");
  const std::vector<float> expected = run(*make_interpreter(graph), graph);
  for (const int bits : {128, 256, 512}) {
    ASSERT_EQ(run(*cpu::compile(graph, {bits, true, 2}), graph), expected) << to_text(graph);
  }
}

Value elements(Value x, const Dims& shape) {
  const Value all = concat(Values(ceil_div(product(shape), kElements), reshape(x, {kElements})), 0);
  return reshape(narrowed(all, 0, product(shape)), shape);
}

// Each coding with each kind of block. Many operands are at their extremes, and all sums are exact.
std::vector<Graph> coded_products() {
  const auto words = [&](Value x, const Dims& shape, int factor, int least, int most) {
    const Value bytes = clamp(elements(x, shape) * factor, least, most).to(DType::I32);
    return bitcast(bytes.to(DType::U8), DType::I32);
  };
  std::vector<Graph> graphs;
  for (const int block : {-1, 0, 1, 2, 4}) {
    graphs.push_back(graph_of([&](Value x) {
      const int most = block > 0 ? 64 / block : 128;
      const Value right = words(x, {2, 70, 2, 16}, -50, -most, std::min(most, 127));
      const Value left = words(x, {2, 11, 2, 16}, 90, block < 0 ? -128 : 0, block < 0 ? 127 : 255);
      return coded_dot(left, right, block < 0 ? Coding::Bytes : Coding::UnsignedBytes,
                       std::max(block, 0))
          .to(DType::F32);
    }));
  }
  for (const Coding coding : {Coding::ByteGroups, Coding::NibbleGroups}) {
    for (const int64_t size : {8, 24, 40, 64, 96}) {
      graphs.push_back(graph_of([&](Value x) {
        const Value left = encode(elements(x, {11, 1, size}), coding);
        const Value codes = words(x, {70, 1, size / left_words_per_word(coding)}, -50, -128, 127);
        // A scale of 1 and an offset of 0. The left's step is 1 too, and its sum is left true.
        const Value header = broadcast(like(left, 0x3F80), {70, 1, 1});
        const Value sums = reinterpret(narrow(left, 2, 1, 1), DType::F32) /
                           reinterpret(narrow(left, 2, 0, 1), DType::F32);
        const Value in_steps = concat({broadcast(like(sums, 1), sums.shape()), round(sums)}, 2);
        return coded_dot(
            concat({reinterpret(in_steps, DType::I32), narrow(left, 2, 2, left.size(2) - 2)}, 2),
            concat({header, codes}, 2), coding);
      }));
    }
  }
  return graphs;
}

// Few hosts can run these.
TEST(Cpu, CompilesIntegerProductsForVnniAndAmx) {
  std::vector<Graph> graphs = coded_products();
  graphs.push_back(graph_of([](Value x) {
    const Value matrix = reshape(concat(Values(64, x), 0), {288, 320});
    return loose_dot(matrix, transposed(matrix));
  }));
  const std::vector<std::string> avx512{"avx2",     "fma",      "avx512f",
                                        "avx512bw", "avx512vl", "avx512dq"};
  std::vector<std::string> amx = avx512;
  amx.insert(amx.end(), {"avx512vnni", "avx512bf16", "amx-tile", "amx-int8", "amx-bf16"});
  for (const auto& [features, has_matrices, instruction] :
       {std::tuple(std::vector<std::string>{"avx2", "fma", "avxvnni"}, false, "vpdpwssd"),
        {avx512, false, "vpmaddubsw"},
        {amx, false, "vpdpbusd"},
        {amx, true, "tdpbusd"}}) {
    loops::Target target = cpu::with_features(features);
    target.architecture = "x86_64";
    target.cpu = "generic";
    target.has_matrices = has_matrices;
    std::string code;
    std::set<Words> seen;
    for (const Graph& graph : graphs) {
      const cpu::Selection selection = cpu::select(graph, make_program(graph, target), target);
      for (const auto& [spec, key] : selection.kernels.entries()) {
        if (!std::holds_alternative<cpu::LoopKernel>(spec) && seen.insert(key).second)
          code += compile_kernel(spec, target, cpu::Form::Assembly);
      }
    }
    EXPECT_NE(code.find(instruction), std::string::npos) << instruction;
  }
}

// The host's own instructions, and then those of a processor that has no VNNI.
TEST(Cpu, MultipliesCodesAsTheInterpreterDoes) {
  settings::cache_dir.set("");
  for (const Graph& graph : coded_products()) {
    const std::vector<float> expected = run(*make_interpreter(graph), graph);
    for (const int bits : {128, 256, 512}) {
      loops::Target target = cpu::host(bits);
      EXPECT_EQ(run_for(target, graph), expected) << bits;
      target.features = std::regex_replace(target.features, std::regex(R"(\+(\w+vnni))"), "-$1");
      EXPECT_EQ(run_for(target, graph), expected) << bits;
    }
  }
}

// A host without AMX runs its instructions in software.
TEST(Cpu, MultipliesInMatrixRegisters) {
  loops::Target target = cpu::host(512);
  if (!target.multiplies_pairs) GTEST_SKIP() << "the kernels around them need AVX-512 BF16";
  settings::cache_dir.set("");
  if (!target.has_matrices) emulate_amx();
  target.has_matrices = true;
  target.features =
      std::regex_replace(target.features, std::regex("-(amx-(tile|int8|bf16))"), "+$1");
  std::vector<Graph> graphs = coded_products();
  for (const int64_t channels : {32, 40, 70}) {
    graphs.push_back(graph_of([&](Value x) {
      const Value image = elements(x, {1, 1, channels, 13, 37}).to(DType::BF16);
      const Value filter = elements(x, {1, 70, channels, 3, 3}).to(DType::BF16);
      return conv(image, filter, {13, 19}, {{1, 2}, {1, 1}, {1, 1}});
    }));
    const Graph& graph = graphs.back();
    std::string code;
    const cpu::Selection selection = cpu::select(graph, make_program(graph, target), target);
    for (const auto& [spec, key] : selection.kernels.entries())
      code += compile_kernel(spec, target, cpu::Form::Assembly);
    EXPECT_NE(code.find("tdpbf16ps"), std::string::npos) << channels;
  }
  for (const Graph& graph : graphs)
    EXPECT_EQ(run_for(target, graph), run(*make_interpreter(graph), graph)) << to_text(graph);
}

TEST(Interpreter, SortsAndTransforms) {
  const auto first_values = [](const std::function<Value(Value)>& build) {
    const Graph graph =
        graph_of([&](Value x) { return build(narrowed(reshape(x, {kElements}), 0, 8)); });
    return run(*make_interpreter(graph), graph);
  };
  // The input starts -6, -5, -2, 3, -3, 6, 4, 4.
  EXPECT_EQ(first_values([](Value x) { return argsort(~x.to(DType::I32), 4).to(DType::F32); }),
            (std::vector<float>{5, 6, 7, 3}));
  EXPECT_EQ(first_values([](Value x) { return round(fft(reshape(x, {4, 2}))); }),
            (std::vector<float>{-7, 8, -4, -5, -11, -6, -2, -17}));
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

// The last has the registers of AVX-512, which LLVM splits on a host that lacks them.
std::vector<loops::Target> targets_of_each_width() {
  loops::Target widest = cpu::host(512);
  std::tie(widest.vector_bytes, widest.registers, widest.cheap_masks) = std::tuple(64, 32, true);
  return {cpu::host(128), cpu::host(256), widest};
}

// Small integers, in an order that depends on `seed`.
Value spread_out(Value x, const Dims& shape, int64_t seed) {
  const Value index = (iota(x.graph(), product(shape)) * (2 * seed + 7) + seed) % kElements;
  return reshape(gather(reshape(x, {kElements}), {index}, {-1}, index.shape()), shape);
}

TEST(Cpu, EpiloguesMatchTheInterpreterAtEachWidth) {
  settings::cache_dir.set("");
  for (const int64_t columns : {16, 112, 300}) {
    const Graph graph = graph_of([&](Value x) {
      const auto sums = [&](int64_t seed) {
        return dot(spread_out(x, {19, 9}, seed), spread_out(x, {9, columns}, seed + 1), 0, 1);
      };
      const Value y = maximum(sums(1) + spread_out(x, {columns}, 3), 0);
      return concat({y, abs(abs(abs(abs(sums(4) - 1) - 2) - 3) - 4)}, 0);
    });
    const std::vector<float> expected = run(*make_interpreter(graph), graph);
    for (const loops::Target& target : targets_of_each_width())
      EXPECT_EQ(run_for(target, graph), expected) << target.vector_bytes;
  }
}

// With every operand, and then its gradient.
Value attention_of(Value x, bool causal) {
  int64_t seed = 0;
  const auto next = [&](const Dims& shape) { return spread_out(x, shape, ++seed); };
  Attention<Value> a{next({1, 2, 85, 5}), next({1, 131, 5}), next({1, 131, 3}), like(x, 0.02)};
  a.causal = causal;
  if (!causal) {
    a.bias = next({85, 131}) / 4;
    a.hidden = next({131}) > 3;
    a.fill = like(x, -kInfinity);
    a.keep = next({1, 2, 85, 131}) < 5;
  }
  Values results = attend(a);
  a.grad = next(results[0].shape());
  a.peak = results[1];
  a.share = 1 / results[2];
  a.along_output = sum(a.grad * results[0], {3});
  a.grad_scale = a.scale;
  if (a.hidden) a.grad_fill = like(x, 0);
  results.append(attend(a));
  for (Value& result : results) result = reshape(result, {result.numel()});
  return concat(results, 0);
}

TEST(Cpu, FlashAttentionMatchesWhatIsSpelledOut) {
  settings::cache_dir.set("");
  for (const bool causal : {false, true}) {
    const auto build = [&](Value x) { return attention_of(x, causal); };
    const Graph spelled_out = graph_of(build);
    const Graph graph = graph_of(build, false, {.has_flash = true});
    ASSERT_EQ(std::ranges::count_if(graph.nodes, is_attention, &Node::op), 2);
    const std::vector<float> expected = run(*make_interpreter(spelled_out), spelled_out);
    for (loops::Target target : targets_of_each_width()) {
      target.threads = 2;
      const std::vector<float> got = run_for(target, graph);
      for (int i = 0; i < length(got); ++i)
        ASSERT_NEAR(got[i], expected[i], 2e-5 * (1 + std::abs(expected[i]))) << i;
    }
  }
}

TEST(Cpu, RepeatedStepsMatchTheInterpreter) {
  for (const int64_t count : {1, 4, 5}) {
    for (int variant = 0; variant < 4; ++variant) {
      expect_interpreters_result(graph_of([&](Value x) {
        const StepOperands operands{spread_out(x, {7, 20}, 1),
                                    {spread_out(x, {count, 7, 20}, 2)},
                                    {spread_out(x, {20, 20}, 3)}};
        const auto [stacks, last] = repeat(operands, variant % 2 == 1, [](const StepOperands& at) {
          const Value sums = dot(at.state, transposed(at.constants[0]), 0, 1);
          return Values{clamp(sums + at.sequences[0], -9, 9), sums, at.state};
        });
        return variant < 2 ? stacks[0] + last : stacks[1] - stacks[2] + last;
      }));
    }
  }
}

TEST(Cpu, AnInputIsOverwrittenOnlyOnceItHasBeenRead) {
  expect_interpreters_result(graph_of([](Value x) { return x * 2; }, true));
  expect_interpreters_result(graph_of([](Value x) { return permute(x, {3, 2, 1, 0}) + 1; }, true));
}

// One panel and one tile: there is nothing to share but the sum.
Value deep_sum(Value x) {
  const Value long_rows = reshape(concat(Values(25, x), 0), {3, 25 * kElements / 3});
  return dot(narrowed(long_rows, 1, 11003), permute(narrowed(-long_rows, 1, 11003), {1, 0}), 0, 1);
}

TEST(Threads, PlansForManyThreadsGiveTheSameResults) {
  const Graph graph = graph_of([](Value x) {
    const Value wide = reshape(concat(Values(40, x), 0), {240, 240});
    const Value y = dot(wide, permute(wide, {1, 0}), 0, 1);
    return concat({reshape(y - reduce(y, Op::Max, {1}), {y.numel()}), reshape(deep_sum(x), {9})},
                  0);
  });
  const std::vector<float> expected = run(*cpu::compile(graph, {0, true, 1}), graph, 1);
  for (const int planned : {2, 7, 16, 64}) {
    const auto executable = cpu::compile(graph, {0, true, planned});
    for (const int threads : {1, 3, planned}) EXPECT_EQ(run(*executable, graph, threads), expected);
  }
  expect_interpreters_result(graph_of(deep_sum));
}

TEST(Threads, DoEachTaskOnce) {
  for (const int threads : {2, 7, 64}) {
    executor::Team::gather(executor::openmp_crew(), threads, [&](executor::Team& team) {
      for (int launch = 0; launch < 100; ++launch) {
        std::vector<int> done(launch % 50 == 0 ? 100'003 : launch);
        team.run(1 + launch * 5 % threads, length(done),
                 [&](int64_t i, int /*thread*/) { ++done[i]; });
        EXPECT_EQ(std::ranges::count(done, 1), length(done));
      }
    });
  }
}

TEST(Threads, IndependentLaunchesGiveTheSameResultsUnderOneBarrier) {
  const Graph graph = graph_of([](Value x) {
    Values results;
    for (const int64_t rows : {1, 2, 30, 200, 5}) {
      const Value y = dot(spread_out(x, {rows, 300}, rows), spread_out(x, {300, 500}, 1), 0, 1);
      results.push_back(reduce(y, Op::Max, {0}));
    }
    return concat(results, 0);
  });
  ASSERT_NE(cpu::listing(graph, {0, true, 2}, "plan").find("par\n"), std::string::npos);
  const std::vector<float> expected = run(*make_interpreter(graph), graph);
  for (const int planned : {2, 7, 64}) {
    const auto executable = cpu::compile(graph, {0, true, planned});
    for (const int threads : {1, 3, planned}) EXPECT_EQ(run(*executable, graph, threads), expected);
  }
}

TEST(Threads, ShareKernelsTheDiskCacheAndThePool) {
  const std::string folder = testing::TempDir() + "lazuli_threads_" + std::to_string(getpid());
  settings::cache_dir.set(folder);
  const auto work = [](int first_seed) {
    for (int seed = first_seed; seed < first_seed + 12; ++seed) {
      std::mt19937 random(seed);
      const Graph graph = graph_of([&](Value x) { return random_step(x * 3, random); });
      EXPECT_EQ(run(*cpu::compile(graph, {0, true, 2}), graph),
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
