// Joins the slices of the decoded rows. A team of neighbouring lanes shares out the slices of eight dimensions of a
// row.
#pragma once

#include "kernels/attention_work.h"
#include "kernels/elements.h"
#include "platform/wave.h"

namespace vllm_rocm {

struct merge_attention {
  using Args = AttentionArgs;
  static constexpr int kMaxThreads = kMergeThreads;
  static constexpr bool kUsesMatrix = false;

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    const int team = 1 << args.merge_team_log2, member = thread_index() & (team - 1);
    const uint32_t element =
        8 * (block.index * (kMergeThreads >> args.merge_team_log2) + (thread_index() >> args.merge_team_log2));
    const uint32_t dimension = element & (args.head - 1), wanted_row = element >> args.head_log2;
    const uint32_t row = smaller(wanted_row, args.short_rows - 1), slot = args.q_heads.into(row);
    const int head = row - slot * args.q_heads.value, sequence = args.short_queries.into(slot);
    const int query = slot - sequence * args.short_queries.value;
    const Queries queries = Queries::of(args, sequence);

    // The partials of a row that is not decode's were never written. They are read all the same, and dropped, so that
    // these loads need not wait for the one above.
    const Partials partials = Partials::of(args, row);
    Float2 statistics[kMergeDepth];
    Elements<float, 8> sums[kMergeDepth] = {};
    UNROLL
    for (int d = 0; d < kMergeDepth; ++d) {
      const int slice = member + d * team;
      statistics[d] = {kMinusInfinity, 0.0f};
      if (slice >= args.slices) continue;
      statistics[d] = bit_cast<Float2>(load<Words<2>>(partials.statistics + 2 * slice));
      sums[d] = Elements<float, 8>::read(reinterpret_cast<const char*>(partials.sums),
                                         Partials::sum_index(args, slice, dimension));
    }

    float most = kMinusInfinity, denominator = 0.0f, total[8] = {};
    UNROLL
    for (const Float2& one : statistics) most = maximum(most, one.low);
    most = max_over_lanes<G, kMergeMostLanes>(most, team);
    UNROLL
    for (int d = 0; d < kMergeDepth; ++d) {
      const float weight = statistics[d].low == kMinusInfinity ? 0.0f : power_of_two(statistics[d].low - most);
      denominator += weight * statistics[d].high;
      UNROLL
      for (int i = 0; i < 8; ++i) total[i] += weight * sums[d][i];
    }
    denominator = sum_over_lanes<G, kMergeMostLanes>(denominator, team);
    UNROLL
    for (float& sum : total) sum = sum_over_lanes<G, kMergeMostLanes>(sum, team);
    if (member > 0 || wanted_row != row || query >= queries.count || !queries.are_short(args)) return;

    const float factor = output_factor(args, head, most, denominator);
    char* out = args.out.data + (queries.first_token + query) * args.out.token_stride + head * args.out.head_stride;
    UNROLL
    for (int i = 0; i < 8; i += 2) {
      const float a = total[i] * factor, b = total[i + 1] * factor;
      store(out + 2 * (dimension + i), args.dtype == DType::kF16 ? narrow_pair<f16>(a, b) : narrow_pair<bf16>(a, b));
    }
  }
};

}  // namespace vllm_rocm
