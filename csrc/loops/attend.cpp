// Attention and its gradient as regions. Their rows are the queries, and their columns the keys.
//
// Vectors run along the queries. So keys and values are left operands, which need no packing; a
// block's weights lie as the next product wants them; and the softmax never adds across lanes.
#include <cmath>
#include <utility>

#include "ir/attention.h"
#include "loops/builder.h"

namespace lazuli::loops {
namespace {

using Step = Region::Step;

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
    r.name = is_given(a.grad) ? "attention gradient" : "attention";
    r.rows = scores_[batch_dims_ + 1];
    r.columns = scores_.back();
    r.triangular = a.causal;
    r.dealing = batch_dims_;
    choose_blocks();
    for (Expr* e : {&a.scale, &a.bias, &a.hidden, &a.fill, &a.keep, &a.grad_scale, &a.grad_fill})
      prepare(*e, scores_);
    for (Expr* e : {&a.bias, &a.hidden, &a.fill, &a.keep}) gather_scattered(*e);
    for (Expr* e : {&a.first, &a.end, &a.peak, &a.share, &a.along_output})
      prepare(*e, with_last(scores_, 1));
    for (Expr* e : {&a.query, &a.grad}) prepare(*e, e->shape);
    for (Expr* e : {&a.key, &a.value}) lay_out_for_products(*e);
    for (Expr* e : {&a.first, &a.end}) {
      if (!is_given(*e)) continue;
      b.realize(*e);
      r.bounds.push_back(spread(*e, kQueries, kKeys).accesses[0]);
    }
  }

