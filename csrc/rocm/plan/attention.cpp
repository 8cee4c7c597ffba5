#include "plan/attention.h"

namespace vllm_rocm {
namespace {

// Up to this many rows, as in speculative decoding, a sequence gains more from sliced keys than from a tall tile.
constexpr int kMostDecodeRows = 64;
constexpr int kMostSlices = kMergeMostLanes * kMergeDepth;

int threads_of(const AttentionTile& tile, const Arch& arch) { return tile.shape.waves() * arch.wave; }

// Enough workgroups to keep 64 KiB in flight on every unit, all resident at once. A slice costs a round trip of partial
// results, so it gets at least two tiles.
int slices_for(const Arch& arch, const AttentionTile& tile, int head, int64_t blocks, int64_t keys) {
  const int per_unit = std::min(64 * kKiB / (4 * tile.keys * head), arch.lds_bytes / tile.footprint.bytes);
  const int64_t fills = int64_t{arch.compute_units} * per_unit / blocks;
  return static_cast<int>(std::clamp<int64_t>(std::min(fills, keys / (2 * tile.keys)), 1, kMostSlices));
}

}  // namespace

std::vector<AttentionTile> attention_ladder(const Arch& arch, int head, bool decode) {
  if (std::find(std::begin(kHeadSizes), std::end(kHeadSizes), head) == std::end(kHeadSizes)) {
    throw std::invalid_argument(text("the head size is ", head, "; attention takes 64, 128 or 256"));
  }
  const AttentionShape shape = attention_shape(arch.matrix, arch.wave, head, decode);
  std::vector<AttentionTile> ladder;
  for (const int keys : kKeyTiles) {
    if (!attention_tile_exists(arch.matrix, arch.wave, head, decode, keys)) continue;
    for (int buffers = shape.may_double ? 2 : 1; buffers > 0; --buffers) {
      ladder.push_back({shape, keys, buffers, attention_footprint(shape, head, keys, buffers)});
    }
  }
  return ladder;
}

AttentionTile fit_attention(const Arch& arch, int head, bool decode, int64_t lds_limit) {
  const std::vector<AttentionTile> ladder = attention_ladder(arch, head, decode);
  for (const AttentionTile& tile : ladder) {
    if (tile.footprint.bytes <= lds_limit) return tile;
  }
  std::string steps;
  for (const AttentionTile& tile : ladder) {
    steps += text("; ", tile.keys, " keys with ", tile.k_buffers == 2 ? "two K buffers" : "one K buffer", " need ",
                  tile.footprint.bytes);
  }
  throw std::invalid_argument(text("attention at head size ", head, " on ", arch.id, " needs at least ",
                                   ladder.back().footprint.bytes, " bytes of LDS, and the cap is ", lds_limit, steps));
}

AttentionPlan plan_attention(const Arch& arch, const AttentionProblem& p, int64_t lds_limit) {
  const int group = p.q_heads / p.kv_heads;
  const AttentionTile decode = fit_attention(arch, p.head, true, arch.lds_bytes);
  // More tokens than the bound allows for are padding, or the bound is wrong. Launching prefill too is right either
  // way.
  const bool bounded = p.tokens <= p.sequences * p.most_queries;
  const bool all_short = bounded && (p.most_queries == 1 || p.most_queries * group <= kMostDecodeRows);
  const bool all_long = !all_short && p.tokens == p.sequences * p.most_queries;

  AttentionPlan plan{};
  plan.short_queries = all_short  ? static_cast<int>(p.most_queries)
                       : all_long ? 0
                                  : std::max(1, decode.shape.rows() / group);
  if (!all_short) {
    const AttentionTile tile = fit_attention(arch, p.head, false, lds_limit);
    // Each sequence wastes at most one tile, however the tokens are spread.
    const int64_t tiles = p.tokens * group / tile.shape.rows() + p.sequences;
    plan.prefill = {tile, {tiles * p.kv_heads, 1, threads_of(tile, arch), tile.footprint.bytes}};
  }
  if (!all_long) {
    plan.short_tiles = static_cast<int>(ceil_div(int64_t{plan.short_queries} * group, decode.shape.rows()));
    const int64_t blocks = int64_t{p.sequences} * plan.short_tiles * p.kv_heads;
    const int slices = slices_for(arch, decode, p.head, blocks, p.most_keys);
    plan.decode = {decode, {blocks, slices, threads_of(decode, arch), decode.footprint.bytes}};
    if (slices > 1) {
      const int64_t rows = int64_t{p.sequences} * plan.short_queries * p.q_heads;
      plan.merge_team_log2 = ceil_log2(ceil_div(slices, kMergeDepth));
      plan.merge = {ceil_div(rows * p.head / 8, kMergeThreads >> plan.merge_team_log2), 1, kMergeThreads, 0};
      plan.partial_floats = rows * partial_slots(slices, plan.merge_team_log2) * (p.head + 2);
    }
  }
  return plan;
}

std::string attention_kernel_name(bool decode, DType dtype, bool fp8_cache, int head, int keys) {
  return template_name(decode ? "decode_attention" : "prefill_attention", dtype, fp8_cache ? "fp8" : name_of(dtype),
                       head, keys);
}

std::vector<KernelDemand> attention_demands(const Arch& arch) {
  std::vector<KernelDemand> demands{{"merge_attention", kMergeThreads, 0}};
  for (const DType dtype : {DType::kF16, DType::kBf16}) {
    for (const bool fp8_cache : {false, true}) {
      for (const int width : {1, 8}) {
        demands.push_back({template_name("write_cache", dtype, fp8_cache ? "fp8" : name_of(dtype), width),
                           plan_write_cache(1).threads, 0});
      }
      for (const int head : kHeadSizes) {
        const auto add = [&](bool decode, const AttentionTile& tile) {
          demands.push_back({attention_kernel_name(decode, dtype, fp8_cache, head, tile.keys), threads_of(tile, arch),
                             tile.footprint.bytes});
        };
        add(true, fit_attention(arch, head, true, arch.lds_bytes));
        for (const AttentionTile& tile : attention_ladder(arch, head, false)) {
          if (tile.footprint.bytes <= arch.lds_bytes) add(false, tile);
        }
      }
    }
  }
  return demands;
}

}  // namespace vllm_rocm
