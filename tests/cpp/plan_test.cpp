// The planner's decisions, for processors that need not be this one. Nothing here runs a kernel.
#include <gtest/gtest.h>

#include "base/error.h"
#include "cpu/select/select.h"
#include "ir/arithmetic.h"
#include "ir/repeat.h"
#include "passes/passes.h"
#include "plan/split.h"

namespace lazuli::ir {
namespace {

class Planning : public testing::Test {
 protected:
  // Differs from run to run.
  Value data(const Dims& shape) { return array(shape, true); }
  Value weight(const Dims& shape) { return array(shape, false); }

  const plan::Plan& planned(Value result, int threads = 2, int replaces = -1) {
    Graph copy = graph;
    copy.outputs = {{result.id(), replaces}};
    passes::optimize(copy);
    const loops::Target target{.vector_bytes = 32, .threads = threads};
    program = make_program(copy, target);
    verify(program);
    last = cpu::select(copy, program, target).plan;
    verify(last);
    return last;
  }

  int launches(Value result) { return length(planned(result).names); }

  // The nodes of that kind in the last plan, parents first.
  template <class Work>
  std::vector<const plan::Node*> all() const {
    std::vector<const plan::Node*> found;
    plan::for_each_node(last.body, [&](const plan::Node& node) {
      if (std::holds_alternative<Work>(node.work)) found.push_back(&node);
    });
    return found;
  }

  template <class Work>
  const Work& first(Value result, int threads = 2) {
    planned(result, threads);
    return std::get<Work>(all<Work>().at(0)->work);
  }

  static Value matmul(Value a, Value b) { return dot(a, b, 0, 1); }
  static Value linear(Value x, Value w) { return matmul(x, permute(w, {1, 0})); }
  static Value convolve(Value x, Value w) {
    return conv(x, w, {x.size(3), x.size(4)}, {{1, 1}, {1, 1}, {w.size(3) / 2, w.size(4) / 2}});
  }

  Graph graph;
  loops::Program program;
  plan::Plan last;

