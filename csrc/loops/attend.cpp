// Flash attention and its gradient: a parallel For over heads and blocks of queries, whose tasks go
// through blocks of keys with an online softmax, and keep the scores in scratch memory.
//
// Vectors run along the queries. So keys and values are left operands, which need no packing; a
// block's weights lie as the next GEMM wants them; and the softmax never adds across lanes.
#include <cmath>
#include <utility>

#include "base/text.h"
#include "ir/attention.h"
#include "ir/shaping.h"
#include "loops/builder.h"
#include "plan/split.h"

namespace lazuli::loops {
namespace {

// The nests all have the same axes: the batches, the queries, the keys and the features. One that a
// step lacks has extent 1. The last three have a GEMM's roles, which in a loop mean its rows, its
// vectors and its reduction.
struct Step {
  enum When : uint8_t {
    First,       // for a block of queries, before its keys
    Each,        // for each block of keys
    OnDiagonal,  // the same, but only for keys after the block's first query
    Last,
  };
  When when;
  Nest nest;
  Small<Access, 2> factors;  // Of a GEMM, whose sums `nest` reads from kAccumulator.
};

// The axes after the batches.
enum Own : uint8_t { kQueries, kKeys, kFeatures };

bool is_given(const Expr& e) { return !e.code.empty(); }

class Attender {
 public:
  Attender(Builder& b, const ir::Node& node, std::span<Expr> operands)
      : b(b),
        a(ir::Attention<Expr>::of(node, [&](int i) { return std::move(operands[i]); })),
        dtype_(widened(node.dtype)),
        batch_dims_(a.query.rank() - 3),
        width_(a.query.shape.back()),
        value_width_(a.value.shape.back()),
        scores_(a.query.shape) {
    scores_.back() = a.key.shape[batch_dims_];
    queries_ = scores_[batch_dims_ + 1];
    keys_ = scores_.back();
    batches_.assign(scores_.begin(), scores_.end() - 2);
    block_ = attention_blocks(lazuli::product(batches_), queries_, keys_, width_ + value_width_,
                              dtype_, is_given(a.grad), b.target);
    batches_.insert(batches_.begin() + batch_dims_, ceil_div(queries_, block_.queries));
    for (Expr* e : {&a.scale, &a.bias, &a.hidden, &a.fill, &a.keep, &a.grad_scale, &a.grad_fill})
      prepare(*e, scores_);
    for (Expr* e : {&a.bias, &a.hidden, &a.fill, &a.keep}) gather_scattered(*e);
    for (Expr* e : {&a.first, &a.end, &a.peak, &a.share, &a.along_output})
      prepare(*e, ir::with_size(scores_, batch_dims_ + 2, 1));
    for (Expr* e : {&a.query, &a.grad}) prepare(*e, e->shape);
    for (Expr* e : {&a.key, &a.value}) lay_out_for_gemms(*e);
    for (Expr* e : {&a.first, &a.end}) {
      if (!is_given(*e)) continue;
      b.realize(*e);
      bounds_.accesses.push_back(spread(*e, kQueries, kKeys).accesses[0]);
    }
  }

