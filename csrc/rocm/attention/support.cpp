#include "attention/support.h"

namespace vllm_rocm {
namespace {

// Far above the scores, the kernel's tanh would lose them to cancellation.
constexpr double kMaxSoftcap = 1000.0;

// Each decode workgroup prepares its tokens one after another, which suits a step and not a prompt.
constexpr int kMaxRopeQueries = 16;

// The kernels hold a stride in 32 bits, in units of 8 elements.
constexpr int64_t kMaxCacheStride = (int64_t{1} << 35) - 1;

// Both ops take the same caches. `name` is the argument whose dtype they must match.
UnsupportedReason cache_unsupported(std::string_view name, DType dtype, const CacheLayout& cache,
                                    bool rotates = false) {
  if (auto reason = dtype_reason(name, dtype, {DType::kF16, DType::kBf16})) {
    return reason;
  }
  if (auto reason = rotates ? dtype_reason("k_cache", cache.dtype, {dtype, DType::kInt8})
                            : dtype_reason("k_cache", cache.dtype, {dtype, DType::kE4m3fn, DType::kE4m3fnuz})) {
    return reason;
  }
  if (cache.dtype == DType::kInt8 && cache.block_size != 1) {
    return concat("an int8 cache has blocks of ", cache.block_size, " tokens; expected 1");
  }
  if (std::max(cache.blocks, cache.block_size) > kMaxExtent) {
    return concat("the caches have ", cache.blocks, " blocks of ", cache.block_size, "; expected up to 2^30 of each");
  }
  return alignment_reason("a cache", cache.alignment, 1);
}

UnsupportedReason rope_cache_unsupported(const CacheLayout& cache) {
  if (cache.blocks * cache.block_size > kMaxExtent) {
    return concat("the cache has ", cache.blocks * cache.block_size, " slots; expected up to 2^30");
  }
  return std::nullopt;
}

}  // namespace

UnsupportedReason head_size_unsupported(int64_t head, int64_t value_head) {
  if (head < 1 || head % 8 || head > kMaxHead) {
    return concat("the head size is ", head, "; expected a multiple of 8 up to ", kMaxHead);
  }
  if (const int64_t most = std::min<int64_t>(head, kMaxValueHead);
      value_head < 1 || value_head % 8 || value_head > most) {
    return concat("the values' head size is ", value_head, "; expected a multiple of 8 up to ", most);
  }
  return std::nullopt;
}

UnsupportedReason attention_unsupported(const AttentionProblem& p) {
  if (auto reason = cache_unsupported("q", p.dtype, p.cache, p.preparer != Preparer::kCaller)) {
    return reason;
  }
  if (auto reason = head_size_unsupported(p.cache.head, p.cache.value_head)) {
    return reason;
  }
  if (auto reason = alignment_reason("a cache", p.cache.alignment, 8 * size_of(p.cache.dtype))) {
    return reason;
  }
  if (p.cache.max_stride > kMaxCacheStride) {
    return concat("a cache has a stride of ", p.cache.max_stride, "; expected strides below 2^35");
  }
  // Decode may round each sequence up to 64 queries.
  if (std::max(p.tokens, p.sequences * 64) > kMaxExtent / 2 / p.q_heads) {
    return concat("q has ", p.tokens, " tokens of ", p.q_heads, " heads in ", p.sequences,
                  " sequences; expected up to 2^29 rows");
  }
  if (!(p.softcap >= 0.0 && p.softcap <= kMaxSoftcap)) {
    return concat("softcap is ", p.softcap, "; expected up to ", kMaxSoftcap, ", or 0 for none");
  }
  return std::nullopt;
}

UnsupportedReason write_cache_unsupported(const WriteCacheProblem& p) {
  if (auto reason = cache_unsupported("k", p.dtype, p.cache)) {
    return reason;
  }
  if (p.cache.kv_heads * p.cache.head > kMaxExtent || p.tokens > kMaxBlocks) {
    return concat("k has ", p.tokens, " tokens of ", p.cache.kv_heads * p.cache.head,
                  " elements; expected up to 2^31 of up to 2^30");
  }
  return std::nullopt;
}

UnsupportedReason rope_attention_unsupported(const AttentionProblem& p) {
  if (auto reason = attention_unsupported(p)) {
    return reason;
  }
  const int most = p.cache.dtype == DType::kInt8 ? kRopeMaxHead : kMaxValueHead;
  if (p.cache.head > most || p.cache.value_head != p.cache.head) {
    return concat("the heads of k and v have ", p.cache.head, " and ", p.cache.value_head,
                  " elements; expected one size up to ", most);
  }
  const bool is_a_step = p.tokens == p.sequences * p.max_queries && p.max_queries <= kMaxRopeQueries;
  if (p.preparer == Preparer::kDecode && !is_a_step) {
    return concat("q has ", p.tokens, " tokens of ", p.sequences,
                  " sequences; expected the same number of each, up to ", kMaxRopeQueries);
  }
  return p.list_width ? rope_attention_unsupported(with_lists_as_tables(p)) : rope_cache_unsupported(p.cache);
}

AttentionProblem with_lists(AttentionProblem p, int64_t width) {
  p.list_width = width < p.table_blocks ? std::optional(width) : std::nullopt;
  return p;
}

AttentionProblem with_lists_as_tables(AttentionProblem p) {
  // A token's list may hold the keys of the tokens before it, which other workgroups would still be storing.
  p.preparer = p.max_queries == 1 ? p.preparer : Preparer::kOwnLaunch;
  p.sequences = p.tokens;
  p.max_queries = 1;
  p.table_blocks = *p.list_width;
  p.list_width = std::nullopt;
  return p;
}

UnsupportedReason latent_rope_unsupported(const RopeProblem& p) {
  if (p.cache.value_head < 1 || p.cache.value_head > kMaxValueHead) {
    return concat("the latent has ", p.cache.value_head, " elements; expected 1 to ", kMaxValueHead);
  }
  if (auto reason = cache_unsupported("kv", p.dtype, p.cache)) {
    return reason;
  }
  if (p.heads > kMaxGridYZ || p.tokens > kMaxExtent) {
    return concat("there are ", p.heads, " heads and ", p.tokens, " tokens; expected up to ", kMaxGridYZ, " and 2^30");
  }
  if (auto reason = dtype_reason("cache", p.cache.dtype, {p.dtype})) {
    return reason;
  }
  return rope_cache_unsupported(p.cache);
}

}  // namespace vllm_rocm
