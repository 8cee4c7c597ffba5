#include "attention/support.h"

namespace vllm_rocm {
namespace {

// Far above the scores, the kernel's tanh would lose them to cancellation.
constexpr double kMaxSoftcap = 1000.0;

// The kernels hold a stride in 32 bits, in units of 8 elements.
constexpr int64_t kMaxCacheStride = (int64_t{1} << 35) - 1;

// Both ops take the same caches. `name` is the argument whose dtype they must match.
UnsupportedReason cache_unsupported(std::string_view name, DType dtype, const CacheLayout& cache) {
  if (auto reason = dtype_reason(name, dtype, {DType::kF16, DType::kBf16})) {
    return reason;
  }
  if (auto reason = dtype_reason("k_cache", cache.dtype, {dtype, DType::kE4m3fn, DType::kE4m3fnuz})) {
    return reason;
  }
  if (std::max(cache.blocks, cache.block_size) > kMaxExtent) {
    return concat("the caches have ", cache.blocks, " blocks of ", cache.block_size, "; expected up to 2^30 of each");
  }
  return alignment_reason("a cache", cache.alignment, 1);
}

UnsupportedReason rope_sizes_unsupported(std::string_view name, const RopeProblem& p) {
  if (auto reason = cache_unsupported(name, p.dtype, p.cache)) {
    return reason;
  }
  if (auto reason = dtype_reason("k_cache", p.cache.dtype, {p.dtype})) {
    return reason;
  }
  if (p.heads > kMaxGridYZ || std::max(p.tokens, p.cache.blocks * p.cache.block_size) > kMaxExtent) {
    return concat("there are ", p.heads, " heads, ", p.tokens, " tokens and ", p.cache.blocks * p.cache.block_size,
                  " slots; expected up to ", kMaxGridYZ, ", 2^30 and 2^30");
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
  if (auto reason = cache_unsupported("q", p.dtype, p.cache)) {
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
  if (p.gated && p.tokens > p.sequences) {
    return concat("q has ", p.tokens, " tokens of ", p.sequences, " sequences; a gate takes one token of each");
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

UnsupportedReason rope_unsupported(const RopeProblem& p) {
  if (p.cache.head % 2 || p.cache.head > kRopeMaxHead) {
    return concat("the head size is ", p.cache.head, "; expected an even one up to ", kRopeMaxHead);
  }
  return rope_sizes_unsupported("qkv", p);
}

UnsupportedReason latent_rope_unsupported(const RopeProblem& p) {
  if (p.cache.value_head < 1 || p.cache.value_head > kMaxValueHead) {
    return concat("the latent has ", p.cache.value_head, " elements; expected 1 to ", kMaxValueHead);
  }
  return rope_sizes_unsupported("kv", p);
}

}  // namespace vllm_rocm