  std::array<Expr, 3> forward(std::array<bool, 3> wanted) {
    const Access query = block_of(kFeatures, width_);
    const Access sums = block_of(kFeatures, value_width_);
    const Access scale = row();
    const Access peak = row();
    const Access total = row();
    const Access fading = row();
    zeroed_bytes_ = scratch_bytes_;
    const Access scores = block_of(kKeys, block_.keys);

    copy_rows(a.query, query);
    Nest* n = &for_each_query(Step::First);
    n->store(scale, read(*n, a.scale));
    n->store(peak, number(*n, -INFINITY));

    multiply_scores(query, scale, scores);
    if (is_given(a.bias) || is_given(a.hidden)) {
      n = &for_each_score(Step::Each);
      n->store(scores, masked(*n, n->load(scores)));
    }
    // Each block's weights are relative to the largest score so far. What came before fades.
    n = &add(Step::Each, {kFeatures, kQueries, kKeys}, 1);
    const int score = n->load(scores);
    const int before = n->load(peak);
    const int so_far = n->load(total);
    const int largest = op(*n, Op::Max, before, reduced(*n, Op::Max, score));
    const int shift = replaced(*n, largest, -INFINITY, 0);
    const int weight = op(*n, Op::Exp, op(*n, Op::Sub, score, shift));
    const int fade = op(*n, Op::Exp, op(*n, Op::Sub, before, shift));
    n->store(scores, weight);
    n->store(total, n->scalar(Op::Fma, dtype_, so_far, fade, reduced(*n, Op::Add, weight)));
    n->store(peak, largest);
    n->store(fading, fade);
    if (is_given(a.keep)) {
      n = &for_each_score(Step::Each);
      n->store(scores, kept(*n, n->load(scores)));
    }
    n = &multiply({kFeatures, kQueries, kKeys}, value_width_, of_keys(a.value), scores);
    n->store(sums, n->scalar(Op::Fma, dtype_, n->load(sums), n->load(fading), n->load(product())));

    std::array<Expr, 3> results{
        allocate(a.query.dtype(), ir::with_size(scores_, batch_dims_ + 2, value_width_))};
    n = &for_each_query(Step::Last);
    const int whole = a.safe_softmax ? replaced(*n, n->load(total), 0, 1) : n->load(total);
    const int share = op(*n, Op::Div, number(*n, 1), whole);
    for (const int i : {1, 2}) {
      if (!wanted[i]) continue;
      results[i] =
          b.allocate(dtype_, ir::with_size(scores_, batch_dims_ + 2, 1), range(0, length(scores_)));
      n->store(of_queries(results[i]), i == 2 ? whole : replaced(*n, n->load(peak), -INFINITY, 0));
    }
    n->store(fading, share);
    n = &for_each_result(value_width_);
    const int output = op(*n, Op::Mul, n->load(sums), n->load(fading));
    const DType narrow = results[0].dtype();
    n->store(of_queries(results[0]),
             narrow == dtype_ ? output : n->scalar(Op::Convert, narrow, output));
    emit();
    return results;
  }

  // A task has all the queries of its keys, or a share of them with sums of its own.
  std::array<Expr, 3> backward(std::array<bool, 3> wanted) {
    const int64_t tasks = lazuli::product(DimsRef(batches_).first(batch_dims_));
    // More than four tasks for each thread would only be more sums to add up.
    const int64_t shares = std::min(plan::pieces_to_even_out(tasks, b.target.threads),
                                    ceil_div(4 * int64_t{b.target.threads}, tasks));
    batches_[batch_dims_] = std::min(batches_[batch_dims_], shares);
    const Access query = block_of(kFeatures, width_);
    const Access grad = block_of(kFeatures, value_width_);
    const Access query_grad = block_of(kFeatures, width_);
    const Access plain_query = by_query(width_);
    const Access plain_grad = by_query(value_width_);
    const std::array sources{&a.scale, &a.peak, &a.share, &a.along_output};
    const std::array rows{row(), row(), row(), row()};
    const auto& [scale, peak, share, along_output] = rows;
    zeroed_bytes_ = scratch_bytes_;
    const Access weights = block_of(kKeys, block_.keys);
    const Access grads = block_of(kKeys, block_.keys);

    copy_rows(a.query, query);
    copy_rows(a.grad, grad);
    Nest* n = &for_each_query(Step::First);
    for (int i = 0; i < length(rows); ++i) {
      if (is_given(*sources[i])) n->store(rows[i], read(*n, *sources[i]));
    }

    multiply_scores(query, scale, weights);
    n = &multiply({kKeys, kQueries, kFeatures}, value_width_, of_keys(a.value), grad);
    n->store(grads, n->load(product()));
    n = &for_each_score(Step::Each);
    int weight = op(*n, Op::Exp, op(*n, Op::Sub, masked(*n, n->load(weights)), n->load(peak)));
    if (is_given(a.share)) weight = op(*n, Op::Mul, weight, n->load(share));
    int change =
        op(*n, Op::Mul, weight, op(*n, Op::Sub, kept(*n, n->load(grads)), n->load(along_output)));
    if (is_given(a.hidden))
      change = n->scalar(Op::Select, dtype_, read(*n, a.hidden), read(*n, a.grad_fill), change);
    change = op(*n, Op::Mul, change, read(*n, a.grad_scale));
    n->store(weights, kept(*n, weight));
    n->store(grads, change);

    std::array<Expr, 3> results;
    if (wanted[0]) {
      accumulate(multiply({kFeatures, kQueries, kKeys}, width_, of_keys(a.key), grads), query_grad);
      results[0] = allocate(dtype_, a.query.shape);
      n = &for_each_result(width_);
      n->store(of_queries(results[0]), n->load(query_grad));
    }
    if (wanted[1]) results[1] = sum_for_keys(grads, a.query, plain_query);
    if (wanted[2]) results[2] = sum_for_keys(weights, a.grad, plain_grad);
    emit();
    for (const int i : {1, 2}) {
      if (wanted[i]) results[i] = added_up(results[i], i == 1 ? a.key.shape : a.value.shape);
    }
    return results;
  }

