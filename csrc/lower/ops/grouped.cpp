// The grouped products of a mixture of experts, and their gradients.
#include "lower/helpers.h"

namespace lazuli::lower {
namespace {

// With at most this many rows for each matrix, reading a matrix once for each of its rows costs
// less than packing it.
constexpr int64_t kMostRowsPerMatrix = 2;

struct Groups {
  Value begins, ends;

  // Eager gives no meaning to ends that fall, but threads must not meet in the rows of such groups.
  Groups(Value offsets, int64_t size) {
    ends = scan(minimum(maximum(offsets.to(DType::I64), 0), size), Op::Max, 0);
    begins = narrow(bounds(), 0, 0, count());
  }
  [[nodiscard]] int64_t count() const { return ends.numel(); }
  [[nodiscard]] Value bounds() const {
    return pad(ends, constant(ends.graph(), ends.dtype(), 0), {1}, {0});
  }
};

// For each of so many positions, how many of the `ends` it has reached.
Value ranges_holding(Value ends, int64_t positions) {
  const Value passed = ends <= unsqueeze(iota(ends.graph(), positions), 1);
  return flatten(sum(passed.to(DType::I64), {1}));
}

// Eager leaves the rows past the last group unset.
Value zero_past_the_groups(Value rows, Value group, const Groups& groups) {
  return where(unsqueeze(group, 1) < groups.count(), rows, 0);
}

Value row_by_row(Value a, Value b, const Groups& groups) {
  const Value group = ranges_holding(groups.ends, a.size(0));
  const Value products = dot(unsqueeze(a, 1), take_along(b, 0, group), 1, 1);
  return zero_past_the_groups(reshape(products, {a.size(0), b.size(2)}), group, groups);
}

// Each group fills blocks of the mean size, the last perhaps in part. So there are fewer than two
// blocks for each group, whatever their sizes.
Value in_blocks(Value a, Value b, const Groups& groups) {
  const int64_t total = a.size(b.rank() == 3 ? 0 : 1);
  const int64_t size = ceil_div(total, groups.count());
  const int64_t blocks = 2 * groups.count() - 1;
  const Value needed = (groups.ends - groups.begins + (size - 1)) / size;
  const Value block_ends = scan(needed, Op::Add, 0);
  const Value shifts = (block_ends - needed) * size - groups.begins;
  const Value owner = minimum(ranges_holding(block_ends, blocks), groups.count() - 1);
  const auto of_owner = [&](Value x) { return reshape(take_along(x, 0, owner), {blocks, 1, 1}); };
  const Value source =
      reshape(iota(a.graph(), blocks * size), {blocks, size, 1}) - of_owner(shifts);
  const auto blocked = [&](Value rows) {
    const Value taken = gather(rows, {source}, {-1, 2}, {blocks, size, rows.size(1)});
    return where(source < of_owner(groups.ends), taken, constant(a.graph(), a.dtype(), 0));
  };
  if (b.rank() == 2) {
    const Value products = dot(transposed(blocked(transposed(a))), blocked(b), 1, 1);
    const Value zero = constant(a.graph(), products.dtype(), 0);
    return put_along(broadcast(zero, with_size(products.shape(), 0, groups.count())), 0, owner,
                     products, Op::Add);
  }
  const Value products = dot(blocked(a), take_along(b, 0, owner), 1, 1);
  const Value group = ranges_holding(groups.ends, total);
  const Value place = iota(a.graph(), total) + take_along(shifts, 0, group);
  return zero_past_the_groups(take_along(reshape(products, {blocks * size, b.size(2)}), 0, place),
                              group, groups);
}

Value grouped_matmul(Call& c) {
  Value a = c.stored("self");
  Value b = c.stored("mat2");
  if (a.numel() == 0 || b.numel() == 0 || product(c.result().sizes) == 0)
    return c.filled(a.dtype(), 0, c.result().sizes);
  if (a.rank() == 3 && b.rank() == 3) return dot(a, b, 1, 1);
  const bool groups_columns = a.rank() == 3;
  if (groups_columns) std::tie(a, b) = std::pair(transposed(b), transposed(a));
  const bool groups_rows = b.rank() == 3;
  const Groups groups(c.stored("offs"), a.size(groups_rows ? 0 : 1));
  const bool has_few_rows = groups_rows && a.size(0) <= kMostRowsPerMatrix * groups.count();
  const Value result = has_few_rows    ? row_by_row(a, b, groups)
                       : c.is_off_host ? in_blocks(a, b, groups)
                                       : grouped_dot(a, b, groups.bounds().to(DType::I32));
  return groups_columns ? transposed(result) : result;
}

// Eager raises for a bias. Where two depths differ, only its data says whether it raises.
bool is_plain_grouped_matmul(const Signature& call) {
  const Dims& b = call["mat2"].layout.sizes;
  return !call["bias"].present() && call["self"].layout.sizes.back() == b[b.size() - 2];
}

}  // namespace

void add_grouped(Registry& r) {
  r.add({"_grouped_mm"}, grouped_matmul).when(is_plain_grouped_matmul);
}

}  // namespace lazuli::lower
