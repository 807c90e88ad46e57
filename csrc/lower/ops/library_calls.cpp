// Sorting, selection and FFT, for a back end that would have to visit the host for ATen's, and for
// a package, which has routines of its own.
#include "ir/routine.h"
#include "lower/helpers.h"

namespace lazuli::lower {
namespace {

// Integers in the order in which eager sorts: both zeros are equal, and NaN is the greatest.
Value sort_keys(Value x) {
  if (!is_float(x.dtype())) return size_of(x.dtype()) < 4 ? x.to(DType::I32) : x;
  x = widen(x);
  const Value bits = reinterpret(x, ir::integer_of_size(size_of(x.dtype())));
  const int64_t most = x.dtype() == DType::F32 ? INT32_MAX : INT64_MAX;
  const Value magnitude = bits & most;
  return where(isnan(x), most, where(bits < 0, -magnitude, magnitude));
}

// The operand as rows along the call's dimension, or as one row if it takes none.
class SortedRows {
 public:
  explicit SortedRows(Call& c) : is_off_host_(c.is_off_host), rows_(at_least_1d(c.stored("self"))) {
    if (!c.has("dim")) rows_ = flatten(rows_);
    dim_ = c.has("dim") ? c.dim("dim", rows_.rank()) : 0;
    rows_ = move_dim(rows_, dim_, last());
  }

  [[nodiscard]] Value rows() const { return rows_; }
  [[nodiscard]] int64_t size() const { return rows_.size(-1); }
  [[nodiscard]] int64_t last() const { return rows_.rank() - 1; }

  [[nodiscard]] Value first(int64_t count, bool descending = false) const {
    const Value keys = descending ? ~sort_keys(rows_) : sort_keys(rows_);
    if (is_off_host_) return argsort(keys, count);
    const Dims sizes{keys.numel() / size(), size(), count, size_of(keys.dtype())};
    const Value call =
        extern_call(keys.graph(), std::make_shared<ir::Routine>("argsort", sizes), {keys}, 1);
    return result(call, 0, DType::I64, with_size(keys.shape(), last(), count));
  }

  [[nodiscard]] Value pick(Value x, Value positions) const {
    return gather(x, {positions}, indexing(x.rank(), last()), positions.shape());
  }

  // The results of the call.
  [[nodiscard]] Values at(Call& c, Value positions) const {
    Values results{move_dim(pick(rows_, positions), last(), dim_)};
    if (c.num_results() > 1) results.push_back(move_dim(positions, last(), dim_));
    return results;
  }

 private:
  bool is_off_host_;
  Value rows_;
  int64_t dim_;
};

Values median(Call& c, bool skips_nan) {
  const SortedRows x(c);
  const Value order = x.first(x.size());
  const Value numbers = sum((~isnan(widen(x.rows()))).to(DType::I64), {x.last()});
  const Value middle = maximum(numbers - 1, 0) / 2;
  // The first NaN stands right after the numbers.
  return x.at(c, x.pick(order, skips_nan ? middle : where(numbers < x.size(), numbers, middle)));
}

// Lazuli's own: src/_lazuli/tracing/routines.py defines it.
Values routine(Call& c) {
  const auto& results = c.signature["results"].items;
  const Value call = extern_call(
      c.graph, std::make_shared<ir::Routine>(c.text("name"), c.ints("sizes"), c.ints("bodies")),
      c.list("operands"), length(results));
  for (int i = 0; i < length(results); ++i) {
    const trace::Layout& layout = results[i].layout;
    if (layout.numel() > 0)
      c.write(results[i], result(call, i, *trace::ir_type(layout.dtype), layout.sizes));
  }
  return {};
}

bool has_elements(const Signature& call) { return call["self"].layout.numel() > 0; }

}  // namespace

void add_library_calls(Registry& r) {
  r.add({"sort"}, [](Call& c) {
    const SortedRows x(c);
    return x.at(c, x.first(x.size(), c.flag("descending")));
  });
  r.add({"topk"}, [](Call& c) {
    const SortedRows x(c);
    return x.at(c, x.first(c.integer("k"), c.flag("largest")));
  });
  r.add({"kthvalue"}, [](Call& c) {
    const SortedRows x(c);
    return x.at(c, narrow(x.first(c.integer("k")), x.last(), c.integer("k") - 1, 1));
  });
  r.add({"median"}, [](Call& c) { return median(c, false); }).when(has_elements);
  r.add({"nanmedian"}, [](Call& c) { return median(c, true); }).when(has_elements);
  r.add({"_routine"}, routine);
  r.add({"_fft_of_pairs"}, [](Call& c) { return fft(c.stored("self")); });
}

}  // namespace lazuli::lower