 private:
  // Leaves it lazy if that is cheap.
  void prepare(Expr& e, const Dims& shape) {
    constexpr size_t kLongestCode = 12;
    if (!is_given(e)) return;
    if (e.code.size() > kLongestCode || std::ranges::any_of(e.accesses, &Access::indirect))
      b.realize(e);
    b.broadcast(e, shape);
    e.coalesce();
    if (!e.is_whole()) b.realize_whole(e);
  }

  // A block is read fast only along the queries or the keys, and not if the heads are innermost.
  void gather_scattered(Expr& e) {
    if (!is_given(e)) return;
    const auto is_scattered = [&](const Access& access) {
      const int64_t step = std::abs(access.strides[axis(kQueries)]);
      return access.is_memory() && step > 1 && access.strides[axis(kKeys)] > 1;
    };
    if (std::ranges::none_of(spread(e, kQueries, kKeys).accesses, is_scattered)) return;
    for (int i = e.axes() - 1; i >= 0; --i) {
      const auto moves = [&](const Access& access) { return access.strides[i] != 0; };
      if (std::ranges::none_of(e.accesses, moves)) b.narrow(e, e.dim_of(i), 0, 1);
    }
    const Expr copy = b.allocate(e.dtype(), e.shape, range(0, e.rank()));
    b.store(copy, std::exchange(e, copy), true);
    e.broadcast(scores_);
  }

  // Rows that lie far apart fall into few sets of the cache. With several blocks a copy pays.
  void lay_out_for_gemms(Expr& e) {
    constexpr int64_t kBlocksWorthACopy = 3;
    e.convert(dtype_);
    e.coalesce();
    const bool in_place = e.is_stored() && e.accesses[0].variable >= 0 && e.is_whole();
    const bool is_dense =
        in_place && e.dim_strides().back() == 1 && e.dim_strides()[batch_dims_] == e.shape.back();
    const int64_t blocks = batches_[batch_dims_] * batches_.back();
    if (!is_dense && (!in_place || blocks >= kBlocksWorthACopy)) b.copy(e, range(0, e.rank()));
  }

  // The positions come before the heads, as the projections around attention have them.
  Expr allocate(DType dtype, const Dims& shape) {
    Dims order = range(0, length(shape));
    if (batch_dims_ > 0) std::rotate(order.begin() + 1, order.end() - 2, order.end() - 1);
    return b.allocate(dtype, shape, order);
  }

  [[nodiscard]] int axis(Own own) const { return length(batches_) + own; }

  // Gives a whole array the steps' axes. `axes` has one for each of its dimensions.
  [[nodiscard]] Nest spread(const Expr& e, const Dims& axes) const {
    Nest nest = e;
    for (Access& access : nest.accesses) {
      Dims strides(axis(kFeatures) + 1, 0);
      for (int i = 0; i < e.axes(); ++i) strides[axes[e.dim_of(i)]] = access.strides[i];
      access.strides = strides;
    }
    return nest;
  }

  [[nodiscard]] Nest spread(const Expr& e, Own second_last, Own last) const {
    const Dims group(e.rank() - batch_dims_ - 2, batch_dims_ + 1);
    return spread(e, joined(range(0, batch_dims_), group, Dims{axis(second_last), axis(last)}));
  }

  [[nodiscard]] Access of_keys(const Expr& e) const {
    return spread(e, kKeys, kFeatures).accesses[0];
  }
  [[nodiscard]] Access of_queries(const Expr& e) const {
    return spread(e, kQueries, kFeatures).accesses[0];
  }
  int read(Nest& nest, const Expr& e) const { return nest.append(spread(e, kQueries, kKeys)); }