  std::array<Expr, 3> forward(std::array<bool, 3> wanted) {
    r.independent = length(r.batches);
    const Access query = block_of(kFeatures, width_);
    const Access sums = block_of(kFeatures, value_width_);
    const Access scale = row();
    const Access peak = row();
    const Access total = row();
    const Access fading = row();
    r.zeroed_bytes = r.scratch_bytes;
    const Access scores = block_of(kKeys, r.column_block);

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

    std::array<Expr, 3> results{allocate(a.query.dtype(), with_last(scores_, value_width_))};
    n = &for_each_query(Step::Last);
    const int whole = a.safe_softmax ? replaced(*n, n->load(total), 0, 1) : n->load(total);
    const int share = op(*n, Op::Div, number(*n, 1), whole);
    for (const int i : {1, 2}) {
      if (!wanted[i]) continue;
      results[i] = b.allocate(dtype_, with_last(scores_, 1), range(0, length(scores_)));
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
    const int64_t tasks = lazuli::product(DimsRef(r.batches).first(batch_dims_));
    const int64_t threads = b.target.threads;
    // With four tasks for each thread, at most a fifth of the time goes to waiting.
    const int64_t shares =
        std::min(threads / std::gcd(tasks, threads), ceil_div(4 * threads, tasks));
    r.batches[r.dealing] = std::min(r.batches[r.dealing], shares);
    r.independent = r.dealing + 1;
    const Access query = block_of(kFeatures, width_);
    const Access grad = block_of(kFeatures, value_width_);
    const Access query_grad = block_of(kFeatures, width_);
    const Access plain_query = by_query(width_);
    const Access plain_grad = by_query(value_width_);
    const std::array sources{&a.scale, &a.peak, &a.share, &a.along_output};
    const std::array rows{row(), row(), row(), row()};
    const auto& [scale, peak, share, along_output] = rows;
    r.zeroed_bytes = r.scratch_bytes;
    const Access weights = block_of(kKeys, r.column_block);
    const Access grads = block_of(kKeys, r.column_block);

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
  static Dims with_last(Dims shape, int64_t size) {
    shape.back() = size;
    return shape;
  }

  // A block's scores stay in the first-level cache. A gradient sums over a block's queries, and
  // long sequences read their keys from afar once for each block: both want more queries.
  void choose_blocks() {
    constexpr int64_t kQueriesInABlock = 32;
    constexpr int64_t kScoreBytes = 20 << 10;
    const int64_t panel = b.target.panel(dtype_);
    const int64_t heads = lazuli::product(DimsRef(scores_).first(batch_dims_ + 1));
    const int64_t key_bytes = r.columns * (width_ + value_width_) * size_of(dtype_);
    const bool wants_more = is_given(a.grad) || key_bytes > b.target.l2_bytes / 2;
    const int64_t most = round_up((wants_more ? 2 : 1) * kQueriesInABlock, panel);
    const int64_t blocks = std::max(ceil_div(r.rows, most), ceil_div(b.target.threads, heads));
    r.row_block = round_up(ceil_div(r.rows, blocks), panel);
    r.column_block = round_up(kScoreBytes / (round_up(kQueriesInABlock, panel) * size_of(dtype_)),
                              Target::kTileRows);
    r.batches.assign(scores_.begin(), scores_.end() - 2);
    r.batches.insert(r.batches.begin() + r.dealing, ceil_div(r.rows, r.row_block));
  }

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
  void lay_out_for_products(Expr& e) {
    constexpr int64_t kBlocksWorthACopy = 3;
    e.convert(dtype_);
    e.coalesce();
    const bool in_place = e.is_stored() && e.accesses[0].variable >= 0 && e.is_whole();
    const bool is_dense =
        in_place && e.dim_strides().back() == 1 && e.dim_strides()[batch_dims_] == e.shape.back();
    const int64_t blocks = r.batches[r.dealing] * r.batches.back();
    if (!is_dense && (!in_place || blocks >= kBlocksWorthACopy)) b.copy(e, range(0, e.rank()));
  }

  // The positions come before the heads, as the projections around attention have them.
  Expr allocate(DType dtype, const Dims& shape) {
    Dims order = range(0, length(shape));
    if (batch_dims_ > 0) std::rotate(order.begin() + 1, order.end() - 2, order.end() - 1);
    return b.allocate(dtype, shape, order);
  }

  [[nodiscard]] int axis(Own own) const { return length(r.batches) + own; }

  // Gives a whole array the region's axes. `axes` has one for each of its dimensions.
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
    const Dims group(e.rank() - batch_dims_ - 2, r.dealing + 1);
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
    constexpr int64_t kLine = 64;
    Access access = strided(kScratch, dtype_, inner);
    access.strides[axis(outer)] = count > 1 ? size : 0;
    access.offset = r.scratch_bytes / size_of(dtype_);
    r.scratch_bytes += round_up(count * size * size_of(dtype_), kLine);
    return access;
  }
  Access row() { return block_of(kKeys, 1); }
  Access block_of(Own outer, int64_t count) { return scratch(outer, count, kQueries, r.row_block); }
  Access by_query(int64_t width) {
    return scratch(kQueries, r.row_block, kFeatures, padded(width));
  }
  [[nodiscard]] int64_t padded(int64_t width) const {
    return round_up(width, b.target.lanes(dtype_));
  }

  // `order` is the kernel's rows, columns and depth.
  Nest& add(Step::When when, std::array<Own, 3> order, int64_t features, bool has_keys = true) {
    Nest nest{joined(r.batches, Dims{r.rows, has_keys ? r.columns : 1, features}),
              Roles(axis(kFeatures) + 1, kBatch)};
    for (int i = 0; i < length(order); ++i)
      nest.roles[axis(order[i])] = std::array{kRow, kColumn, kDepth}[i];
    return r.steps.emplace_back(Step{when, std::move(nest)}).nest;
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
    r.steps.back().factors = {left, right};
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
        joined(to_dims(DimsRef(r.batches).first(r.dealing + 1)), Dims{r.columns, width});
    const Expr sums = allocate(dtype_, shape);
    b.store(sums, Expr::scalar_number(dtype_, ir::to_word(0.0)));
    copy_rows(rows, copy);
    accumulate(multiply({kKeys, kFeatures, kQueries}, width, factors, copy),
               spread(sums, joined(range(0, r.dealing + 1), Dims{axis(kKeys), axis(kFeatures)}))
                   .accesses[0]);
    return sums;
  }

  Expr added_up(Expr sums, const Dims& shape) {
    b.narrow(sums, sums.rank() - 1, 0, shape.back());
    Dims reduced = sums.shape;
    reduced[r.dealing] = 1;
    sums = reduce(b, std::move(sums), Op::Add, reduced);
    b.reshape(sums, shape);
    return sums;
  }

  void emit() {
    Statement statement{.kind = Statement::Blocks, .sealed = true};
    const auto list = [&](const auto& accesses) {
      for (const Access& access : accesses) {
        if (access.variable >= 0)
          statement.nest.add(Access{.variable = access.variable, .written = access.written});
      }
    };
    list(r.bounds);
    for (const Step& step : r.steps) {
      list(step.nest.accesses);
      list(step.factors);
    }
    statement.region = std::make_unique<Region>(r);
    b.emit(std::move(statement));
  }

  Builder& b;
  ir::Attention<Expr> a;
  DType dtype_;
  int batch_dims_;
  int64_t width_, value_width_;
  Dims scores_;  // Their shape.
  Region r;
};

}  // namespace

std::array<Expr, 3> attend(Builder& b, const ir::Node& node, std::span<Expr> operands,
                           std::array<bool, 3> wanted) {
  Attender attender(b, node, operands);
  return node.op == Op::Attention ? attender.forward(wanted) : attender.backward(wanted);
}

}  // namespace lazuli::loops
