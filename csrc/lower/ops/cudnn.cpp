// Attention as cuDNN's fused kernels, through the custom calls that XLA has for them.
#include <charconv>

#include "base/text.h"
#include "ir/custom_call.h"
#include "lower/helpers.h"

namespace lazuli::lower {
namespace {

// Operands lie as [batch, position, head, feature], which is how projections make them.
Dims heads_inside() { return {0, 2, 1, 3}; }

bool suits_cudnn(const Signature& call) {
  // Ampere takes no more.
  constexpr int64_t kMostFeatures = 128;
  const trace::Layout& query = call["query"].layout;
  const Dims& key = call["key"].layout.sizes;
  const int64_t queries = query.sizes[2], keys = key[2], features = query.sizes[3];
  if (!c10::isReducedFloatingType(query.dtype) || query.numel() == 0 || queries < 2 || keys < 2 ||
      features % 8 != 0 || features > kMostFeatures || key != call["value"].layout.sizes ||
      key[0] != query.sizes[0])
    return false;
  const Argument& mask = call["attn_mask"];
  if (call["is_causal"].ints[0] != 0) return queries == keys && !mask.present();
  return !mask.present() || (mask.layout.dtype == query.dtype && queries % 2 == 0 && keys % 2 == 0);
}

std::string shortest_text(double number) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.begin(), text.end(), number).ptr};
}

// XLA's CudnnfMHABackendConfig, as JSON.
std::string descriptor(Call& c, double scale, bool backward) {
  const Dims& query = c.sizes("query");
  const auto matmul = [](const char* name, int left, int right, int left_heads) {
    return str(R"(")", name, R"(_dot_dimension_numbers": {"lhs_contracting_dimensions": [")", left,
               R"("], "rhs_contracting_dimensions": [")", right,
               R"("], "lhs_batch_dimensions": ["0", ")", left_heads,
               R"("], "rhs_batch_dimensions": ["0", "2"]}, )");
  };
  const std::string matmuls =
      backward ? matmul("bmm1_grad_gemm1", 2, 1, 1) + matmul("bmm1_grad_gemm2", 3, 1, 1) +
                     matmul("bmm2_grad_gemm1", 2, 1, 1) + matmul("bmm2_grad_gemm2", 3, 3, 2)
               : matmul("bmm1", 3, 3, 2) + matmul("bmm2", 3, 1, 1);
  return str(
      R"({"operation_queue_id": "0", "cudnn_fmha_backend_config": {"algorithm": {"algo_id": "0", )"
      R"("math_type": "TENSOR_OP_MATH", "tuning_knobs": {"17": "1", "24": "0"}, )"
      R"("is_cudnn_frontend": true, "workspace_size": "0"}, "fmha_scale": )",
      shortest_text(scale), R"(, "intermediate_tensor_shape": {"element_type": ")",
      c.signature["query"].layout.dtype == c10::kHalf ? "F16" : "BF16", R"(", "dimensions": [")",
      join(Dims{query[0], query[1], query[2], c.sizes("key")[2]}, R"(", ")"),
      R"("], "tuple_shapes": [], "layout": {"dim_level_types": [], "dim_unique": [], )"
      R"("dim_ordered": [], "minor_to_major": ["3", "2", "1", "0"], "tiles": [], )"
      R"("element_size_in_bits": "0", "memory_space": "0", )"
      R"("index_primitive_type": "PRIMITIVE_TYPE_INVALID", )"
      R"("pointer_primitive_type": "PRIMITIVE_TYPE_INVALID", )"
      R"("dynamic_shape_metadata_prefix_bytes": "0"}, )"
      R"("is_dynamic_dimension": [false, false, false, false]}, "is_flash_attention": true, )"
      R"("mask_type": ")",
      c.flag("is_causal") ? "CAUSAL" : "NO_MASK", R"(", )", matmuls,
      R"("dropout_rate": 0, "seed": 42, "sliding_window_length": 0, "max_seg_per_batch": 1, )"
      R"("is_paged_attention": false}})");
}