  [[nodiscard]] Access strided(int variable, DType dtype, Own own) const {
    Access access{.variable = variable, .dtype = dtype, .strides = Dims(axis(kFeatures) + 1, 0)};
    access.strides[axis(own)] = 1;
    return access;
  }
  [[nodiscard]] Access product() const { return strided(kAccumulator, dtype_, kQueries); }

  Access scratch(Own outer, int64_t count, Own inner, int64_t size) {
    Access access = strided(kScratch, dtype_, inner);
    access.strides[axis(outer)] = count > 1 ? size : 0;
    access.offset = scratch_bytes_ / size_of(dtype_);
    scratch_bytes_ += round_up(count * size * size_of(dtype_), plan::kLine);
    return access;
  }
  Access row() { return block_of(kKeys, 1); }
  Access block_of(Own outer, int64_t count) {
    return scratch(outer, count, kQueries, block_.queries);
  }
  Access by_query(int64_t width) {
    return scratch(kQueries, block_.queries, kFeatures, padded(width));
  }
  [[nodiscard]] int64_t padded(int64_t width) const {
    return round_up(width, b.target.lanes(dtype_));
  }

  // `order` is the kernel's rows, columns and depth.
  Nest& add(Step::When when, std::array<Own, 3> order, int64_t features, bool has_keys = true) {
    Nest nest{joined(batches_, Dims{queries_, has_keys ? keys_ : 1, features}),
              Roles(axis(kFeatures) + 1, kBatch)};
    for (int i = 0; i < length(order); ++i)
      nest.roles[axis(order[i])] = std::array{kRow, kColumn, kDepth}[i];
    return steps_.emplace_back(Step{when, std::move(nest)}).nest;
  }
  Nest& for_each_query(Step::When when) {
    return add(when, {kFeatures, kQueries, kKeys}, 1, false);
  }
  Nest& for_each_score(Step::When when) { return add(when, {kKeys, kQueries, kFeatures}, 1); }
  Nest& for_each_result(int64_t width) {
    return add(Step::Last, {kQueries, kFeatures, kKeys}, width, false);
  }

  // Returns the epilogue.
  Nest& multiply(std::array<Own, 3> order, int64_t features, const Access& left,
                 const Access& right) {
    Nest& epilogue = add(Step::Each, order, features);
    steps_.back().factors = {left, right};
    return epilogue;
  }

  int op(Nest& nest, Op op, int x, int y = -1) const { return nest.scalar(op, dtype_, x, y); }
  int number(Nest& nest, double value) const { return nest.number(dtype_, ir::to_word(value)); }
  int reduced(Nest& nest, Op combine, int x) const {
    return nest.add(Instr{Instr::Reduce, combine, dtype_, -1, {x, -1, -1}});
  }
  int replaced(Nest& nest, int x, double special, double by) const {
    const int is_special = nest.scalar(Op::Eq, DType::Bool, x, number(nest, special));
    return nest.scalar(Op::Select, dtype_, is_special, number(nest, by), x);
  }
  void accumulate(Nest& epilogue, const Access& sums) const {
    epilogue.store(sums, op(epilogue, Op::Add, epilogue.load(sums), epilogue.load(product())));
  }

  int masked(Nest& nest, int score) const {
    if (is_given(a.bias)) score = op(nest, Op::Add, score, read(nest, a.bias));
    if (!is_given(a.hidden)) return score;
    return nest.scalar(Op::Select, dtype_, read(nest, a.hidden), read(nest, a.fill), score);
  }
  int kept(Nest& nest, int x) const {
    return is_given(a.keep) ? op(nest, Op::Mul, x, op(nest, Op::Convert, read(nest, a.keep))) : x;
  }

  // Its vectors run along whichever of the queries and the features is dense in `to`.
  void copy_rows(Expr from, const Access& to) {
    const bool transposes = to.strides[axis(kQueries)] == 1;
    Nest& nest = add(Step::First,
                     {transposes ? kFeatures : kQueries, transposes ? kQueries : kFeatures, kKeys},
                     from.shape.back(), false);
    from.convert(dtype_);
    nest.store(to, nest.append(spread(from, kQueries, kFeatures)));
  }

