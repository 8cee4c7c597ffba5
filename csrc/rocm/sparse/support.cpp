#include "sparse/support.h"

namespace vllm_rocm {
namespace {

UnsupportedReason queries_unsupported(int64_t queries) {
  if (queries >= kMaxExtent) {
    return concat("there are ", queries, " queries; expected fewer than 2^30");
  }
  return std::nullopt;
}

UnsupportedReason block_size_unsupported(int64_t block_size) {
  constexpr int kMaxBlockSize = 1024;
  if (block_size < 1 || block_size > kMaxBlockSize) {
    return concat("block_size is ", block_size, "; expected 1 to ", kMaxBlockSize);
  }
  return std::nullopt;
}

UnsupportedReason heads_unsupported(DType dtype, int64_t heads, int64_t head) {
  if (heads < 1 || heads > kMaxIndexHeads || head < 1 || head % 8 || head > kMaxIndexHead) {
    return concat("q has ", heads, " heads of ", head, "; expected 1 to ", kMaxIndexHeads,
                  " heads, of a multiple of 8 up to ", kMaxIndexHead);
  }
  return dtype_reason("q", dtype, {DType::kF16, DType::kBf16});
}

}  // namespace

int64_t most_seen_tokens(int64_t blocks, int64_t block_size, std::optional<int64_t> table_width, int64_t bound) {
  // Larger sizes are refused anyway, and their product could overflow.
  const int64_t held = (std::min(blocks, kMaxExtent) + 1) * std::clamp<int64_t>(block_size, 1, kMaxExtent) - 1;
  return std::min({held, table_width.value_or(held), bound > 0 ? bound : held});
}

UnsupportedReason indexer_unsupported(const IndexerProblem& p) {
  if (auto reason = heads_unsupported(p.dtype, p.heads, p.head)) {
    return reason;
  }
  if (auto reason = block_size_unsupported(p.block_size)) {
    return reason;
  }
  return queries_unsupported(p.tokens);
}

UnsupportedReason prepare_unsupported(const PrepareProblem& p) {
  if (p.kv_heads < 1 || p.kv_heads > p.heads) {
    return concat("k has ", p.kv_heads, " heads; expected 1 to q's ", p.heads);
  }
  if (auto reason = heads_unsupported(p.index.dtype, p.heads, p.head)) {
    return reason;
  }
  return indexer_unsupported(p.index);
}

UnsupportedReason top_unsupported(const TopProblem& p) {
  if (auto reason = block_size_unsupported(p.block_size)) {
    return reason;
  }
  if ((p.list_width + 1) % p.block_size || p.chosen_blocks() < 1 || p.chosen_blocks() > kMaxChosenBlocks) {
    return concat("lists has rows of ", p.list_width, "; expected 1 to ", kMaxChosenBlocks, " blocks of ", p.block_size,
                  ", and ", p.block_size - 1, " more");
  }
  if (p.blocks() > kMaxRanked || p.most_tokens > kMaxExtent) {
    return concat("a query may see ", p.most_tokens, " tokens in ", p.blocks(), " blocks; expected up to 2^30 in 2^24");
  }
  return queries_unsupported(p.queries);
}

UnsupportedReason selection_unsupported(const SelectionProblem& p) {
  if (auto reason = heads_unsupported(p.dtype, p.heads, p.head)) {
    return reason;
  }
  if (auto reason = dtype_reason("keys", p.key_dtype, {p.dtype})) {
    return reason;
  }
  if (auto reason = alignment_reason("keys", p.key_alignment, 16)) {
    return reason;
  }
  return top_unsupported(p.top);
}

UnsupportedReason list_slots_unsupported(int64_t queries, int64_t width) {
  if (width > kMaxRanked) {
    return concat("indices has rows of ", width, "; expected up to 2^24");
  }
  return queries_unsupported(queries);
}

}  // namespace vllm_rocm
