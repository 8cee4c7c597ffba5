// Joins the splits of the rows of decode or of prefill, in a launch of its own. A group of neighbouring lanes divides
// the splits of eight dimensions of a row between them.
#pragma once

#include "attention/scheduler.h"
#include "platform/elements.h"
#include "platform/wave.h"

namespace vllm_rocm {

struct merge_attention {
  using Args = AttentionArgs;
  static constexpr int kMaxThreads = kMergeThreads;
  static constexpr bool kUsesMatrix = false;
  static constexpr bool kSpendsRegisters = true;

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    const int lanes = 1 << args.merge_lanes_log2;
    const int lane = thread_index() & (lanes - 1);
    const uint32_t element =
        8 * (block.index * (kMergeThreads >> args.merge_lanes_log2) + (thread_index() >> args.merge_lanes_log2));
    const uint32_t dimension = element & (args.value_width - 1);
    const uint32_t unclamped_row = element >> args.value_width_log2;
    const uint32_t row = min_of(unclamped_row, args.split_rows - 1);
    const uint32_t slot = args.q_heads.divide(row);
    const int head = row - slot * args.q_heads.value;
    const auto start_of = [&](int s) INLINE_LAMBDA { return Queries::start(args, s); };
    const int sequence = args.is_prefill ? Queries::last_up_to(args, slot, start_of) : args.decode_queries.divide(slot);
    const Queries queries = Queries::of_decoded(args, sequence);
    const int query = slot - (args.is_prefill ? queries.first_token : sequence * args.decode_queries.value);

    // The partials of a row of the other kernel were never written. They are read all the same, and dropped, so that
    // these loads need not wait for the one above.
    const Partials partials = Partials::of(args, row);
    Float2 statistics[kMergeDepth];
    Elements<float, 8> sums[kMergeDepth] = {};
    UNROLL
    for (int d = 0; d < kMergeDepth; ++d) {
      const int split = lane + d * lanes;
      statistics[d] = {kMinusInfinity, 0.0f};
      if (split >= args.splits) {
        continue;
      }
      statistics[d] = bit_cast<Float2>(load<Words<2>>(partials.statistics + 2 * split));
      sums[d] = Elements<float, 8>::read(reinterpret_cast<const char*>(partials.sums),
                                         Partials::sum_index(args, split, dimension));
    }

    float row_max = kMinusInfinity;
    float row_sum = 0.0f;
    float total[8] = {};
    UNROLL
    for (int d = 0; d < kMergeDepth; ++d) {
      row_max = maximum(row_max, statistics[d].low);
    }
    row_max = max_over_lanes<G, kMergeMaxLanes>(row_max, lanes);
    UNROLL
    for (int d = 0; d < kMergeDepth; ++d) {
      const float weight = statistics[d].low == kMinusInfinity ? 0.0f : fast_exp2(statistics[d].low - row_max);
      row_sum += weight * statistics[d].high;
      UNROLL
      for (int i = 0; i < 8; ++i) {
        total[i] += weight * sums[d][i];
      }
    }
    row_sum = sum_over_lanes<G, kMergeMaxLanes>(row_sum, lanes);
    UNROLL
    for (int i = 0; i < 8; ++i) {
      total[i] = sum_over_lanes<G, kMergeMaxLanes>(total[i], lanes);
    }
    const bool exists = unclamped_row == row && dimension / 8 <= args.v_rows.last_vector;
    if (lane > 0 || !exists || query < 0 || query >= queries.count || queries.go_to_decode(args) == args.is_prefill) {
      return;
    }

    const float factor = output_factor(args, head, row_max, row_sum);
    const auto place_in = [&](const HeadsView& heads) INLINE_LAMBDA {
      return heads.data + (queries.first_token + query) * heads.token_stride + head * heads.head_stride + 2 * dimension;
    };
    Float2 pairs[4];
    UNROLL
    for (int i = 0; i < 4; ++i) {
      pairs[i] = {total[2 * i] * factor, total[2 * i + 1] * factor};
    }
    if (args.gate.data) {
      const Bytes16 gates = load<Bytes16>(place_in(args.gate));
      UNROLL
      for (int i = 0; i < 4; ++i) {
        pairs[i] = gated_pair(args, pairs[i], gates.word[i]);
      }
    }
    char* out = place_in(args.out);
    UNROLL
    for (int i = 0; i < 4; ++i) {
      store(out + 4 * i, narrow_half_pair(pairs[i], args.dtype));
    }
  }
};

}  // namespace vllm_rocm
