// A grouped product: a parallel For over groups and blocks of columns. A task whose group is not
// empty copies blocks of the right operand into scratch memory, and multiplies rows where they lie.
#include <utility>

#include "base/text.h"
#include "loops/builder.h"

namespace lazuli::loops {
namespace {

// Every nest starts with these axes, and each has a For.
enum Axis : uint8_t { kGroups, kRows, kColumns, kTerms, kAxes };

class GroupedProduct {
 public:
  GroupedProduct(Builder& b, const ir::Node& node, std::span<Expr> operands)
      : b(b),
        left_(std::move(operands[0])),
        right_(std::move(operands[1])),
        bounds_(std::move(operands[2])),
        dtype_(node.dtype),
        ragged_(node.rank() == 2 ? kRows : kTerms),
        sizes_{bounds_.shape[0] - 1, left_.shape[0], right_.shape.back(), left_.shape[1]} {
    left_.convert(dtype_);
    for (Expr* e : {&left_, &bounds_}) b.realize_row_major(*e);
    for (Expr* e : {&left_, &right_, &bounds_}) b.realize_whole(*e);
    // Each element of a row then serves this many columns before it leaves the nearest cache.
    constexpr int64_t kFewestColumns = 64;
    const int64_t columns = std::max<int64_t>(kFewestColumns, b.target.panel(dtype_));
    // The block shares the second-level cache with the rows and the sums that go by.
    const int64_t terms = b.target.l2_bytes / 4 / (columns * size_of(dtype_));
    blocks_ = {1, plan::kMaxBlockRows, columns, std::min(terms, sizes_[kTerms])};
  }

  Expr build() {
    // A GEMM in a task writes whole vectors.
    Dims shape{sizes_[kRows], round_up(sizes_[kColumns], b.target.lanes(dtype_))};
    if (ragged_ == kTerms) shape.insert(shape.begin(), sizes_[kGroups]);
    Expr result = b.allocate(dtype_, shape, range(0, length(shape)));
    const Access sums = over(result, {kGroups, kRows, kColumns});
    Seq task;
    if (ragged_ == kRows) {
      b.store(result, Expr::scalar_number(dtype_, ir::to_word(0.0)));
    } else {
      task.push_back(cleared(sums, shape.back()));
    }
    task.push_back(if_not_empty(sums));

    const int64_t bytes = blocks_[kTerms] * blocks_[kColumns] * size_of(dtype_);
    Statement tree =
        scoped(Statement::Alloc,
               {.bytes = bytes, .zeroed_bytes = shape.back() > sizes_[kColumns] ? bytes : 0},
               std::move(task));
    tree = scoped(
        Statement::For,
        {{plan::Span::whole(sizes_[kColumns]), blocks_[kColumns], blocks_[kColumns], 1, true}},
        std::move(tree));
    tree = scoped(Statement::For, {{.span = plan::Span::whole(sizes_[kGroups]), .parallel = true}},
                  std::move(tree));
    tree.scope->name = str("grouped gemm g=", sizes_[kGroups], " m=", sizes_[kRows],
                           " k=", sizes_[kTerms], " n=", sizes_[kColumns]);
    const auto terms = static_cast<double>(product(DimsRef(sizes_).subspan(kRows)));
    tree.scope->flops = 2 * terms;
    tree.scope->cycles = terms / b.target.lanes(dtype_) / 2 + static_cast<double>(right_.points());
    b.emit(std::move(tree));
    b.narrow(result, result.rank() - 1, 0, sizes_[kColumns]);
    return result;
  }

 private:
  // From the outside in, the Fors are: groups, columns, the group's range, terms and rows.
  [[nodiscard]] int depth_of(int axis) const { return b.depth + std::array{0, 4, 1, 3}[axis]; }
  [[nodiscard]] int depth_of_range() const { return b.depth + 2; }

  // A whole array's dimensions are the last of `axes`.
  static Access over(const Expr& e, const Dims& axes) {
    Access access = e.accesses[0];
    access.strides.assign(kAxes, 0);
    for (int i = 0; i < e.axes(); ++i)
      access.strides[axes[length(axes) - e.rank() + e.dim_of(i)]] = e.accesses[0].strides[i];
    return access;
  }

  [[nodiscard]] Nest nest() const { return {sizes_, Roles(kAxes, kOuter)}; }

