// Joins the slices of one decoded row. A thread takes four dimensions of every few slices, and the rest meet in LDS.
#pragma once

#include "kernels/attention_work.h"
#include "platform/wave.h"

namespace vllm_rocm {

struct merge_attention {
  using Args = AttentionArgs;
  static constexpr int kMaxThreads = kMergeThreads;
  static constexpr bool kUsesMatrix = false;

  static constexpr int kDepth = 8;  // Slices in flight.

  struct Share {
    float most = kMinusInfinity, denominator = 0.0f, sums[4] = {};

    DEVICE void add(const Share& other) {
      const float both = maximum(most, other.most), base = both == kMinusInfinity ? 0.0f : both;
      const float mine = power_of_two(most - base), theirs = power_of_two(other.most - base);
      most = both, denominator = denominator * mine + other.denominator * theirs;
      UNROLL
      for (int i = 0; i < 4; ++i) sums[i] = sums[i] * mine + other.sums[i] * theirs;
    }
  };
  static_assert(sizeof(Share) * kMergeThreads == kMergeLdsBytes);

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    const uint32_t heads = args.kv_heads.value * args.group.value, slot = block.index / heads;
    const int head = block.index - slot * heads, sequence = slot / args.short_queries,
              query = slot - sequence * args.short_queries;
    const Queries queries = Queries::of(args, sequence);
    if (query >= queries.count || queries.count > args.short_queries) return;

    const Partials partials = Partials::of(args, sequence, query, head);
    const int lanes = args.head / 4, teams = kMergeThreads / lanes, lane = thread_index() & (lanes - 1);
    Share share;
    NO_UNROLL
    for (int first = thread_index() / lanes; first < args.slices; first += kDepth * teams) {
      Words<2> statistics[kDepth];
      Bytes16 sums[kDepth];
      UNROLL
      for (int d = 0; d < kDepth; ++d) {
        const int slice = smaller(first + d * teams, args.slices - 1);
        statistics[d] = load<Words<2>>(partials.statistics + 2 * slice);
        sums[d] = load<Bytes16>(partials.sums + slice * args.head + 4 * lane);
      }
      UNROLL
      for (int d = 0; d < kDepth; ++d) {
        const uint32_t *s = statistics[d].word, *w = sums[d].word;
        if (first + d * teams < args.slices) share.add(bit_cast<Share>(Packed{{s[0], s[1], w[0], w[1], w[2], w[3]}}));
      }
    }
    Share* shares = lds<Share>();
    shares[thread_index()] = share;
    block_barrier();
    if (thread_index() >= lanes) return;
    for (int team = 1; team < smaller(teams, args.slices); ++team) share.add(shares[team * lanes + lane]);

    const float factor = output_factor(args, head, share.most, share.denominator);
    char* out = args.out.data + (queries.first_token + query) * args.out.token_stride + head * args.out.head_stride;
    UNROLL
    for (int i = 0; i < 4; ++i) store(out + 8 * lane + 2 * i, narrow_half(share.sums[i] * factor, args.dtype));
  }

 private:
  struct Packed {
    uint32_t word[6];
  };
};

}  // namespace vllm_rocm
