"""The layers of random networks. Each takes the network and the shape of `x`, its input.

It returns an expression, or statements that make `y`, or None if it does not suit that shape.
"""

import math

import torch

# Keeps eager's convolution in fp64, the slowest of the runs, to tens of milliseconds.
MAX_PRODUCTS = 60_000_000
LAYERS = []


def layer(weight):
    """Adds a layer, which is drawn in proportion to `weight`."""
    return lambda function: LAYERS.extend([function] * weight) or function


@layer(9)
def convolution(n, shape):
    dims, channels = len(shape) - 2, shape[1]
    groups = n.pick(1, 1, 1, channels, n.divisor(channels))
    filters = n.pick(n.channels(), channels) if groups == 1 else groups * n.pick(1, 1, 2, 3, 4, 9)
    usual = n.chance(0.35)

    def each(plain, *options):
        return [plain if usual else n.pick(*options) for _ in range(dims)]

    kernel, stride = each(3, 1, 1, 2, 3, 3, 4, 5, 7, 9), each(1, 1, 1, 1, 2, 2, 3, 4)
    dilation, padding = each(1, 1, 1, 1, 2, 3), each(n.pick(1, 1, 0, 2), 0, 0, 1, 1, 2, 4)
    products = math.prod(shape) * filters // groups * math.prod(kernel)
    if products > MAX_PRODUCTS // (1 if n.dtype != torch.bfloat16 else 6):
        return None
    bias, scale = n.maybe(filters), (channels // groups * math.prod(kernel)) ** -0.5
    if n.chance(0.2):
        weight = n.weights(channels, filters // groups, *kernel, scale=scale)
        extra = [n.between(0, max(pair) - 1) for pair in zip(stride, dilation, strict=True)]
        return (
            f"F.conv_transpose{dims}d(x, {weight}, {bias}, {stride}, {padding}, {extra}, "
            f"{groups}, {dilation})"
        )
    weight = n.weights(filters, channels // groups, *kernel)
    if stride == [1] * dims and n.chance(0.15):
        padding = "'same'"
    return f"F.conv{dims}d(x, {weight}, {bias}, {stride}, {padding}, {dilation}, {groups})"


@layer(1)
def wide_convolution(n, shape):
    """Its Winograd transform is too large to be made whole."""
    if len(shape) != 4 or not 36 <= shape[0] * shape[2] * shape[3] <= 250:
        return None
    channels, filters = n.pick(144, 160, 192), n.between(153, 200)
    wide = f"F.conv2d(x, {n.weights(channels, shape[1], 1, 1)})"
    return f"F.conv2d({wide}, {n.weights(filters, channels, 3, 3)}, padding=1)"


@layer(1)
def paired_convolution(n, shape):
    """In bf16, it has enough positions and channels to multiply pairs."""
    if len(shape) != 4 or not 64 <= shape[0] * shape[2] * shape[3] <= 600:
        return None
    channels, filters, side = n.between(16, 40), n.between(32, 70), n.pick(1, 2, 3)
    wide = f"F.conv2d(x, {n.weights(channels, shape[1], 1, 1)})"
    return f"F.conv2d({wide}, {n.weights(filters, channels, side, side)}, padding=1)"


@layer(3)
def inverted_residual(n, shape):
    """It passes on arrays that are larger than any outside it, and so may run in bands."""
    wide = n.pick(2, 4, 6) * shape[1]
    if len(shape) != 4 or math.prod(shape) * wide > MAX_PRODUCTS // 4:
        return None
    gate = n.pick("", " * y.mean([2, 3], keepdim=True).sigmoid()")
    return (
        f"y = F.conv2d(x, {n.weights(wide, shape[1], 1, 1)}, {n.maybe(wide)}); "
        f"y = F.conv2d(y.tanh(), {n.weights(wide, 1, 3, 3)}, padding=1, groups={wide}); "
        f"y = x + F.conv2d(y{gate}, {n.weights(shape[1], wide, 1, 1)})"
    )


@layer(2)
def window_between_neighbours(n, shape):
    """Its lines are long and its weights small, so it may run a line at a time."""
    sizes = [n.between(1, 2), n.between(2, 8), n.between(20, 50), n.between(26, 60)]
    wide, side, step = n.between(4, 30), n.pick(2, 3, 3, 5), n.pick(1, 1, 2, 3)
    copies, padding = math.prod(sizes) // math.prod(shape) + 1, n.between(0, side // 2)
    window = n.pick(
        f"F.conv2d(y, {n.weights(wide, 1, side, side)}, None, {step}, {padding}, 1, {wide})",
        f"F.max_pool2d(y, {side}, {step}, {padding})",
    )
    return (
        f"y = x.flatten().repeat({copies})[:{math.prod(sizes)}].view({sizes}); "
        f"y = F.conv2d(y, {n.weights(wide, sizes[1], 1, 1)}, {n.maybe(wide)}).relu(); "
        f"y = F.conv2d({window}, {n.weights(n.between(2, 20), wide, 1, 1)})"
    )


@layer(1)
def loose_product(n, shape):
    """Large enough for 16-bit integers, which it allows the whole network."""
    if n.dtype != torch.float32:
        return None
    rows, columns, depth = (
        n.between(256, 400),
        n.between(256, 400),
        n.between(128, n.pick(200, 1700)),
    )
    copies, n.precision = rows * depth // math.prod(shape) + 1, "high"
    left = f"x.flatten().repeat({copies})[:{rows * depth}].view(1, {rows}, {depth})"
    # Equal rows would all cross a later kink together, which the judge's noise never does.
    left += f" * {n.weights(rows, depth, scale=1)}"
    return f"F.linear({left}, {n.weights(columns, depth)}, {n.maybe(columns)})"


@layer(1)
def experts(n, shape):
    """Its rows go to groups of any size, and every second group is empty."""
    rows, count = math.prod(shape[:-1]), n.pick(1, 2, 5)
    if n.dtype == torch.float64 or rows * shape[-1] > MAX_PRODUCTS // 100:
        return None
    depth, width = shape[-1] + -shape[-1] % 8, 8 * n.between(1, 10)
    ends = sorted([*(n.between(0, rows) for _ in range(count - 1)), rows] * 2)
    ends = n.inputs.declare("i", f"torch.tensor({ends}, dtype=torch.int32)")
    stored = n.pick((depth, width), (width, depth))
    matrices = f"{n.weights(2 * count, *stored)}{'' if stored[0] == depth else '.mT'}"
    # The slice gives its gradient the strides that eager insists on.
    return (
        f"y = F.pad(x, (0, {depth - shape[-1]})).reshape({rows}, {depth}).contiguous(); "
        f"y = grouped_mm(y, {matrices}, {ends})[:, 1:].unflatten(0, {shape[:-1]})"
    )


@layer(1)
def projections_of_few_rows(n, shape):
    """They share their left operand, and each is worth a second thread."""
    rows, depth = n.between(1, 4), min(math.prod(shape) // 4, 300)
    if depth < 100:
        return None
    first, second, third = (f"F.linear(y, {n.weights(n.between(300, 400), depth)})" for _ in "qkv")
    return (
        f"y = x.flatten()[:{rows * depth}].view({rows}, {depth}); y = {first}, {second}, {third}; "
        "y = (y[0][:, :8, None, None] * y[1][:, None, -9:, None]) + y[2][:, None, None, ::20]"
    )


@layer(1)
def rows_in_a_loop(n, shape):
    dim = n.between(0, len(shape) - 1)
    places = [n.between(0, shape[dim] - 1) for _ in range(n.between(3, 7))]
    return f"torch.stack([x.select({dim}, i) * 0.5 for i in {places}], {dim})"


@layer(1)
def recurrent(n, shape):
    """Along the second dimension."""
    cell, gates = n.pick(("lstm", 4), ("lstm", 4), ("gru", 3), ("rnn_tanh", 1))
    units, ways, width = n.between(1, 70), n.pick(1, 2), math.prod(shape[2:])
    if shape[1] > 64 or width > 512:
        return None
    sizes = [(gates * units, width), (gates * units, units)] + [(gates * units,)] * n.pick(0, 2)
    weights = ", ".join(n.weights(*size) for size in sizes * ways)
    states = [n.weights(ways, shape[0], units, scale=1) for _ in range(1 + (cell == "lstm"))]
    first = f"[{', '.join(states)}]" if cell == "lstm" else states[0]
    options = f"{len(sizes) == 4}, 1, 0.0, True, {ways == 2}, True"
    return f"torch.{cell}(x.flatten(2), {first}, [{weights}], {options})[0]"


@layer(2)
def pad(n, shape):
    mode = n.pick("constant", "reflect", "replicate", "circular")
    return f"F.pad(x, {[n.between(-1, 4) for _ in shape[2:] * 2]}, '{mode}')"


@layer(3)
def pool(n, shape):
    dims = len(shape) - 2
    kernel, stride = ([n.between(1, most) for _ in range(dims)] for most in (n.pick(3, 5, 9), 3))
    padding, bins = [n.between(0, k // 2) for k in kernel], [n.between(1, 9) for _ in kernel]
    options = f"{kernel}, {stride}, {padding}, ceil_mode={n.chance(0.4)}"
    return n.pick(
        f"F.max_pool{dims}d(x, {options}, dilation={n.pick(1, 1, 2)})",
        f"F.avg_pool{dims}d(x, {options}, count_include_pad={n.chance(0.5)})",
        f"F.adaptive_{n.pick('avg', 'avg', 'max')}_pool{dims}d(x, {bins})",
    )


@layer(2)
def resample(n, shape):
    dims = len(shape) - 2
    smooth = [["linear"], ["bilinear", "bicubic"], ["trilinear"]][dims - 1]
    mode = n.pick("nearest", "nearest-exact", "area", *smooth, *smooth)
    sizes, scale = [n.between(1, 2 * s) for s in shape[2:]], n.pick(2, 0.5, 1.5, 3, 1.01, 1.3, 2.1)
    size = n.pick(f"size={sizes}", f"scale_factor={scale}")
    corners = n.chance(0.5) if mode in smooth else None
    return f"F.interpolate(x, {size}, mode='{mode}', align_corners={corners})"


@layer(4)
def normalize(n, shape):
    channels, tail = shape[1], shape[-n.pick(1, 1, 2) :]
    affine = f"{n.weights(channels, scale=1)}, {n.maybe(channels)}"
    statistics = f"{n.statistic(channels)}, {n.statistic(channels)}"
    # With a size of 1, eager's batch and instance norm can misread a channels-last gradient.
    straightened = ".flatten().view_as(x)" if 1 in shape else ""
    # So can its backward an input of one sample, unless the batch has its usual stride.
    x = "torch.cat([x, x])[:1]" if shape[0] == 1 else "x"
    return n.pick(
        f"F.batch_norm({x}, {statistics}, {affine}, False){straightened}",
        f"F.batch_norm({x}, None, None, {affine}, True, eps=0.01){straightened}",
        f"F.group_norm(x, {n.divisor(channels)}, {affine}, 0.01)",
        f"F.instance_norm({x}, None, None, {affine}, eps=0.01){straightened}",
        f"F.layer_norm(x, {tail}, {n.maybe(*tail)}, {n.maybe(*tail)}, 0.01)",
        f"F.rms_norm(x, {tail}, {n.maybe(*tail)}, 0.01)",
        f"x.{n.pick('softmax', 'log_softmax')}({n.between(0, len(shape) - 1)})",
    )


@layer(4)
def activate(n, shape):
    return n.pick(
        "F.relu(x)",
        "F.gelu(x)",
        "F.silu(x)",
        "x.tanh()",
        "x.sigmoid()",
        "F.softplus(x)",
        "x.sin()",
        "F.hardswish(x)",
        "F.elu(x)",
        "F.relu6(x)",
        "x.clamp(-1, 0.5)",
        "F.glu(x, 1)",
        "F.mish(x)",
        "F.silu(x + 1, inplace=True)",
        f"F.prelu(x, {n.weights(shape[1], scale=1)})",
    )


@layer(4)
def combine(n, shape):
    a, b = n.operand(shape), n.operand(shape)
    mask = n.mask(n.broadcastable(shape), 0.5)
    return n.pick(
        f"x + {a}",
        f"{a} + x",
        f"x * {a}.sigmoid()",
        f"torch.addcmul({a}, x, {b})",
        f"torch.where({mask}, x, {a})",
        f"x.masked_fill({mask}, 0.5)",
        f"x * ({mask}.flip(-1) ^ {mask})",
    )


@layer(3)
def concatenate(n, shape):
    dim = n.pick(1, 1, n.between(0, len(shape) - 1))
    parts = ["x", n.operand(shape), f"x.narrow({dim}, 0, {n.between(0, shape[dim])}).tanh()"]
    n.random.shuffle(parts)
    return n.pick(
        f"torch.cat([{', '.join(parts)}], {dim})",
        f"torch.cat(x.chunk({n.between(2, 4)}, {dim})[::-1], {dim})",
        f"torch.stack([x, {n.operand(shape)}], {dim + 1}).flatten({dim}, {dim + 1})",
    )


@layer(5)
def rearrange(n, shape):
    rank = len(shape)
    dim, other = n.between(0, rank - 1), n.between(0, rank - 1)
    size = shape[dim]
    split = f"x.unflatten({dim}, ({n.divisor(size)}, -1))"
    return n.pick(
        f"x.transpose({dim}, {other})",
        f"x{n.part(shape)[0]}",
        f"x.flip({dim})",
        "x.contiguous()",
        "x.movedim(1, -1).contiguous().movedim(-1, 1)",
        f"x.roll({n.between(-5, 5)}, {dim})",
        f"{split}.transpose({dim}, {dim + 1}).flatten({dim}, {dim + 1})",
        split,
        "x.flatten(2)",
        f"x.reshape({n.random.sample(shape, rank)})",
        f"x.repeat_interleave(2, {dim})",
        f"x.repeat({[1 + (d == dim) for d in range(rank)]})",
        "F.pixel_shuffle(x, 2)",
        f"x.unfold({dim}, {n.between(1, min(size, 5))}, {n.between(1, 3)})",
        f"F.unfold(x, {n.between(1, 3)}, padding=1, stride={n.between(1, 3)})",
        f"x.tril({n.between(-2, 2)})",
    )


@layer(4)
def multiply(n, shape):
    features = n.channels()
    if math.prod(shape) * max(features, shape[-2], shape[-1]) > MAX_PRODUCTS:
        return None
    right = n.weights(*n.broadcastable(shape[:-2]), shape[-1], n.between(1, 20), scale=0.2)
    return n.pick(
        f"F.linear(x, {n.weights(features, shape[-1])}, {n.maybe(features)})",
        f"F.linear(x.movedim(1, -1), {n.weights(features, shape[1])}).movedim(-1, 1)",
        f"x @ {right}",
        f"x @ {n.operand(shape)}.mT / {shape[-1]}",
        f"x.mT @ x / {shape[-2]}",
        f"torch.einsum('nc...,nd...->ncd', x, {n.operand(shape)}) / {math.prod(shape[2:])}",
    )


@layer(1)
def multiply_tiny_matrices(n, shape):
    rows, depth = n.divisor(shape[1]), n.divisor(shape[-1])
    if max(rows, depth) > 8:
        return None
    weight = n.weights(math.prod(shape) // (rows * depth), depth, depth, scale=depth**-0.5)
    return f"(x.reshape(-1, {rows}, {depth}) @ {weight}).reshape({list(shape)})"


@layer(1)
def multiply_by_picked(n, shape):
    """Each row by a matrix of its own, as in a mixture of experts; or a few rows by a deep one."""
    rows, depth, features = math.prod(shape[:-1]), shape[-1], n.channels()
    whole = math.prod(shape[1:])
    if max(rows * depth, whole) * features > MAX_PRODUCTS // 20:
        return None
    count = n.between(1, 6)
    picked = f"{n.weights(count, features, depth)}[{n.indices(count, *shape[:-1])}]"
    few = n.between(1, 13)
    return n.pick(
        f"({picked} @ x[..., None]).squeeze(-1)",
        f"(x.unsqueeze(-2) @ {picked}.mT).squeeze(-2)",
        f"F.linear(x.flatten(1)[{n.indices(shape[0], few)}], {n.weights(features, whole)})[None]",
    )


@layer(2)
def integer_product(n, shape):
    """Rounding an input would magnify any earlier difference, so `x` only joins the epilogue."""
    rows, depth, columns = math.prod(shape[:-1]), n.between(1, n.pick(40, 700)), shape[-1]
    if n.dtype == torch.float64 or rows * depth > 1_000_000:
        return None

    def signed(*sizes):
        return n.inputs.declare("i", f"(indices({sizes}, 255, {n.seed()}) - 127).char()")

    bits, size = n.pick(8, 4), 8 * n.between(1, 17)
    words = n.inputs.declare("i", f"random_words({columns}, {depth}, {bits}, {size}, {n.seed()})")
    left, right = signed(rows, depth), signed(columns, depth)
    product = n.pick(
        f"torch.ops.lazuli.quantized_linear({left}.float(), {words}, {bits}) / 64",
        f"torch._int_mm({left} // 4, {right}.t()) / 1024",
        f"{left}.float() @ {right}.t().float() / 4096",
    )
    return f"x + ({product} / {depth**0.5:.2f}).to(x.dtype).view({shape})"


@layer(2)
def integer_convolution(n, shape):
    """As above, its input is its own."""
    dims, outputs = len(shape) - 2, shape[1]
    groups = n.pick(1, 1, outputs, n.divisor(outputs))
    inputs = groups * n.pick(1, n.between(1, 40), 16 * n.between(1, 4))
    kernel, stride, padding = ([n.between(k, k + 2) for _ in range(dims)] for k in (1, 1, 0))
    sliding = zip(shape[2:], kernel, stride, padding, strict=True)
    sizes = [shape[0], inputs, *((size - 1) * s + k - 2 * p for size, k, s, p in sliding)]
    products = math.prod(shape) * inputs // groups * math.prod(kernel)
    if (
        n.dtype == torch.float64
        or min(sizes) < 1
        or max(products, 30 * math.prod(sizes)) > MAX_PRODUCTS
    ):
        return None
    block = n.pick(1, 2, 4 if inputs // groups % 16 == 0 else 2)
    source = f"random_filter({inputs}, {outputs}, {groups}, {kernel}, {block}, {n.seed()})"
    words, numbers = (n.inputs.declare("i", f"{source}[{i}]") for i in range(2))
    left = n.inputs.declare("i", f"indices({sizes}, 400, {n.seed()}) - 200")
    options = f"{stride}, {padding}, {[1] * dims}, {groups}, {2 * n.between(0, 127)}, {block}"
    operands = f"{left}.float(), {words}, {numbers}"
    result = f"torch.ops.lazuli.quantized_convolution({operands}, {options})"
    if n.chance(0.5):
        result = f"F.batch_norm({result}, *[{n.statistic(outputs)}.float()] * 4).relu()"
    return f"x + {result}.to(x.dtype)"


@layer(3)
def attention(n, shape):
    batch, channels, length = shape[0], shape[1], math.prod(shape[2:])
    heads = n.divisor(channels)
    shared, keys = n.pick(heads, n.divisor(heads)), n.pick(length, n.between(1, length))
    if batch * length * keys * max(channels, 16 * heads) > MAX_PRODUCTS // 2:
        return None
    sizes = [*n.broadcastable([batch, heads, length]), keys]
    mask = n.pick("None", "is_causal=True", n.weights(*sizes, scale=1), n.mask(sizes, 0.7))
    layout = n.pick("", ".contiguous()", ".contiguous()")
    return (
        f"y = x.reshape({batch}, {heads}, -1, {length}).mT{layout}; "
        f"y = F.scaled_dot_product_attention(y.tanh(), y[:, :{shared}, :{keys}], "
        f"y[:, -{shared}:, -{keys}:], {mask}, enable_gqa=True).mT.reshape({shape})"
    )


@layer(2)
def few_queries(n, shape):
    """As in decoding: the operator of PyTorch, or ours, with slots and ranges."""
    heads, shared, queries = n.between(1, 7), n.between(1, 3), n.between(1, 8)
    width, rows = n.between(1, n.pick(20, 140)), n.between(16, n.pick(70, 600))
    if math.prod(shape) < 2 * heads * shared * queries * width:
        return None
    query = f"x.flatten()[:{2 * heads * shared * queries * width}].view(2, -1, {queries}, {width})"
    key, value = (n.weights(2, shared, rows, width, scale=1) for _ in "kv")
    keys = n.pick(rows, n.between(1, 2 * rows))
    bias = n.pick("None", f"{n.weights(*n.broadcastable([2, 1, queries]), keys, scale=1)}.detach()")
    if keys == rows and n.chance(0.6):
        operands = f"{query}.tanh(), {key}, {value}, {bias}"
        return f"F.scaled_dot_product_attention({operands}, enable_gqa=True)"

    def integers(bound, *sizes):
        return n.inputs.declare("i", f"indices({list(sizes)}, {bound}, {n.seed()}).int()")

    slots = "None" if keys == rows else integers(rows, n.pick(1, 2), keys)
    first = integers(keys // 2 + 1, *n.broadcastable([2, queries]))
    end = f"{keys} - {integers(keys // 2 + 1, 2, 1)}"
    operands = ", ".join(f"{x}.detach()" for x in (f"{query}.tanh()", key, value))
    return (
        f"torch.ops.lazuli.paged_attention({operands}, {slots}, {first}, {end}, {bias}) + x.mean()"
    )


@layer(1)
def streamed_weights(n, shape):
    """Few rows by a large weight: floats that 16 bits hold, or codes that are looked up in."""
    rows, depth, columns = n.between(1, 4), n.between(8, 700), n.between(100, 2000)
    if math.prod(shape) < rows * depth:
        return None
    if n.dtype != torch.float64 and n.chance(0.4):
        size = n.pick(32, 64, 8 * n.between(1, 17))
        words = n.inputs.declare("i", f"random_words({columns}, {depth}, 8, {size}, {n.seed()})")
        left = n.inputs.declare("i", f"indices({[rows, depth]}, 255, {n.seed()}) - 127")
        product = f"torch.ops.lazuli.quantized_linear({left}.float(), {words}, 8) / {64 * depth}"
        row = f"F.embedding({left}[0, :1] * 0, {words}.flatten(1))[0, :1] % 2"
        return f"({product} + {row}).to(x.dtype)[None] + x.mean()"
    source = f"normal({[columns, depth]}, {n.seed()}, {depth**-0.5:.5f})"
    weight = n.inputs.declare("w", f"{source}.{n.pick('bfloat16', 'half')}().float()")
    return f"F.linear(x.flatten()[:{rows * depth}].view(1, {rows}, {depth}), {weight})"


@layer(3)
def long_attention(n, shape):
    """Long enough for flash attention: as the operator, or spelled out."""
    batch, channels, length = shape[0], shape[1], math.prod(shape[2:])
    heads, queries = n.divisor(channels), n.between(32, 200)
    if length < 128 or batch * length * queries * max(channels, 16 * heads) > MAX_PRODUCTS // 2:
        return None
    start = n.between(0, length - 32)
    queries = min(queries, length - start)
    sizes = [*n.broadcastable([batch, heads, queries]), length]
    key = f"torch.arange({length}, device=x.device)"
    band = f"(({key} - {key}[:{queries}, None]).abs() < {n.between(1, length)})"
    mask, bias = n.pick(n.mask(sizes, 0.7), band), f"{n.weights(*sizes, scale=1)}.detach()"
    scores = f"(y[0] @ y[1].mT / {math.sqrt(channels // heads):.3f}{n.pick('', ' + ' + bias)})"
    scores += n.pick("", f".masked_fill(~{mask}, -30)", f".masked_fill(~{band}, -torch.inf)")
    kept = n.pick("", f" * {n.mask(sizes, 0.9)}")
    option = n.pick("None", "is_causal=True", mask, bias)
    attended = n.pick(
        f"F.scaled_dot_product_attention(*y, {option})", f"(({scores}.softmax(-1){kept}) @ y[2])"
    )
    return (
        f"y = x.reshape({batch}, {heads}, -1, {length}).mT.contiguous(); "
        f"y = y[:, :, {start}:{start + queries}].tanh(), y, y.flip(2); "
        f"y = {attended}.mT.reshape({batch}, {channels}, {queries})"
    )


@layer(3)
def reduce(n, shape):
    dims = n.random.sample(range(len(shape)), n.between(1, len(shape)))
    total = n.pick("x.mean", "x.amax", "x.logsumexp", "x.square().mean") + f"({dims}, keepdim=True)"
    spread = n.pick("x.std", "x.var") + f"({dims}, keepdim=True, correction=0)"
    length = f"torch.linalg.vector_norm(x, 2, {dims}, keepdim=True)"
    return n.pick(
        spread,
        length,
        total,
        f"x - {total}",
        f"x * {total}.tanh()",
        f"x.cumsum({dims[0]}) / {shape[dims[0]]}",
        f"x / (x.var({dims}, keepdim=True, correction=0) + 1)",
    )


@layer(3)
def gather(n, shape):
    dim, count = n.between(0, len(shape) - 1), n.between(1, 40)
    size, wanted = shape[dim], [*shape[:dim], count, *shape[dim + 1 :]]
    return n.pick(
        f"x.index_select({dim}, {n.indices(size, count)})",
        f"x.gather({dim}, {n.indices(size, *wanted)})",
        f"x[:, {n.indices(shape[1], count)}, {n.indices(shape[2], 3, count)}]",
        f"x + F.embedding({n.indices(count, *shape[:-1])}, {n.weights(count, shape[-1])})",
        f"x + F.embedding({n.indices(count, *shape[:-1])}, {n.weights(shape[-1], count)}.T)",
    )


@layer(2)
def scatter(n, shape):
    dim, count = n.between(0, len(shape) - 1), n.between(1, 40)
    base = n.operand([*shape[:dim], count, *shape[dim + 1 :]])
    source = n.pick("x", "x", n.operand(shape))
    how = n.pick("sum", "mean", "amax")
    return n.pick(
        f"{base}.index_add({dim}, {n.indices(count, shape[dim])}, {source})",
        f"{base}.scatter_add({dim}, {n.indices(count, *shape)}, {source})",
        f"{base}.scatter_reduce({dim}, {n.indices(count, *shape)}, {source}, '{how}')",
        f"x.index_put(({n.indices(shape[0], 3)},), {n.operand([3, *shape[1:]])}, True)",
        f"x.index_fill({dim}, {n.indices(shape[dim], 2)}, 0.25)",
    )


@layer(4)
def update_view(n, shape):
    lines = ["y = " + n.pick("x.clone()", "x * 1.5", "torch.zeros_like(x)")]
    for _ in range(n.between(1, 3)):
        part, sizes = n.part(shape)
        dim = n.between(0, len(shape) - 1)
        lines.append(
            n.pick(
                f"y{part} += x{part}",
                f"y{part} = {n.operand(sizes)}",
                f"y{part}.mul_(0.5)",
                f"y{part} = y{part}.flip({dim})",
                f"y.select({dim}, -1).zero_()",
                f"y{part}.sub_(y.mean())",
                "y.diagonal(0, -1, -2).add_(1)",
                f"y.mT.add_(x.mT.cumsum({dim}), alpha=0.125)",
            )
        )
    return "; ".join(lines)