  // Narrows a nest to the current block of the groups and of the `kept` axes, and drops the others.
  [[nodiscard]] Statement leaf(Nest nest, const Dims& kept) const {
    Statement statement;
    nest.follow(kGroups, depth_of(kGroups));
    for (const int64_t axis : kept) {
      nest.follow(static_cast<int>(axis), depth_of(static_cast<int>(axis)));
      const int64_t extent = nest.extents[axis] = std::min(nest.extents[axis], blocks_[axis]);
      statement.window.push_back(plan::Span::length_at(depth_of(static_cast<int>(axis)), extent));
    }
    statement.window.resize(3);
    Dims order = kept;
    for (int axis = 0; axis < kAxes; ++axis) {
      if (!contains(kept, axis)) order.push_back(axis);
    }
    nest.reorder_axes(order);
    while (nest.axes() > length(kept)) nest.fix_axis(nest.axes() - 1, 0);
    statement.nest = std::move(nest);
    return statement;
  }

  // A task's own sums, which are then in its cache.
  [[nodiscard]] Statement cleared(const Access& sums, int64_t columns) const {
    Nest zeros = nest();
    zeros.store(sums, zeros.number(dtype_, ir::to_word(0.0)));
    Statement statement = leaf(std::move(zeros), {kColumns});
    statement.nest.insert_axis(0, sizes_[kRows], kOuter);
    statement.nest.accesses[0].strides[0] = columns;
    statement.window = {plan::Span::whole(sizes_[kRows]), statement.window[0], {}};
    return statement;
  }

  [[nodiscard]] Statement packed(const Access& block) const {
    Nest copy = nest();
    const int value = copy.load(over(right_, {kGroups, kTerms, kColumns}));
    copy.store(block, right_.dtype() == dtype_ ? value : copy.scalar(Op::Convert, dtype_, value));
    return leaf(std::move(copy), {kTerms, kColumns});
  }

  [[nodiscard]] Statement multiplied(const Access& block, const Access& sums) const {
    Nest all = nest();
    all.roles = {kBatch, kRow, kColumn, kDepth};
    const int product =
        all.load({.variable = kAccumulator, .dtype = dtype_, .strides = {0, 0, 1, 0}});
    all.store(sums, all.scalar(Op::Add, dtype_, all.load(sums), product));
    all.accesses.append({over(left_, {kRows, kTerms}), block});
    Statement statement = leaf(std::move(all), {kRows, kColumns, kTerms});
    Nest& epilogue = statement.nest;
    statement.kind = Statement::Gemm;
    statement.gemm =
        std::make_unique<Gemm>(Gemm{{epilogue.extents,
                                     epilogue.roles,
                                     {epilogue.accesses.end() - 2, epilogue.accesses.end()}}});
    statement.gemm->operands.reorder_axes(Dims{0, 2, 1});
    epilogue.accesses.pop_back_n(2);
    epilogue.fix_axis(2, 0);
    return statement;
  }

  // A For whose one turn is the group's range.
  [[nodiscard]] Statement if_not_empty(const Access& sums) const {
    const auto span_of = [&](Axis axis) {
      return axis == ragged_ ? plan::Span::block_at(depth_of_range(), sizes_[axis])
                             : plan::Span::whole(sizes_[axis]);
    };
    const Access block{
        .variable = kScratch, .dtype = dtype_, .strides = {0, 0, 1, blocks_[kColumns]}};
    Seq body;
    body.push_back(packed(block));
    body.push_back(scoped(Statement::For, {{span_of(kRows), blocks_[kRows], plan::kTileRows}},
                          multiplied(block, sums)));
    Statement range =
        scoped(Statement::For, {{plan::Span::whole(sizes_[ragged_]), sizes_[ragged_]}},
               scoped(Statement::For, {{span_of(kTerms), blocks_[kTerms]}}, std::move(body)));
    range.scope->hull_of = depth_of(kGroups);
    Access bound = bounds_.accesses[0];
    bound.moves.emplace_back(plan::position_at(depth_of(kGroups)), bound.strides[0]);
    range.nest.accesses = {bound, bound};
    range.nest.accesses[1].offset += bound.strides[0];
    return range;
  }

  Builder& b;
  Expr left_, right_, bounds_;
  DType dtype_;
  Axis ragged_;
  Dims sizes_, blocks_;  // By axis.
};

}  // namespace

Expr multiply_groups(Builder& b, const ir::Node& node, std::span<Expr> operands) {
  return GroupedProduct(b, node, operands).build();
}

}  // namespace lazuli::loops
