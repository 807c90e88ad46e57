// The table of facts. Each family stands in it once; a name that ends in * is a prefix, and gives
// way to whole names.
#include "trace/facts.h"

#include <string>
#include <unordered_map>
#include <vector>

#include "base/error.h"

namespace lazuli::trace {
namespace {

struct Row {
  uint32_t facts;
  std::vector<std::string_view> families;
};

// clang-format off
const std::vector<Row>& rows() {
  static const std::vector<Row> table{
    // Sorting, FFT and LAPACK.
    {kLibrary | kAnySizes, {"sort", "median", "nanmedian"}},
    {kLibrary | kAnyButDim, {"topk"}},
    {kLibrary | kNeedsCpu, {"mode", "linalg_lstsq"}},
    {kLibrary, {"kthvalue", "_fft_*", "linalg_*", "_linalg_*", "cholesky*", "_cholesky*", "geqrf",
                "ormqr", "triangular_solve", "lu_unpack"}},
    {0, {"linalg_cross"}},
    // It is never probed: some releases hand LAPACK pivots of 0 unchecked, which corrupts the heap.
    {kLibrary | kShapeFromData, {"linalg_ldl_solve"}},
    {kNeedsCpu, {"_grouped_mm"}},
    // oneDNN's fused LSTM, which tracing picks on CPU tensors. Generated code is hardly faster.
    {kLibrary, {"mkldnn_rnn_layer"}},

    {kShapeFromData, {"histogram", "_histogramdd_bin_edges", "_histogramdd_from_bin_cts",
                      "_histogramdd_from_bin_tensors", "range"}},
    {kShapeFromData, {"_unique"}},  // Some releases lack its tag.
    {kShapeFromData | kNeedsCpu | kHostSizes, {"_pack_padded_sequence"}},
    {kNeedsCpu, {"_grid_sampler_2d_cpu_fallback", "_grid_sampler_2d_cpu_fallback_backward",
                 "mkldnn_convolution", "_nnpack_spatial_convolution"}},

    // Making and filling.
    {kOverwrites, {"bernoulli", "cauchy", "exponential", "geometric", "log_normal", "normal",
                   "random", "uniform"}},
    {kOverwrites | kAnySizes, {"zero", "fill"}},
    {kOverwrites | kAnySizes | kSamePoints, {"copy"}},
    {kAnySizes | kClones, {"clone"}},
    {kAnySizes, {"full", "full_like", "new_full"}},
    {kRecordedInParts, {"arange", "linspace", "select_backward", "slice_backward",
                        "diagonal_backward", "select_scatter", "slice_scatter", "diagonal_scatter",
                        "as_strided_scatter"}},

    // Elementwise, but not tagged so.
    {kAnySizes, {"masked_fill", "gelu", "gelu_backward", "hardtanh", "hardtanh_backward",
                 "hardswish", "hardswish_backward", "hardsigmoid_backward", "leaky_relu",
                 "leaky_relu_backward", "elu_backward", "softplus_backward", "mish_backward",
                 "threshold_backward", "log_sigmoid_forward", "log_sigmoid_backward",
                 "_prelu_kernel", "_prelu_kernel_backward", "floor_divide"}},
    {kAnySizes | kDiagonalIsNumber, {"tril", "triu"}},

    // Rearranging and indexing.
    {kJoinsAlongDim, {"cat", "stack"}},
    {kAnyButDim, {"roll", "glu", "glu_backward"}},
    {kAnySizes | kShapeFromMask, {"index"}},
    {kAnySizes | kLooksUp, {"embedding"}},
    {kAnySizes, {"flip", "embedding_dense_backward", "index_select", "index_add",
                 "index_copy", "index_fill", "index_put", "_index_put_impl", "gather", "scatter",
                 "scatter_add", "scatter_reduce"}},

    // Reductions and losses.
    {kAnySizes, {"sum", "nansum", "prod", "mean", "amax", "amin", "aminmax", "max", "min", "argmax",
                 "argmin", "any", "all", "var", "std", "var_mean", "std_mean", "logsumexp",
                 "linalg_vector_norm", "cumsum", "cumprod", "nll_loss_forward", "nll_loss_backward",
                 "nll_loss2d_forward", "nll_loss2d_backward", "mse_loss*", "smooth_l1_loss*",
                 "huber_loss*", "binary_cross_entropy*"}},

    // Layers.
    {kAnySizes | kMultiplies, {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "_int_mm"}},
    {kAnySizes | kSoftmax, {"_softmax", "_safe_softmax"}},
    {kAnySizes, {"dot", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data",
                 "native_layer_norm", "native_layer_norm_backward", "native_batch_norm_backward"}},
    {kAnySizes | kUpdatesStatistics, {"native_batch_norm", "batch_norm_update_stats"}},
    {kAnyPositions, {"native_group_norm", "native_group_norm_backward"}},
    // In 16 bits, its kernel's offsets overflow on a large image.
    {kAnySizes, {"grid_sampler_2d", "grid_sampler_2d_backward"}},
    {kHasMeta | kMultiplies, {"quantized_linear", "paged_attention"}},
    {kHasMeta | kConvolves | kMultiplies, {"quantized_convolution"}},
    {kHasMeta | kShards, {"shard"}},
    {kHasMeta, {"all_reduce"}},
    {kAnyButDim | kMultiplies, {"_recurrence", "_recurrence_backward"}},
    {kConvolves | kMultiplies, {"convolution", "convolution_backward"}},
    {kAnyPlanes, {"max_pool2d_with_indices*", "max_pool3d_with_indices*", "avg_pool*",
                  "_adaptive_avg_pool*", "adaptive_max_pool*", "upsample_*", "_upsample_*",
                  "reflection_pad*", "replication_pad*", "constant_pad_nd"}},
    {kNeverDraws | kAnySizes | kMultiplies, {"_scaled_dot_product_flash_attention_for_cpu",
                                             "_scaled_dot_product_flash_attention_for_cpu_backward"}},
    {kNeverDraws, {"_scaled_dot_product*"}},

    {kAnySizes, {"_fused_adam", "_fused_adamw", "_fused_sgd",
                 "_amp_foreach_non_finite_check_and_unscale"}},
  };
  return table;
}
// clang-format on

struct Index {
  std::unordered_map<std::string_view, uint32_t> by_name;
  std::vector<std::pair<std::string_view, uint32_t>> by_prefix;

  Index() {
    for (const auto& [facts, families] : rows()) {
      for (const std::string_view name : families) {
        LAZULI_ASSERT(by_name.emplace(name, facts).second);
        if (name.ends_with('*')) by_prefix.emplace_back(name.substr(0, name.size() - 1), facts);
      }
    }
  }
};

}  // namespace

uint32_t facts_of(std::string_view family) {
  static const Index& index = *new Index;
  if (const auto found = index.by_name.find(family); found != index.by_name.end()) {
    return found->second;
  }
  for (const auto& [prefix, facts] : index.by_prefix) {
    if (family.starts_with(prefix)) return facts;
  }
  return 0;
}

}  // namespace lazuli::trace