class FusedAttention {
 public:
  explicit FusedAttention(Call& call) : c(call) {
    if (!c.has("attn_mask")) return;
    Value mask = c.stored("attn_mask");
    if (mask.node().op == Op::Broadcast) mask = Value(c.graph, mask.node().operands[0]);
    mask = widen(reshape(mask, joined(Dims(4 - mask.rank(), 1), mask.shape())));
    // Eager gives zeros to a query that may see nothing. cuDNN's softmax goes wrong on scores below
    // the ones that JAX masks with.
    is_masked_out_ = eq(reduce(mask, Op::Max, {3}), -kInfinity);
    const DType type = c.stored("query").dtype();
    mask = where(is_masked_out_, 0, maximum(mask, type == DType::F16 ? -0x1p15 : -0x1p41));
    bias_ = broadcast(mask.to(type),
                      {mask.size(0), mask.size(1), c.sizes("query")[2], c.sizes("key")[2]});
  }

  Values forward() {
    Values operands{by_position("query"), by_position("key"), by_position("value")};
    if (bias_) operands.push_back(bias_);
    const Dims& sizes = c.sizes("query");
    Values results =
        call(operands, {like("query"), {DType::F32, pick(sizes, range(0, 3)), range(0, 3)}}, false);
    results[0] = without_the_masked_out(results[0]);
    return results;
  }

  Values backward() {
    const Value grad = permute(without_the_masked_out(c.stored("grad_out")), heads_inside());
    Values operands{by_position("query"), by_position("key"), by_position("value"),
                    c.stored("logsumexp"), grad};
    if (bias_) operands.push_back(bias_);
    operands.push_back(by_position("out"));
    return call(operands, {like("query"), like("key"), like("value")}, true);
  }

 private:
  Value by_position(Name name) { return permute(c.stored(name), heads_inside()); }
  ir::CustomCall::Result like(Name name) {
    return {c.stored(name).dtype(), c.sizes(name), heads_inside()};
  }
  [[nodiscard]] Value without_the_masked_out(Value x) const {
    return bias_ ? where(is_masked_out_, 0, x) : x;
  }

  Values call(const Values& operands, const std::vector<ir::CustomCall::Result>& types,
              bool backward) {
    const double scale =
        c.has("scale") ? c.fixed("scale") : 1 / std::sqrt(static_cast<double>(c.sizes("query")[3]));
    const auto kernel = std::make_shared<ir::CustomCall>();
    kernel->target =
        str("__cudnn$fmha", bias_ ? "ScaleBias" : "", "Softmax", backward ? "Backward" : "");
    kernel->descriptor = descriptor(c, scale, backward);
    kernel->results = types;
    kernel->results.push_back({DType::U8, {0}, {0}});  // XLA sizes the workspace.
    const Value called = extern_call(c.graph, kernel, operands, length(kernel->results));
    Values results;
    for (const ir::CustomCall::Result& type : types)
      results.push_back(result(called, length(results), type.dtype, type.shape));
    return results;
  }

  Call& c;
  Value bias_, is_masked_out_;
};

// The descriptor holds the scale, so one that keeps changing would keep compiling.
bool has_unsuitable_scale(Call& c) {
  const double scale = c.has("scale") ? c.steady("scale").value_or(0) : 1;
  return !(scale > 0 && std::isfinite(scale));
}

}  // namespace

void add_cudnn(Registry& r) {
  r.add({"_scaled_dot_product_flash_attention_for_cpu"},
        [](Call& c) { return FusedAttention(c).forward(); })
      .when(suits_cudnn)
      .unless(has_unsuitable_scale);
  r.add({"_scaled_dot_product_flash_attention_for_cpu_backward"},
        [](Call& c) { return FusedAttention(c).backward(); })
      .when(suits_cudnn)
      .unless(has_unsuitable_scale);
}

}  // namespace lazuli::lower
