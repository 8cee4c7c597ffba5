// Paged attention by online softmax: one loop for prefill and decode, with or without a matrix unit.
//
//   for each tile i of keys     copying              computing
//     first half                V(i), K(i + 1)       the scores of tile i, and their softmax
//     barrier
//     second half               K(i + 1)             O += P(i) V(i)
//     barrier
//
// With one buffer for K, its copy starts in the second half. Where there are registers to look ahead, K and the scores
// run a tile earlier, so that one tile's softmax can go between the next one's matrix instructions.
// Logits are in base 2 throughout.
#pragma once

#include "kernels/attention_on_matrix.h"
#include "kernels/attention_on_vector.h"
#include "kernels/cache_reader.h"

namespace vllm_rocm {

template <class G, class T, class Stored, int Head, int Keys, bool Decode>
class AttentionLoop {
  static constexpr AttentionShape kShape = attention_shape(G::kMatrix, G::kWave, Head, Decode);
  static constexpr AttentionFootprint kLds = attention_footprint(kShape, Head, Keys, 1);
  static constexpr int kThreads = kShape.waves() * G::kWave;
  static constexpr int kKOffset = kLds.k_offset, kVOffset = kLds.v_offset, kKBytes = kLds.k_buffer_bytes;
  static constexpr bool kMayDouble = kShape.may_double, kLooksAhead = kShape.looks_ahead;

  using Products = std::conditional_t<G::kMatrix == Matrix::kNone, VectorAttention<G, T, Head, Keys, Decode>,
                                      MatrixAttention<G, T, Head, Keys, Decode>>;
  template <class Layout>
  using Reader = CacheReader<T, Stored, Head, Keys, kThreads, Layout, Decode>;
  static constexpr int kRows = Products::kRows, kScores = Products::kScores;
  using Scores = float[kRows][kScores];
  using Weights = uint32_t[kRows][kScores / 2];

 public:
  DEVICE explicit AttentionLoop(const AttentionArgs& args) : args_(args) {}

  DEVICE void run(Block block) {
    if (!work_.locate(args_, block)) return;
    UNROLL
    for (int r = 0; r < kRows; ++r) most_[r] = kMinusInfinity, denominator_[r] = 0.0f;
    if (work_.keys.begin < work_.keys.end) visit_keys();
    store_rows(block.slice);
  }

 private:
  DEVICE void visit_keys() {
    Reader<typename Products::KLayout> k(args_, args_.k, args_.k_strides, work_.sequence, work_.kv_head, work_.keys);
    Reader<typename Products::VLayout> v(args_, args_.v, args_.v_strides, work_.sequence, work_.kv_head, work_.keys);
    const bool doubled = kMayDouble && args_.k_buffers == 2;
    const int flip = doubled ? kKBytes : 0;
    char *const k_tiles = lds<char>() + kKOffset, *const v_tile = lds<char>() + kVOffset;
    // Without a matrix unit a padding row costs as much as a real one, so a wave that has only those just copies.
    const bool computes = G::kMatrix != Matrix::kNone || work_.first_row + Products::first_row() < work_.rows;
    const float scale = args_.scale * (args_.k.scale ? *args_.k.scale : 1.0f);

    const auto begin_copies = [&](char* k_tile) INLINE_LAMBDA {
      v.begin(v_tile), close_copies();
      if (doubled) k.begin(k_tile);
      close_copies();
    };

    Scores scores = {};
    int ready = 0;  // The buffer whose K is scored next.
    k.begin(k_tiles), close_copies();
    products_.load_queries([&](int row) INLINE_LAMBDA { return work_.row_in(args_, args_.q, work_.first_row + row); });
    if constexpr (kLooksAhead) {
      finish_and_meet(k, k_tiles);
      if (doubled) k.begin(k_tiles + flip);
      products_.score(k_tiles, scores);
      if (!doubled) block_barrier(), k.begin(k_tiles);
      finish_and_meet(k, k_tiles + (ready = flip));
      begin_copies(k_tiles);
    } else {
      k.finish(k_tiles);
      begin_copies(k_tiles + flip);
      await_copies<2>();
      block_barrier();
    }

    NO_UNROLL
    for (int first_key = work_.keys.begin;;) {
      char* const k_after = k_tiles + (ready ^ flip);
      Weights weights = {};
      float shrink[kRows] = {};
      if (computes) {
        Scores logits;
        if constexpr (!kLooksAhead) products_.score(k_tiles + ready, scores);
        to_logits(logits, scores, scale, first_key);
        raise_maxima(logits, shrink);
        if constexpr (kLooksAhead) {
          products_.score(k_tiles + ready, scores,
                          [&](int share) INLINE_LAMBDA { exponentiate<Products::kShares>(logits, weights, share); });
        } else {
          exponentiate<1>(logits, weights, 0);
        }
      }
      await_copies<1>(), v.finish(v_tile);
      block_barrier();

      if (!doubled) k.begin(k_after);
      if (computes) {
        // After the first tiles a maximum seldom rises, and then whole waves skip this.
        bool shrinks = false;
        UNROLL
        for (int r = 0; r < kRows; ++r) shrinks |= shrink[r] != 1.0f;
        if (any_lane<G>(shrinks)) {
          UNROLL
          for (int r = 0; r < kRows; ++r) products_.rescale(r, shrink[r]);
        }
        products_.accumulate(weights, v_tile);
      }
      finish_and_meet(k, k_after);
      if ((first_key += Keys) >= work_.keys.end) break;
      begin_copies(k_tiles + ready);
      ready ^= flip;
    }
  }