  void multiply_scores(const Access& query, const Access& scale, const Access& scores) {
    Nest* n = &multiply({kKeys, kQueries, kFeatures}, width_, of_keys(a.key), query);
    n->store(scores, op(*n, Op::Mul, n->load(product()), n->load(scale)));
    if (!a.causal) return;
    n = &for_each_score(Step::OnDiagonal);
    const auto position = [&](Own own) {
      return n->scalar(Op::Convert, DType::I32, n->load(strided(kCounter, DType::I64, own)));
    };
    const int is_later = n->scalar(Op::Lt, DType::Bool, position(kQueries), position(kKeys));
    n->store(scores,
             n->scalar(Op::Select, dtype_, is_later, number(*n, -INFINITY), n->load(scores)));
  }

  // Returns [batch..., shares, keys, features], with the features padded to whole vectors.
  Expr sum_for_keys(const Access& factors, const Expr& rows, const Access& copy) {
    const int64_t width = padded(rows.shape.back());
    const Dims shape =
        joined(to_dims(DimsRef(batches_).first(batch_dims_ + 1)), Dims{keys_, width});
    const Expr sums = allocate(dtype_, shape);
    b.store(sums, Expr::scalar_number(dtype_, ir::to_word(0.0)));
    copy_rows(rows, copy);
    accumulate(multiply({kKeys, kFeatures, kQueries}, width, factors, copy),
               spread(sums, joined(range(0, batch_dims_ + 1), Dims{axis(kKeys), axis(kFeatures)}))
                   .accesses[0]);
    return sums;
  }

  Expr added_up(Expr sums, const Dims& shape) {
    b.narrow(sums, sums.rank() - 1, 0, shape.back());
    Dims reduced = sums.shape;
    reduced[batch_dims_] = 1;
    sums = reduce(b, std::move(sums), Op::Add, reduced);
    b.reshape(sums, shape);
    return sums;
  }

  // `depths` has the For that goes along each of the batch axes, the queries and the keys, or -1.
  [[nodiscard]] Statement leaf(Step step, const Small<int>& depths) const {
    Nest& nest = step.nest;
    nest.accesses.append(step.factors);
    for (int i = 0; i < length(depths); ++i) {
      if (depths[i] >= 0 && nest.extents[i] > 1) nest.follow(i, depths[i]);
    }
    for (int i = axis(kQueries) - 1; i >= 0; --i) nest.fix_axis(i, 0);
    Statement statement;
    Dims order;
    for (const Role role : {kRow, kColumn, kDepth}) {
      const int64_t own =
          order.emplace_back(std::ranges::find(nest.roles, role) - nest.roles.begin());
      int64_t& extent = nest.extents[own];
      const bool is_cut = own != kFeatures && extent > 1;
      if (is_cut) extent = std::min(extent, own == kQueries ? block_.queries : block_.keys);
      statement.window.push_back(is_cut
                                     ? plan::Span::length_at(depths[axis(kQueries) + own], extent)
                                     : plan::Span::whole(extent));
    }
    if (step.when == Step::OnDiagonal) {
      const auto position = [&](Own own) { return plan::position_at(depths[axis(own)]); };
      statement.window[0].begin = {.offset = 1,
                                   .moves = {{position(kQueries), 1}, {position(kKeys), -1}}};
    }
    nest.reorder_axes(order);
    if (step.factors.empty()) {
      nest.roles = {kOuter, kOuter, kReduced};
    } else {
      statement.kind = Statement::Gemm;
      statement.gemm = std::make_unique<Gemm>(
          Gemm{{nest.extents, nest.roles, {nest.accesses.end() - 2, nest.accesses.end()}}});
      statement.gemm->operands.reorder_axes(Dims{0, 2, 1});
      nest.accesses.pop_back_n(2);
    }
    if (std::ranges::count(nest.code, Instr::Reduce, &Instr::kind) == 0) {
      nest.fix_axis(2, 0);
      if (step.factors.empty()) statement.window[2] = {};
    }
    statement.nest = std::move(nest);
    return statement;
  }

