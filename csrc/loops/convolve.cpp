// Convolutions and their filter gradients, with channels innermost: as implicit GEMMs, depthwise,
// or by Winograd with a guard.
#include <cmath>
#include <utility>

#include "base/error.h"
#include "ir/shaping.h"
#include "loops/builder.h"
#include "loops/winograd.h"

namespace lazuli::loops {
namespace {

// A convolution or a filter's gradient: a node's, or a strip's.
struct Conv {
  DType dtype;
  Dims shape;
  ir::Sliding sliding;
  bool is_filter_grad;
  ConvInput& input;
};
Expr forward(Builder& b, const Conv& conv, Expr x, Expr filter);

// The order of dimensions in which a convolution likes to find [n, group, channel, spatial...].
Dims channels_last(int rank) { return joined({0}, range(3, rank), Dims{1, 2}); }

DimsRef spatial(const Dims& shape) { return DimsRef(shape).subspan(3); }

Expr zero(DType dtype) { return Expr::scalar_number(dtype, 0); }

bool has_adjacent_channels(const Expr& x) {
  const Dims channels = x.axes_of(x.shape[2] > 1 ? 2 : 1);
  return channels.empty() || x.natural_axis_order().back() == channels.back();
}

// Applies a Winograd transform to the last two dimensions.
void transform_into(Builder& b, const Expr& result, Expr x, const winograd::Matrix& matrix) {
  b.realize_whole(x);
  const auto square = [](Expr e) {
    const int rank = e.rank();
    const Dims strides = e.dim_strides();
    for (int i = 0; i < 2; ++i) e.fix_axis(e.axes() - 1, 0);
    return winograd::Square{e.accesses[0], {strides[rank - 2], strides[rank - 1]}};
  };
  const winograd::Square to = square(result);
  Nest nest{{result.extents.begin(), result.extents.end() - 2}, {}, {}, {}};
  nest.roles.assign(nest.extents.size(), kOuter);
  winograd::transform(nest, matrix, square(x), to);
  nest.reorder_axes(stride_order(to.first.strides));
  nest.coalesce();
  b.emit({.ordered = true, .nest = std::move(nest)});
}

// `order` is the result's layout.
Expr transform(Builder& b, Expr x, const winograd::Matrix& matrix, const Dims& order) {
  Dims shape = x.shape;
  shape.pop_back_n(2);
  shape.append(2, length(matrix));
  Expr result = b.allocate(x.dtype(), shape, order);
  transform_into(b, result, std::move(x), matrix);
  return result;
}

// [n, 1, c, h, w], cut into squares, as [points, n, tiles down, tiles across, c].
Expr transform_tiles(Builder& b, Expr x, const winograd::Matrix& matrix, int tile) {
  const int64_t side = length(matrix);
  for (const int dim : {3, 4}) b.window(x, dim, length(matrix[0]), tile, 1);
  Expr result = transform(b, std::move(x), matrix, {0, 3, 4, 5, 6, 1, 2});
  const Dims s = result.shape;
  result.permute(Dims{5, 6, 0, 3, 4, 1, 2});
  b.reshape(result, {side * side, s[0], s[3], s[4], s[2]});
  return result;
}

Expr number(double value) { return Expr::scalar_number(DType::F32, ir::to_word(value)); }

// Winograd's rounding errors are as large as the largest input of a tile, even for an output that
// reads none but small ones. So each tile of `x` gets a flag, which is set if the sum of squares
// that one output reads dwarfs another's, or is not finite. Returns the variable of the flags.
int flag_uneven_tiles(Builder& b, const Expr& x, DimsRef positions, int tile) {
  // Errors of 1e-6 of the largest output then stay near 1e-4 of the smallest.
  constexpr double kMostUneven = 128 * 128;
  constexpr double kHuge = 0x1p126;
  const DType f32 = DType::F32;
  const int64_t images = x.shape[0];
  const int64_t height = x.shape[3] - 2;
  const int64_t width = x.shape[4] - 2;
  Expr read =
      reduce(b, b.compute(Op::Mul, f32, x, x), Op::Add, {images, 1, 1, height + 2, width + 2});
  for (const int dim : {3, 4}) b.window(read, dim, 3, 1, 1);
  read = reduce(b, std::move(read), Op::Add, {images, 1, 1, height, width, 1, 1});
  b.reshape(read, {images, height, width});
  // Not fused, since vectors are best laid along the rows here, and across the tiles below.
  const Expr stored = b.allocate(f32, read.shape, range(0, 3));
  b.store(stored, std::exchange(read, stored), true);
  // The outputs that fill up the last tiles are dropped, whatever their errors.
  const auto is_kept = [&](int dim) {
    const Expr position = Expr::strided(kCounter, DType::I64, {height, width}, {1 - dim, dim});
    Expr end;
    end.add(Instr{.kind = Instr::Literal, .dtype = DType::I64, .word = positions[dim]});
    return b.compute(Op::Lt, DType::Bool, position, end);
  };
  const auto of_tiles = [&](Expr e, Op combine) {
    b.reshape(e, {images, height / tile, tile, width / tile, tile});
    return reduce(b, std::move(e), combine, {images, height / tile, 1, width / tile, 1});
  };
  Expr kept = b.compute(Op::And, DType::Bool, is_kept(0), is_kept(1));
  const Expr least = of_tiles(b.compute(Op::Select, f32, kept, read, number(INFINITY)), Op::Min);
  const Expr bound =
      b.compute(Op::Min, f32, b.compute(Op::Mul, f32, least, number(kMostUneven)), number(kHuge));
  Expr flags = b.compute(Op::Not, DType::Bool,
                         b.compute(Op::Le, DType::Bool, of_tiles(read, Op::Max), bound));
  b.realize(flags);
  return flags.accesses[0].variable;
}

bool is_depthwise(const Dims& filter_shape) {
  return filter_shape[2] == 1 && filter_shape[1] < 4 && filter_shape[0] > 1;
}

// Whether vectors should run along the input's rows, and not across its channels: where a group's
// channels would leave them half empty, or a long signal's would first have to be transposed.
bool runs_along_rows(const Conv& conv, const Expr& x, const Dims& filter_shape, int64_t lanes) {
  constexpr int64_t kFewestVectorsInASignal = 4;
  if (filter_shape[0] == 1 || conv.sliding.strides.back() != 1) return false;
  if (is_depthwise(filter_shape)) {
    return x.rank() == 4 && !has_adjacent_channels(x) &&
           x.shape.back() >= kFewestVectorsInASignal * lanes;
  }
  return !conv.is_filter_grad && 2 * std::max(filter_shape[1], filter_shape[2]) <= lanes &&
         4 * conv.shape.back() >= 3 * lanes && product(spatial(filter_shape)) > 1;
}

// A convolution of `windows` by loops: the taps are unrolled inside a sum over the input channels.
Expr sum_along_rows(Builder& b, const Conv& conv, Expr windows, Expr filter) {
  const Dims filter_shape = filter.shape;
  const Dims ones(length(conv.shape) - 3, 1);
  filter.convert(conv.dtype);
  b.realize(filter);
  b.reshape(filter, joined({filter_shape[0], filter_shape[1], filter_shape[2]}, ones,
                           spatial(filter_shape)));
  Dims shape = windows.shape;
  shape.insert(shape.begin() + 2, 1);
  b.reshape(windows, shape);
  shape = conv.shape;
  shape.insert(shape.begin() + 3, filter_shape[2]);
  Expr y = reduce(b, b.compute(Op::Mul, conv.dtype, std::move(windows), std::move(filter)), Op::Add,
                  joined(shape, ones));
  shape[3] = 1;
  y = reduce(b, std::move(y), Op::Add, joined(shape, ones));
  b.reshape(y, conv.shape);
  return y;
}

Expr padded(Builder& b, const Conv& conv, Expr x, const Dims& needed, bool by_rows, DType dtype) {
  const Dims before = joined({0, 0, 0}, conv.sliding.before);
  std::optional<Expr>& known = conv.input.padded;
  const auto covers = [&](const Dims& shape) {
    return std::ranges::equal(spatial(shape), needed, std::greater_equal());
  };
  if (known && known->dtype() == dtype && covers(known->shape)) return *known;
  Dims shape = x.shape;
  for (int i = 3; i < x.rank(); ++i) shape[i] = std::max(shape[i] + before[i], needed[i - 3]);
  // With few channels, as in an image, any layout does as well.
  const bool moves = by_rows ? has_adjacent_channels(x)
                             : !has_adjacent_channels(x) && x.shape[1] * x.shape[2] >= 8;
  const Dims order = !moves ? Dims() : by_rows ? range(0, x.rank()) : channels_last(x.rank());
  x.convert(dtype);
  if (shape != x.shape) {
    const Expr fill = zero(x.dtype());
    x = pad(b, std::move(x), fill, before, shape, order);
  } else if (moves) {
    b.copy(x, order);
  } else {
    b.realize(x);
  }
  return *(known = std::move(x));
}

// As [n, group, channel, positions..., kernel...].
Expr windows(Builder& b, const Conv& conv, Expr x, DimsRef positions, const Dims& filter_shape,
             DType dtype) {
  const ir::Sliding& sliding = conv.sliding;
  const DimsRef kernel = spatial(filter_shape);
  const bool by_rows = runs_along_rows(conv, x, filter_shape, b.target.lanes());
  Dims needed;
  for (int i = 0; i < length(kernel); ++i) {
    needed.push_back((positions[i] - 1) * sliding.strides[i] +
                     (kernel[i] - 1) * sliding.dilations[i] + 1);
  }
  x = padded(b, conv, std::move(x), needed, by_rows, dtype);
  for (int i = 0; i < length(kernel); ++i) {
    b.window(x, 3 + i, kernel[i], sliding.strides[i], sliding.dilations[i]);
    b.narrow(x, 3 + i, 0, positions[i]);
  }
  return x;
}

void tile_input(Builder& b, const Conv& conv, Expr x, DimsRef positions, int tile) {
  const Dims needed{round_up(positions[0], tile) + 2, round_up(positions[1], tile) + 2};
  ConvInput& known = conv.input;
  if (known.tile == tile && to_dims(positions) == known.positions) return;
  x = padded(b, conv, std::move(x), needed, false, conv.dtype);
  for (int i = 0; i < 2; ++i) b.narrow(x, 3 + i, 0, needed[i]);
  known.tile = tile;
  known.positions = to_dims(positions);
  known.uneven = flag_uneven_tiles(b, x, positions, tile);
  known.tiled = std::move(x);
  known.transformed.reset();
}

Expr transformed(Builder& b, ConvInput& input) {
  if (!input.transformed)
    input.transformed =
        transform_tiles(b, *input.tiled, winograd::input_matrix(input.tile), input.tile);
  return *input.transformed;
}

WinogradChoice choose(Builder& b, const Conv& conv, const Expr& x, const Dims& filter_shape,
                      DimsRef positions, bool constant_filter) {
  const ir::Sliding& sliding = conv.sliding;
  if (x.dtype() != DType::F32 || filter_shape[0] != 1 ||
      to_dims(spatial(filter_shape)) != Dims{3, 3} || sliding.strides != Dims{1, 1} ||
      sliding.dilations != Dims{1, 1}) {
    return {};
  }
  return choose_winograd({x.shape[0], positions[0], positions[1], filter_shape[2], filter_shape[1],
                          constant_filter, conv.is_filter_grad},
                         b.target);
}

// The result is of whole tiles.
Expr winograd_forward(Builder& b, const Conv& conv, Expr filter, WinogradChoice choice) {
  const int tile = choice.tile;
  const int64_t side = tile + 2;
  const int64_t filters = filter.shape[1];
  const int64_t channels = filter.shape[2];
  GemmHints hints{.batch_inside_rows = true};
  if (choice.gemm_transforms) {
    b.realize_whole(filter);
    const Dims strides = filter.dim_strides();
    hints.winograd_tile = tile;
    hints.taps = {strides[3], strides[4]};
    for (const int dim : {3, 4}) b.narrow(filter, dim, 0, 1);
    b.reshape(filter, {filters, channels});
    filter.permute(Dims{1, 0});
    filter.broadcast({side * side, channels, filters});
  } else {
    b.copy(filter, Dims{0, 2, 3, 4, 1});
    filter = transform(b, std::move(filter), winograd::filter_matrix(tile), {0, 3, 4, 2, 1});
    filter.permute(Dims{3, 4, 0, 2, 1});
    b.reshape(filter, {side * side, channels, filters});
  }
  const Dims counts{conv.shape[0], ceil_div(conv.shape[3], tile), ceil_div(conv.shape[4], tile)};
  Expr y =
      b.allocate(DType::F32, joined(counts, Dims{filters, tile, tile}), Dims{0, 1, 4, 2, 5, 3});
  const auto finish = [&](Expr tiles, const Expr& part) {
    Expr sums = multiply(b, std::move(tiles), filter, 1, 1, hints);
    sums.permute(Dims{1, 2, 3, 4, 0});
    b.reshape(sums, {part.shape[0], part.shape[1], part.shape[2], filters, side, side});
    transform_into(b, part, std::move(sums), winograd::output_matrix(tile));
  };
  const int64_t band = winograd_band(choice, product(counts), channels, filters, b.target);
  if (band == product(counts)) {
    finish(transformed(b, conv.input), y);
  } else {
    const int64_t images = std::max<int64_t>(band / (counts[1] * counts[2]), 1);
    const int64_t rows = ceil_div(counts[1], ceil_div(counts[1] * counts[2], band));
    Expr whole = *conv.input.tiled;
    b.realize_whole(whole);
    b.for_slabs(0, counts[0], images, "bands", [&](Builder::Slab some_images) {
      b.for_slabs(0, counts[1], rows, "bands", [&](Builder::Slab some_rows) {
        Expr x = whole;
        Expr part = y;
        for (Expr* e : {&x, &part}) b.narrow(*e, 0, some_images, some_images.size);
        b.narrow(part, 1, some_rows, some_rows.size);
        b.narrow(x, 3, some_rows, some_rows.size * tile + 2, tile);
        finish(transform_tiles(b, std::move(x), winograd::input_matrix(tile), tile), part);
      });
    });
  }
  y.permute(Dims{0, 3, 1, 4, 2, 5});
  b.reshape(y, {counts[0], 1, filters, counts[1] * tile, counts[2] * tile});
  return y;
}

Expr direct_forward(Builder& b, const Conv& conv, Expr x, Expr filter, DimsRef positions) {
  const int rank = length(conv.shape);
  const int dims = rank - 3;
  const Dims filter_shape = filter.shape;
  const bool by_rows = runs_along_rows(conv, x, filter_shape, b.target.lanes());
  const bool in_pairs =
      x.dtype() == DType::BF16 && filter.dtype() == DType::BF16 && filter_shape[2] % 2 == 0 &&
      pays_to_pair({1, x.shape[0] * product(positions), filter_shape[2], filter_shape[1]}, false,
                   true, b.is_weight(filter), b.target);
  x = windows(b, conv, std::move(x), positions, filter_shape, in_pairs ? DType::BF16 : conv.dtype);
  if (is_depthwise(filter_shape)) {
    // Vectors run across the groups, for which the filter is laid out anew.
    filter.convert(conv.dtype);
    b.copy(filter, joined(range(2, rank), Dims{0, 1}));
    b.reshape(filter,
              joined({filter_shape[0], filter_shape[1]}, Dims(dims, 1), spatial(filter_shape)));
    Expr y = reduce(b, b.compute(Op::Mul, conv.dtype, std::move(x), std::move(filter)), Op::Add,
                    joined(conv.shape, Dims(dims, 1)));
    b.reshape(y, conv.shape);
    return y;
  }
  if (by_rows) return sum_along_rows(b, conv, std::move(x), std::move(filter));
  x.permute(joined({1, 0}, range(3, rank + dims), Dims{2}));
  // Output channels that lie in pieces would make a batch of narrow products.
  filter.coalesce();
  if (filter.axes_of(1).size() > 1) b.realize_whole(filter);
  filter.permute(joined({0}, range(3, rank), Dims{2, 1}));
  Expr y = multiply(b, std::move(x), std::move(filter), 1, dims + 1,
                    {.batch_inside_rows = true, .left_is_windows = filter_shape[2] > 1});
  y.permute(joined({1, 0, rank - 1}, range(2, rank - 1)));
  return y;
}

// Each strip of rows is a convolution of its own, so no padded copy of all of the input is made.
Expr forward_in_strips(Builder& b, const Conv& conv, Expr x, const Expr& filter, int64_t strips) {
  Expr y = b.allocate(conv.dtype, conv.shape, channels_last(5));
  const int64_t rows = conv.shape[3];
  const int64_t before = conv.sliding.before[0];
  const int64_t height = round_up(ceil_div(rows, strips), 4);
  x.coalesce();
  if (x.axes_of(3).size() > 1) b.realize_whole(x);
  const auto do_strip = [&](Builder::Slab slab) {
    ConvInput input;
    Conv strip{conv.dtype, ir::with_size(conv.shape, 3, slab.size), conv.sliding, false, input};
    const int64_t padding = strip.sliding.before[0] = std::max<int64_t>(before - slab.start, 0);
    const int64_t first = slab.start - before + padding;
    Expr source = x;
    b.narrow(source, 3, slab, std::min(slab.size + 2 - padding, x.shape[3] - first), 1,
             first - slab.start);
    Expr place = y;
    b.narrow(place, 3, slab, slab.size);
    b.store(std::move(place), forward(b, strip, std::move(source), filter));
  };
  // Those between the first and the last read no padding above or below, and so are alike.
  const int64_t end_of_alike = std::clamp(x.shape[3] - 2 + before, height, rows) / height * height;
  do_strip({0, height});
  b.for_slabs(height, end_of_alike, height, "strips", do_strip);
  for (int64_t row = end_of_alike; row < rows; row += height)
    do_strip({row, std::min(height, rows - row)});
  return y;
}

Expr forward(Builder& b, const Conv& conv, Expr x, Expr filter) {
  const DimsRef positions = spatial(conv.shape);
  const bool constant = b.is_weight(filter) && filter.is_whole();
  const WinogradChoice choice = choose(b, conv, x, filter.shape, positions, constant);
  const int tile = choice.tile;
  if (tile == 0) return direct_forward(b, conv, std::move(x), std::move(filter), positions);
  // Strips cost a copy of the result, so they are for inputs that are a burden on memory.
  constexpr int64_t kStripBytes = 16 << 20;
  constexpr int64_t kFewestRowsInAStrip = 32;
  const int64_t strips =
      std::min(x.points() * size_of(DType::F32) / kStripBytes, positions[0] / kFewestRowsInAStrip);
  if (constant && strips >= 4 && conv.sliding.before[0] <= 1 && positions[0] <= x.shape[3])
    return forward_in_strips(b, conv, std::move(x), filter, strips);
  tile_input(b, conv, x, positions, tile);
  const Dims whole_tiles{round_up(positions[0], tile), round_up(positions[1], tile)};
  Expr y = b.either(
      conv.input.uneven, [&] { return winograd_forward(b, conv, filter, choice); },
      [&] { return direct_forward(b, conv, x, filter, whole_tiles); });
  b.slice(y, ir::Box::whole(conv.shape));
  return y;
}

Expr winograd_filter_grad(Builder& b, Expr tiles, Expr grad, int tile) {
  const int64_t side = tile + 2;
  const Dims shape{1, grad.shape[2], tiles.shape[4], side, side};
  const Dims whole{grad.shape[0], 1, grad.shape[2], round_up(grad.shape[3], tile),
                   round_up(grad.shape[4], tile)};
  if (whole != grad.shape || !has_adjacent_channels(grad)) {
    grad = pad(b, std::move(grad), zero(DType::F32), Dims(5, 0), whole, channels_last(5));
  }
  grad = transform_tiles(b, std::move(grad), winograd::transposed(winograd::output_matrix(tile)),
                         tile);
  tiles.permute(Dims{0, 4, 1, 2, 3});
  Expr sums = multiply(b, std::move(tiles), std::move(grad), 1, 3, {.batch_inside_rows = true});
  sums.permute(Dims{2, 1, 0});
  b.reshape(sums, shape);
  return transform(b, std::move(sums), winograd::transposed(winograd::filter_matrix(tile)),
                   {0, 2, 3, 4, 1});
}

Expr direct_filter_grad(Builder& b, const Conv& conv, Expr x, Expr grad) {
  const int rank = length(conv.shape);
  const int dims = rank - 3;
  const Dims grad_shape = grad.shape;
  x = windows(b, conv, std::move(x), spatial(grad_shape), conv.shape, conv.dtype);
  if (is_depthwise(conv.shape)) {
    grad.convert(conv.dtype);
    b.reshape(grad, joined(grad_shape, Dims(dims, 1)));
    Expr terms = b.compute(Op::Mul, conv.dtype, std::move(x), std::move(grad));
    terms.windowed = false;
    Expr sums =
        reduce(b, std::move(terms), Op::Add,
               joined({1, conv.shape[0], conv.shape[1]}, Dims(dims, 1), spatial(conv.shape)));
    b.reshape(sums, conv.shape);
    return sums;
  }
  // With the channels innermost among the rows, a tile's rows share their cache lines.
  x.permute(joined({1}, range(rank, rank + dims), Dims{2, 0}, range(3, rank)));
  grad.permute(joined({1, 0}, range(3, rank), Dims{2}));
  Expr sums = multiply(b, std::move(x), std::move(grad), 1, dims + 1);
  sums.permute(joined({0, rank - 1, rank - 2}, range(1, rank - 2)));
  return sums;
}

}  // namespace

Expr convolve(Builder& b, const ir::Node& node, Expr x, Expr other, ConvInput& input) {
  const Conv conv{node.dtype, node.shape, ir::Sliding::of(node), node.op == Op::ConvFilterGrad,
                  input};
  if (!conv.is_filter_grad) return forward(b, conv, std::move(x), std::move(other));
  const Dims positions = to_dims(spatial(other.shape));
  const int tile = choose(b, conv, x, conv.shape, positions, false).tile;
  if (tile == 0) return direct_filter_grad(b, conv, std::move(x), std::move(other));
  tile_input(b, conv, x, positions, tile);
  return b.either(
      conv.input.uneven,
      [&] { return winograd_filter_grad(b, transformed(b, conv.input), other, tile); },
      [&] { return direct_filter_grad(b, conv, x, other); });
}

}  // namespace lazuli::loops
