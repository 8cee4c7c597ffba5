// Joins the splits of a tile of decoded rows, in the last of their workgroups to finish. A group of neighbouring lanes
// takes a row, and adds its splits in order. Nothing else runs meanwhile, so each lane keeps many loads in flight.
#pragma once

#include "attention/scheduler.h"
#include "platform/elements.h"
#include "platform/handoff.h"

namespace vllm_rocm {

template <class G, class T, int Width>
class LastMerge {
  static constexpr int kLanes = last_merge_lanes(Width);
  static constexpr int kQuads = Width / (4 * kLanes);  // Of one split in one lane.
  static constexpr int kDepth = last_merge_depth(G::kSimd, Width);
  using Quad = Elements<float, 4>;

 public:
  // The plan has made sure that the workgroup has lanes for every row.
  template <class Work>
  static DEVICE void run(const AttentionArgs& args, const Work& work, int splits) {
    const int first_row = work.first_row + wave_index<G>() * (G::kWave / kLanes);
    if (first_row >= work.end_row()) {
      return;
    }
    const int unclamped_row = first_row + lane_index<G>() / kLanes;
    const int row = min_of(unclamped_row, work.end_row() - 1);
    const Partials partials = work.partials_of(args, row);
    // Without a gate, these are any readable bytes.
    const char* gate =
        args.gate.data ? work.row_in(args, args.gate, row) : reinterpret_cast<const char*>(partials.sums);
    Words<2> gates[kQuads];
    UNROLL
    for (int i = 0; i < kQuads; ++i) {
      gates[i] = load<Words<2>>(gate + 2 * min_of(dimension(i), 8 * args.v_rows.last_vector + 4));
    }

    LastMerge merge;
    NO_UNROLL
    for (int split = 0; split < splits; split += kDepth) {
      merge.add(partials, split, splits);
    }
    if (unclamped_row == row) {
      merge.write(args, work.row_in(args, args.out, row), work.head_of(args, row), gates);
    }
  }

 private:
  static DEVICE uint32_t lane() { return lane_index<G>() % kLanes; }
  static DEVICE uint32_t dimension(int quad) { return 4 * (lane() + kLanes * quad); }

  // A split past the end repeats the last one with no weight, so that no load waits behind a branch.
  DEVICE void add(const Partials& partials, int first, int end) {
    const int mine = first + lane();
    const auto statistics = bit_cast<Float2>(load_partial<Words<2>>(partials.statistics + 2 * min_of(mine, end - 1)));
    Quad sums[kDepth][kQuads];
    unrolled<kDepth, kQuads>([&](int d, int i) INLINE_LAMBDA {
      sums[d][i] = {{load_partial<Bytes16>(partials.sums + dimension(i) + min_of(first + d, end - 1) * Width)}};
    });
    scheduling_barrier();

    const float split_max = lane() < kDepth && mine < end ? statistics.low : kMinusInfinity;
    const float previous = row_max_;
    row_max_ = maximum(previous, max_over_lanes<G, kLanes>(split_max));
    const float rescale = weight_of(previous);
    const float weight = weight_of(split_max);
    row_sum_ = row_sum_ * rescale + sum_over_lanes<G, kLanes>(weight * statistics.high);
    unrolled<kQuads, 4>([&](int i, int e) INLINE_LAMBDA { total_[i][e] *= rescale; });
    UNROLL
    for (int d = 0; d < kDepth; ++d) {
      const float theirs = from_lane<G>(weight, lane_index<G>() - lane() + d);
      unrolled<kQuads, 4>([&](int i, int e) INLINE_LAMBDA { total_[i][e] += theirs * sums[d][i][e]; });
    }
  }

  DEVICE float weight_of(float logit) const { return logit == kMinusInfinity ? 0.0f : fast_exp2(logit - row_max_); }

  DEVICE void write(const AttentionArgs& args, char* out, int head, const Words<2> (&gates)[kQuads]) {
    const float factor = output_factor(args, head, row_max_, row_sum_);
    Float2 pairs[kQuads][2];
    unrolled<kQuads, 2>(
        [&](int i, int j) INLINE_LAMBDA { pairs[i][j] = {total_[i][2 * j] * factor, total_[i][2 * j + 1] * factor}; });
    if (args.gate.data) {
      unrolled<kQuads, 2>([&](int i, int j)
                              INLINE_LAMBDA { pairs[i][j] = gated_pair(args, pairs[i][j], gates[i].word[j]); });
    }
    unrolled<kQuads, 2>([&](int i, int j) INLINE_LAMBDA {
      if (dimension(i) / 8 <= args.v_rows.last_vector) {
        store(out + 2 * dimension(i) + 4 * j, narrow_pair<T>(pairs[i][j].low, pairs[i][j].high));
      }
    });
  }

  float row_max_ = kMinusInfinity;
  float row_sum_ = 0.0f;
  float total_[kQuads][4] = {};
};

}  // namespace vllm_rocm