  template <class AnyReader>
  static DEVICE void finish_and_meet(const AnyReader& reader, char* tile) {
    close_copies(), await_copies<0>(), reader.finish(tile);
    block_barrier();
  }

  DEVICE void to_logits(Scores& logits, const Scores& scores, float scale, int first_key) const {
    if (args_.softcap > 0.0f) {
      const float inner = 2.0f * kLog2E * scale * reciprocal(args_.softcap), outer = args_.softcap * kLog2E;
      each_score([&](int r, int c) INLINE_LAMBDA {
        logits[r][c] = outer - 2.0f * outer * reciprocal(1.0f + power_of_two(inner * scores[r][c]));
      });
    } else {
      each_score([&](int r, int c) INLINE_LAMBDA { logits[r][c] = scores[r][c] * (scale * kLog2E); });
    }
    if (first_key >= work_.seen_by_all.begin && first_key + Keys <= work_.seen_by_all.end) return;
    UNROLL
    for (int r = 0; r < kRows; ++r) {
      // Worked out afresh: few tiles need it, and kept across the loop it would take a register for every score.
      const KeyRange seen = work_.seen_by(args_, work_.first_row + computed_here(Products::row(r)));
      const uint32_t first = first_key + Products::key(0) - seen.begin, count = seen.end - seen.begin;
      UNROLL
      for (int c = 0; c < kScores; ++c) {
        if (first + (Products::key(c) - Products::key(0)) >= count) logits[r][c] = kMinusInfinity;
      }
    }
  }

  // A row may have seen no key yet.
  DEVICE float base(int r) const { return most_[r] == kMinusInfinity ? 0.0f : most_[r]; }

  DEVICE void raise_maxima(const Scores& logits, float (&shrink)[kRows]) {
    UNROLL
    for (int r = 0; r < kRows; ++r) {
      const float before = most_[r];
      UNROLL
      for (const float logit : logits[r]) most_[r] = maximum(most_[r], logit);
      most_[r] = Products::row_max(most_[r]);
      shrink[r] = computed_here(power_of_two(before - base(r)));
      denominator_[r] *= shrink[r];
    }
  }

  // Each lane keeps its own share of a denominator until the end.
  template <int Shares>
  DEVICE void exponentiate(const Scores& logits, Weights& weights, int share) {
    constexpr int kPairs = kRows * kScores / 2;
    const int first = share * kPairs / Shares, end = (share + 1) * kPairs / Shares;
    UNROLL
    for (int i = 0; i < (kPairs + Shares - 1) / Shares; ++i) {
      if (first + i >= end) continue;
      const int r = 2 * (first + i) / kScores, c = 2 * (first + i) % kScores;
      const float a = power_of_two(logits[r][c] - base(r)), b = power_of_two(logits[r][c + 1] - base(r));
      denominator_[r] += a + b;
      weights[r][c / 2] = computed_here(narrow_pair<T>(a, b));
    }
  }

  DEVICE void store_rows(int slice) {
    UNROLL
    for (int r = 0; r < kRows; ++r) {
      const float denominator = Products::row_sum(denominator_[r]);
      // Worked out afresh, or the arithmetic that Q's loads did would hold registers across the loop.
      const int row = work_.first_row + computed_here(Products::row(r)), head = work_.head_of(args_, row);
      if (row >= work_.rows) continue;
      if (Decode && args_.slices > 1) {
        const Partials partials = Partials::of(
            args_,
            (work_.sequence * args_.short_queries.value + work_.query_of(args_, row)) * args_.q_heads.value + head);
        products_.each_output(r, [&](int d, float a, float b) INLINE_LAMBDA {
          store(partials.sums + Partials::sum_index(args_, slice, d), bit_cast<Words<2>>(Float2{a, b}));
          if (d == 0) store(partials.statistics + 2 * slice, bit_cast<Words<2>>(Float2{most_[r], denominator}));
        });
      } else {
        const float factor = output_factor(args_, head, most_[r], denominator);
        char* out = work_.row_in(args_, args_.out, row);
        products_.each_output(r, [&](int d, float a, float b)
                                     INLINE_LAMBDA { store(out + 2 * d, narrow_pair<T>(a * factor, b * factor)); });
      }
    }
  }

  template <class F>
  static DEVICE void each_score(F f) {
    UNROLL
    for (int i = 0; i < kRows * kScores; ++i) f(i / kScores, i % kScores);
  }

  const AttentionArgs& args_;
  AttentionWork<kShape.rows(), Keys, Decode> work_;
  Products products_;
  float most_[kRows], denominator_[kRows];
};

template <class T, class Stored, int Head, int Keys, bool Decode>
struct AttentionKernel {
  using Args = AttentionArgs;
  static constexpr int kMaxThreads = kAttentionMaxThreads;
  static constexpr bool kUsesMatrix = true;
  template <class G>
  static constexpr bool kRunsOn = attention_tile_exists(G::kMatrix, G::kWave, Head, Decode, Keys);

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    AttentionLoop<G, T, Stored, Head, Keys, Decode>(args).run(block);
  }
};

template <class T, class Stored, int Head, int Keys>
struct prefill_attention : AttentionKernel<T, Stored, Head, Keys, false> {};

template <class T, class Stored, int Head, int Keys>
struct decode_attention : AttentionKernel<T, Stored, Head, Keys, true> {};

}  // namespace vllm_rocm