  // Each batch axis is a For. A gradient's tasks are the shares of the queries, and go through the
  // heads of a group in order, since those add to the same sums.
  void emit() {
    const bool is_grad = is_given(a.grad);
    const int64_t size = block_.queries;
    std::vector<plan::Turns> turns;
    const auto add_for = [&](plan::Turns added) {
      turns.push_back(std::move(added));
      return b.depth + length(turns) - 1;
    };
    Small<int> depths(axis(kFeatures), -1);
    for (int i = 0; i < length(batches_); ++i) {
      if (i == batch_dims_ && !is_grad) {
        depths[axis(kQueries)] = add_for({plan::Span::whole(queries_), size, size, 1, true});
      } else if (i == batch_dims_ || batches_[i] > 1) {
        depths[i] = add_for(
            {.span = plan::Span::whole(batches_[i]), .parallel = !is_grad || i <= batch_dims_});
      }
    }
    if (is_grad) {
      plan::Span own = plan::Span::whole(queries_);
      own.begin.moves = {{plan::position_at(depths[batch_dims_]), size}};
      depths[axis(kQueries)] = add_for({std::move(own), size, size, batches_[batch_dims_]});
    }
    const int by_queries = depths[axis(kQueries)];
    depths[axis(kKeys)] = b.depth + length(turns);

    plan::Span seen = plan::Span::whole(keys_);
    if (a.causal) seen.end = plan::Span::block_at(by_queries, queries_).end;
    Statement by_keys =
        scoped(Statement::For, {.turns = {std::move(seen), block_.keys, plan::kTileRows},
                                .hull_of = bounds_.accesses.empty() ? -1 : by_queries});
    for (int i = 0; i < length(depths) - 1; ++i) {
      if (depths[i] >= 0) bounds_.follow(i, depths[i]);
    }
    for (Access& bound : bounds_.accesses) bound.strides = {bound.strides[axis(kQueries)]};
    by_keys.nest = bounds_;
    Statement tree =
        scoped(Statement::Alloc, {.bytes = scratch_bytes_, .zeroed_bytes = zeroed_bytes_});
    Seq last;
    double terms = 0;
    for (Step& step : steps_) {
      if (!step.factors.empty())
        terms +=
            static_cast<double>(step.nest.points()) / static_cast<double>(batches_[batch_dims_]);
      Seq& seq = step.when == Step::First  ? tree.body
                 : step.when == Step::Last ? last
                                           : by_keys.body;
      seq.push_back(leaf(std::move(step), depths));
    }
    tree.body.push_back(std::move(by_keys));
    std::ranges::move(last, std::back_inserter(tree.body));
    for (plan::Turns& around : reversed(turns)) {
      Statement inner = std::exchange(tree, scoped(Statement::For, {std::move(around)}));
      tree.body.push_back(std::move(inner));
    }

    const auto queries = static_cast<double>(queries_);
    const double side = std::min(queries, static_cast<double>(keys_));
    if (a.causal) terms *= side * (queries - (side - 1) / 2) / queries / static_cast<double>(keys_);
    tree.scope->name = str(is_grad ? "attention gradient" : "attention",
                           " b=", lazuli::product(scores_) / queries_ / keys_, " m=", queries_,
                           " n=", keys_, a.causal ? " causal" : "");
    tree.scope->flops = 2 * terms;
    tree.scope->cycles = terms / b.target.lanes(dtype_) / 2;
    b.emit(std::move(tree));
  }

  Builder& b;
  ir::Attention<Expr> a;
  DType dtype_;
  int batch_dims_;
  int64_t width_, value_width_;
  Dims scores_;  // Their shape.
  int64_t queries_, keys_;
  // With one more axis before the heads of a group: the shares that the blocks of queries go to.
  Dims batches_;
  AttentionBlocks block_;
  Nest bounds_;  // If given, the first key that each query needs, and the end.
  std::vector<Step> steps_;
  int64_t zeroed_bytes_ = 0,
          scratch_bytes_ = 0;  // The former start each block of queries as zeros.
};

}  // namespace

std::array<Expr, 3> attend(Builder& b, const ir::Node& node, std::span<Expr> operands,
                           std::array<bool, 3> wanted) {
  if (node.attrs[3] != 0) return attend_few(b, node, operands);
  Attender attender(b, node, operands);
  return node.op == Op::Attention ? attender.forward(wanted) : attender.backward(wanted);
}

}  // namespace lazuli::loops