 private:
  Value array(const Dims& shape, bool changing) {
    return reshape(input(graph, graph.num_inputs, DType::F32, product(shape), changing), shape);
  }
};

TEST_F(Planning, AnElementwiseChainIsOneLaunch) {
  EXPECT_EQ(launches(tanh(data({64, 100}) * data({100}) + 1)), 1);
}

TEST_F(Planning, ARowKernelNeedsNoTemporary) {
  const Value x = data({64, 100});
  const Value weights = exp(x - reduce(x, Op::Max, {1}));
  EXPECT_EQ(launches(weights / reduce(weights, Op::Add, {1})), 1);
  EXPECT_EQ(last.arena_bytes, 0);
}

TEST_F(Planning, BiasActivationAndResidualAreAnEpilogue) {
  const Value x = data({64, 96});
  EXPECT_EQ(launches(maximum(linear(x, weight({96, 96})) + weight({96}), 0) + x), 1);
}

TEST_F(Planning, AReductionIsNoEpilogue) {
  EXPECT_EQ(launches(reduce(linear(data({64, 96}), weight({96, 96})), Op::Max, {1})), 2);
}

TEST_F(Planning, AWeightIsPackedOnceForAllItsUses) {
  const Value w = weight({96, 96});
  EXPECT_EQ(planned(linear(linear(data({64, 96}), w), w)).weights.at(0).uses, 2);
}

TEST_F(Planning, ChangingDataIsNeverKept) {
  EXPECT_TRUE(planned(linear(data({64, 96}), data({96, 96}))).weights.empty());
}

TEST_F(Planning, ANarrowOperandIsReadWhereItLies) {
  EXPECT_FALSE(first<plan::Gemm>(matmul(data({64, 96}), weight({96, 32}))).repack);
  EXPECT_TRUE(last.weights.empty());
}

TEST_F(Planning, OneRowReadsAWeightAlongTheSum) {
  EXPECT_TRUE(first<plan::Gemm>(linear(data({1, 512}), weight({512, 512}))).kernels.along_depth);
  EXPECT_TRUE(last.weights.empty());
}

TEST_F(Planning, AWideWeightGradientReadsACopyOfItsLeftOperand) {
  EXPECT_EQ(
      first<plan::Gemm>(matmul(permute(data({788, 3072}), {1, 0}), data({788, 768}))).depth.a_step,
      4);
}

TEST_F(Planning, ANarrowWeightGradientIsCutToFitTheCache) {
  EXPECT_GT(first<plan::Gemm>(matmul(permute(data({12544, 144}), {1, 0}), data({12544, 64})))
                .batches.count,
            16);
}

TEST_F(Planning, ASmallOperandOfManyRowsIsOneGroup) {
  EXPECT_EQ(first<plan::Gemm>(linear(data({12544, 256}), data({64, 256}))).tasks.groups.parts, 1);
}

TEST_F(Planning, OnlyAWholeWeightThatNothingElseReadsReplacesItsInput) {
  const Value x = data({64, 96});
  const Value w = weight({96, 96});
  const auto replaces = [&](Value y) { return planned(y).weights.at(0).replaces_input; };
  EXPECT_TRUE(replaces(linear(linear(x, w), w)));
  EXPECT_FALSE(replaces(linear(x, w) + slice(w, Box::whole({64, 96}))));
  EXPECT_FALSE(replaces(linear(x, slice(w, Box::whole({48, 96})))));
}

TEST_F(Planning, OnlyAFewLargeWinogradFiltersAreKept) {
  Value y = data({1, 1, 512, 24, 24});
  for (int i = 0; i < 12; ++i) y = convolve(y, weight({1, 512, 512, 3, 3}));
  planned(y);
  EXPECT_EQ(all<plan::Alloc>().size(), 12);
  EXPECT_EQ(last.weights.size(), 2);
  EXPECT_EQ(last.spare_bytes + last.weights[0].spare_bytes, 0);
}

TEST_F(Planning, WinogradHoldsOnlyABandOfALargeImage) {
  const Value x = data({1, 1, 64, 512, 512});
  EXPECT_LT(planned(convolve(x, weight({1, 64, 64, 3, 3}))).arena_bytes, 2.2 * x.node().bytes());
}

TEST_F(Planning, WinogradNeedsManyChannels) {
  const auto uses_winograd = [&](int64_t channels) {
    const Value y = convolve(data({1, 1, channels, 28, 28}), weight({1, channels, channels, 3, 3}));
    return to_text(planned(y)).find("winograd") != std::string::npos;
  };
  EXPECT_TRUE(uses_winograd(128));
  EXPECT_FALSE(uses_winograd(16));
}

TEST_F(Planning, AnUpdateIsWrittenInPlace) {
  const Value table = data({1000, 64});
  Box row = Box::whole({1, 64});
  row.starts[0] = 5;
  EXPECT_EQ(planned(update(table, data({1, 64}), row), 2, 0).names.size(), 1);
  EXPECT_EQ(last.arena_bytes, 0);
}

TEST_F(Planning, ATranspositionIsNotWrittenInPlace) {
  EXPECT_GT(planned(permute(data({64, 64}), {1, 0}) + 1, 2, 0).arena_bytes, 0);
}

TEST_F(Planning, MemoryIsReused) {
  Value x = data({100, 100});
  for (int i = 0; i < 20; ++i) x = scan(x, Op::Add, 0);
  EXPECT_LT(planned(x).arena_bytes, 3 * x.node().bytes());
}

TEST_F(Planning, ALaunchHasTheThreadsThatItsWorkPaysFor) {
  const auto threads = [&](int64_t size) { return planned(data({size}) + 1, 64).body[0].threads; };
  EXPECT_EQ(threads(1000), 1);
  EXPECT_GT(threads(100'000), 4);
  EXPECT_LT(threads(100'000), 16);
  EXPECT_EQ(threads(10'000'000), 64);
}

TEST_F(Planning, LaunchesShareABarrierUnlessOneNeedsTheOther) {
  const Value x = data({2, 512});
  const Value both = linear(linear(x, weight({512, 512})), linear(x, weight({512, 512})));
  EXPECT_EQ(first<plan::Par>(both).body.size(), 2);
  planned(exp(linear(x, weight({512, 512}))) * linear(x, weight({512, 512})));
  EXPECT_TRUE(all<plan::Par>().empty());
}

TEST_F(Planning, ARepeatedStepIsAForWhoseWeightIsPackedBeforeIt) {
  const StepOperands operands{data({32, 96}), {data({1000, 32, 96})}, {data({96, 96})}};
  const Repeated repeated = repeat(operands, false, [](const StepOperands& at) {
    return Values{tanh(linear(at.state, at.constants[0]) + at.sequences[0])};
  });
  const plan::For& loop = first<plan::For>(repeated.last_state);
  EXPECT_EQ(loop.turns.span.size, 1000);
  ASSERT_EQ(loop.body.size(), 1);
  EXPECT_EQ(std::get<plan::Gemm>(loop.body[0].work).b.base, plan::Place::Spare);
  EXPECT_TRUE(all<plan::Call>().empty());
  EXPECT_LT(last.arena_bytes, 3 * operands.state.node().bytes());
}

TEST_F(Planning, APlanDoesNotGrowWithAnImagesStripsAndBands) {
  const auto for_height = [&](int64_t height) {
    return launches(convolve(data({1, 1, 64, height, 1024}), weight({1, 64, 64, 3, 3})));
  };
  EXPECT_EQ(for_height(512), for_height(4096));
}

TEST_F(Planning, ASplitCanBeMadeAgainForOtherThreads) {
  const Value y =
      exp(linear(data({128, 768}), weight({3072, 768}))) - reduce(data({128, 9000}), Op::Max, {1});
  const std::string wanted = to_text(planned(y, 16));
  planned(y, 1);
  plan::split(last, 16);
  EXPECT_EQ(to_text(last), wanted);
}

TEST_F(Planning, ADeepSumIsSplitOnlyWhenTilesAreTooFew) {
  const Value y = matmul(data({24, 1 << 16}), data({1 << 16, 32}));
  EXPECT_EQ(first<plan::Gemm>(y, 2).batches.count, 1);
  EXPECT_EQ(first<plan::Gemm>(y, 64).batches.count, 8);
}

// The work of the busiest thread, over the mean of all `threads`, if no thread helped another.
double imbalance(const plan::Node& launch, int threads) {
  std::vector<int64_t> tasks;
  if (const auto* loop = std::get_if<plan::Loop>(&launch.work)) {
    for (int64_t i = 0; i < loop->rows.parts * loop->columns.parts; ++i) {
      tasks.push_back(loop->rows.part(i / loop->columns.parts).size() *
                      loop->columns.part(i % loop->columns.parts).size());
    }
  } else {
    const auto& work = std::get<plan::Gemm>(launch.work);
    const auto [parts, groups, blocks] =
        std::tie(work.tasks.parts, work.tasks.groups, work.tasks.blocks);
    const plan::Cut rows{work.rows.count, parts * blocks, work.kernels.tile_rows};
    const int64_t in_part = work.batches.count * groups.parts * blocks;
    for (int64_t i = 0; i < parts * in_part; ++i) {
      tasks.push_back(rows.part(i / in_part * blocks + i % blocks).size() *
                      groups.part(i / blocks % groups.parts).size());
    }
  }
  const plan::Cut stretches{length(tasks), std::min(launch.threads, length(tasks))};
  int64_t most = 0;
  for (int thread = 0; thread < stretches.parts; ++thread) {
    const auto [begin, end] = stretches.part(thread);
    most = std::max(most, std::accumulate(tasks.begin() + begin, tasks.begin() + end, int64_t{0}));
  }
  return static_cast<double>(most * threads) / std::accumulate(tasks.begin(), tasks.end(), 0.0);
}

TEST_F(Planning, LargeLaunchesAreBalancedOverManyThreads) {
  const Value rows = data({197, 30'000});
  const std::array results{
      linear(data({128, 768}), weight({3072, 768})),
      linear(data({197, 3072}), weight({768, 3072})),
      linear(data({1, 2048}), weight({32'000, 2048})),
      matmul(data({27, 200'000}), data({200'000, 32})),
      convolve(data({1, 1, 64, 56, 56}), weight({1, 256, 64, 1, 1})),
      convolve(data({8, 1, 16, 112, 112}), weight({1, 16, 16, 3, 3})),
      exp(data({3, 1'000'003})) * data({3, 1}),
      rows - reduce(rows, Op::Max, {1}),
      reduce(data({20'000'000}), Op::Add, {0}),
      reduce(data({100'000, 96}), Op::Add, {0}),
  };
  for (const int threads : {16, 64}) {
    for (const Value result : results) {
      planned(result, threads);
      const plan::Node& main =
          *(all<plan::Gemm>().empty() ? all<plan::Loop>() : all<plan::Gemm>())[0];
      EXPECT_LT(imbalance(main, threads), 1.35) << threads << " threads\n" << to_text(last);
    }
  }
}

TEST_F(Planning, TheVerifiersRefuseWhatIsBroken) {
  planned(scan(scan(data({50, 50}), Op::Add, 0), Op::Add, 1));
  last.arena_bytes = 100;
  EXPECT_THROW(verify(last), InternalError);
  std::swap(program.body[0], program.body[1]);
  EXPECT_THROW(verify(program), InternalError);
}

}  // namespace
}  // namespace lazuli::ir
