#include "sparse/plan.h"

namespace vllm_rocm {
namespace {

constexpr int64_t kMaxScores = kMaxRanked;  // At once, which is 64 MiB.
constexpr int kMaxScoreQueryBytes = 40 * kKiB;

int threads_for(int64_t entries, int least, int most) {
  return static_cast<int>(std::clamp<int64_t>(int64_t{1} << ceil_log2(ceil_div(entries, kListBatch)), least, most));
}

int top_lds_bytes(int64_t chosen_blocks) { return static_cast<int>(sizeof(RadixState) + 4 * chosen_blocks); }

int query_pitch(const Arch& arch, const SelectionProblem& p) {
  return score_query_pitch(arch, static_cast<int>(p.heads), index_width(p.head));
}

// A tile takes its sequences one after another, so it is no taller than the average sequence.
int tile_queries_for(const Arch& arch, const SelectionProblem& p, int64_t sequences) {
  const int64_t fit = kMaxScoreQueryBytes / query_pitch(arch, p);
  const int64_t average = p.top.queries / std::max<int64_t>(sequences, 1);
  return static_cast<int>(std::clamp<int64_t>(std::min(average, fit), 1, kScoreMaxQueries));
}

std::string scores_name(DType dtype, int width) { return template_name("score_blocks", dtype, width); }

// The splits take turns with the keys. There are enough to fill the card several times, since late queries see more.
PlannedLaunch plan_scores(const Arch& arch, const SelectionProblem& p, int queries, int tile_queries) {
  constexpr int kWorkgroupsPerCu = 16;
  const int64_t tiles = ceil_div(queries, tile_queries);
  const int64_t key_tiles = ceil_div(p.top.blocks(), kScoreWaves * score_wave_keys(arch, index_width(p.head)));
  const int64_t splits = std::min(key_tiles, ceil_div(kWorkgroupsPerCu * arch.compute_units, tiles));
  const int lds_bytes = kScoreQueriesOffset + tile_queries * query_pitch(arch, p);
  return {{tiles, static_cast<int>(splits), kScoreWaves * arch.wave, lds_bytes},
          scores_name(p.dtype, index_width(p.head)),
          concat("queries=", tile_queries)};
}

}  // namespace

PlannedLaunch plan_indexer(const Arch& arch, const IndexerProblem& p) {
  return {{p.tokens, static_cast<int>(p.heads) + 1, arch.wave, 0}, concat("index_tokens<", index_width(p.head), ">")};
}

PlannedLaunch plan_prepare(const Arch& arch, const PrepareProblem& p) {
  return {{p.index.tokens, static_cast<int>(p.heads + p.kv_heads + p.index.heads) + 1, arch.wave, 0}, "prepare_sparse"};
}

// A few queries wait for one workgroup each, so that is as large as its row can use.
PlannedLaunch plan_top(const Arch& arch, const TopProblem& p) {
  constexpr int kLeastThreads = 256;
  const bool fills_the_card = p.queries * kLeastThreads >= int64_t{arch.compute_units} * kListMaxThreads;
  const int threads =
      threads_for(std::max(p.blocks(), p.list_width), kLeastThreads, fills_the_card ? kLeastThreads : kListMaxThreads);
  return {{p.queries, 1, threads, p.blocks() > p.chosen_blocks() ? top_lds_bytes(p.chosen_blocks()) : 0}, "top_tokens"};
}

SelectionChunk plan_selection(const Arch& arch, const SelectionProblem& p, int64_t sequences, int64_t first) {
  TopProblem top = p.top;
  top.queries -= first;
  if (top.blocks() <= top.chosen_blocks()) {
    return {static_cast<int>(top.queries), 0, std::nullopt, plan_top(arch, top)};
  }
  top.queries = std::min(top.queries, kMaxScores / top.blocks());
  const int queries = static_cast<int>(top.queries);
  const int tile_queries = tile_queries_for(arch, p, sequences);
  return {queries, tile_queries, plan_scores(arch, p, queries, tile_queries), plan_top(arch, top)};
}

PlannedLaunch plan_list_slots(int64_t queries, int64_t width) {
  return {{queries, 1, threads_for(width, 64, kListMaxThreads), 4 * kListMaxWaves}, "list_slots"};
}

std::vector<KernelDemand> sparse_demands(const Arch& arch) {
  std::vector<KernelDemand> demands{{"top_tokens", kListMaxThreads, top_lds_bytes(kMaxChosenBlocks)},
                                    plan_list_slots(1, kMaxRanked).demand(),
                                    plan_prepare(arch, {{DType::kF16, 1, 1, 8, 1}, 1, 1, 8}).demand()};
  for (const int width : kIndexWidths) {
    demands.push_back(plan_indexer(arch, {DType::kF16, 1, 1, width, 1}).demand());
    for (const DType dtype : {DType::kF16, DType::kBf16}) {
      demands.push_back(
          {scores_name(dtype, width), kScoreWaves * arch.wave, kScoreQueriesOffset + kMaxScoreQueryBytes});
    }
  }
  return demands;
}

}  // namespace vllm_rocm
