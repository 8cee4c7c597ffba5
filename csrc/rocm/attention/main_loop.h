// Paged attention by online softmax. One loop serves prefill and decode, with or without a matrix unit.
//
//   for each tile i of keys     copying              computing
//     first half                V(i), K(i + 1)       the scores of tile i, and their softmax
//     barrier
//     second half               K(i + 1)             O += P(i) V(i)
//     barrier
//
// With one buffer for K, its copy starts in the second half. Where the shape looks ahead, K and the scores run a tile
// earlier, so that one tile's softmax can go between the next one's matrix instructions. Logits are in base 2.
#pragma once

#include "attention/cache_reader.h"
#include "attention/matrix_products.h"
#include "attention/vector_products.h"

namespace vllm_rocm {

template <class G, class T, class Stored, int Head, int Keys, bool Decode>
class AttentionLoop {
  static constexpr AttentionShape kShape = attention_shape(G::kSimd, Head, Decode);
  static constexpr AttentionFootprint kLds = attention_footprint(G::kSimd, kShape, Head, Keys, 1);
  static constexpr int kThreads = kShape.waves() * G::kWave;
  static constexpr int kKOffset = kLds.k_offset;
  static constexpr int kVOffset = kLds.v_offset;
  static constexpr int kKBytes = kLds.k_buffer_bytes;
  static constexpr bool kCanDoubleBuffer = kShape.double_buffers;
  static constexpr bool kLooksAhead = kShape.looks_ahead;
  static constexpr bool kHasMatrix = G::kSimd.has_matrix();

  using Products = std::conditional_t<kHasMatrix, MatrixProducts<G, T, Head, Keys, Decode>,
                                      VectorProducts<G, T, Head, Keys, Decode>>;
  template <class Layout>
  using Reader = CacheReader<T, Stored, Head, Keys, kThreads, Layout, Decode>;
  static constexpr int kRows = Products::kRows;
  static constexpr int kScores = Products::kScores;
  using Scores = float[kRows][kScores];
  using Probabilities = uint32_t[kRows][kScores / 2];  // Pairs of T, not yet divided by the row's sum.

 public:
  DEVICE explicit AttentionLoop(const AttentionArgs& args) : args_(args) {}

  DEVICE void run(Block block) {
    if constexpr (Decode) {
      expected_.read(args_, work_.decoded_sequence(args_, block), block.split * Keys);
    }
    const bool has_work = work_.locate(args_, block);
    if constexpr (Decode) {
      expected_.arrive();
    }
    if (!has_work) {
      return;
    }
    UNROLL
    for (int r = 0; r < kRows; ++r) {
      row_max_[r] = kMinusInfinity;
      row_sum_[r] = 0.0f;
    }
    if (work_.keys.begin < work_.keys.end) {
      if (Decode && work_.keys.begin + work_.key_stride(args_) >= work_.keys.end) {
        attend_to_one_tile();
      } else {
        loop_over_keys();
      }
    }
    store_rows(block.split);
  }

 private:
  template <class Layout>
  DEVICE Reader<Layout> reader(const CacheView& cache, const VectorStrides& strides) const {
    return {args_, cache, strides, work_.sequence, work_.kv_head, work_.keys, work_.key_stride(args_), expected_};
  }

  // Without a matrix unit a padding row costs as much as a real one, so a wave that has only those just copies.
  DEVICE bool has_rows() const { return kHasMatrix || work_.first_row + Products::first_row() < work_.rows; }

  DEVICE float score_scale() const { return args_.scale * (args_.k.scale ? *args_.k.scale : 1.0f); }

  DEVICE void load_queries() {
    products_.load_queries([&](int row) INLINE_LAMBDA { return work_.row_in(args_, args_.q, work_.first_row + row); });
  }

  // A short context gives each split one tile. Its time is then all start-up, and the loop's would be half wasted.
  DEVICE void attend_to_one_tile() {
    auto k = reader<typename Products::KLayout>(args_.k, args_.k_strides);
    auto v = reader<typename Products::VLayout>(args_.v, args_.v_strides);
    char* const k_tile = lds<char>() + kKOffset;
    char* const v_tile = lds<char>() + kVOffset;
    k.begin(k_tile, true);
    v.begin(v_tile, true);
    const float scale = score_scale();
    load_queries();
    finish_copies(k, k_tile);
    v.finish(v_tile);
    block_barrier();
    if (!has_rows()) {
      return;
    }
    Scores scores;
    Scores logits;
    Probabilities p;
    float rescale[kRows];
    products_.score(k_tile, scores);
    to_logits(logits, scores, scale, work_.keys.begin);
    update_row_max(logits, rescale);
    exponentiate<1>(logits, p, 0);
    products_.accumulate(p, v_tile);
  }

  DEVICE void loop_over_keys() {
    const int key_stride = work_.key_stride(args_);
    auto k = reader<typename Products::KLayout>(args_.k, args_.k_strides);
    auto v = reader<typename Products::VLayout>(args_.v, args_.v_strides);
    const bool double_buffered = kCanDoubleBuffer && args_.k_buffers == 2;
    const int other_buffer = double_buffered ? kKBytes : 0;
    char* const k_tiles = lds<char>() + kKOffset;
    char* const v_tile = lds<char>() + kVOffset;
    const bool computes = has_rows();
    const float scale = score_scale();

    // Always two groups of copies, so that a wait's count means the same with one buffer and with two.
    const auto begin_copies = [&](char* k_tile, bool with_v) INLINE_LAMBDA {
      if (with_v) {
        v.begin(v_tile);
      }
      commit_copies();
      if (double_buffered) {
        k.begin(k_tile);
      }
      commit_copies();
    };

    Scores scores = {};
    int ready = 0;  // The offset of the buffer whose K is scored next.
    k.begin(k_tiles);
    // A split may have only a tile or two, so decode starts V's first copy without waiting for K's.
    if constexpr (Decode) {
      v.begin(v_tile);
    }
    commit_copies();
    load_queries();
    if constexpr (kLooksAhead) {
      finish_copies(k, k_tiles);
      block_barrier();
      if (double_buffered) {
        k.begin(k_tiles + other_buffer);
      }
      products_.score(k_tiles, scores);
      if (!double_buffered) {
        block_barrier();
        k.begin(k_tiles);
      }
      ready = other_buffer;
      finish_copies(k, k_tiles + ready);
      block_barrier();
      begin_copies(k_tiles, !Decode);
    } else {
      k.finish(k_tiles);
      begin_copies(k_tiles + other_buffer, !Decode);
      wait_for_copies<2>();
      block_barrier();
    }

    NO_UNROLL
    for (int first_key = work_.keys.begin;;) {
      char* const next_k_tile = k_tiles + (ready ^ other_buffer);
      Probabilities p = {};
      float rescale[kRows] = {};
      if (computes) {
        Scores logits;
        if constexpr (!kLooksAhead) {
          products_.score(k_tiles + ready, scores);
        }
        to_logits(logits, scores, scale, first_key);
        update_row_max(logits, rescale);
        if constexpr (kLooksAhead) {
          products_.score(k_tiles + ready, scores,
                          [&](int slot) INLINE_LAMBDA { exponentiate<Products::kInterleaveSlots>(logits, p, slot); });
        } else {
          exponentiate<1>(logits, p, 0);
        }
      }
      wait_for_copies<1>();
      v.finish(v_tile);
      block_barrier();

      if (!double_buffered) {
        k.begin(next_k_tile);
      }
      if (computes) {
        rescale_output(rescale);
        products_.accumulate(p, v_tile);
      }
      finish_copies(k, next_k_tile);
      block_barrier();

      first_key += key_stride;
      if (first_key >= work_.keys.end) {
        break;
      }
      begin_copies(k_tiles + ready, true);
      ready ^= other_buffer;
    }
  }

  // This thread's part of `tile` is then in LDS.
  template <class AnyReader>
  static DEVICE void finish_copies(const AnyReader& reader, char* tile) {
    commit_copies();
    wait_for_copies<0>();
    reader.finish(tile);
  }

  DEVICE void to_logits(Scores& logits, const Scores& scores, float scale, int first_key) const {
    if (args_.softcap > 0.0f) {
      // c tanh(s / c) = c - 2c / (1 + exp(2s / c))
      const float inner = 2.0f * kLog2E * scale * fast_reciprocal(args_.softcap);
      const float cap = args_.softcap * kLog2E;
      unrolled<kRows, kScores>([&](int r, int c) INLINE_LAMBDA {
        logits[r][c] = cap - 2.0f * cap * fast_reciprocal(1.0f + fast_exp2(inner * scores[r][c]));
      });
    } else {
      unrolled<kRows, kScores>([&](int r, int c) INLINE_LAMBDA { logits[r][c] = scores[r][c] * (scale * kLog2E); });
    }
    if (first_key >= work_.unmasked.begin && first_key + Keys <= work_.unmasked.end) {
      return;
    }
    UNROLL
    for (int r = 0; r < kRows; ++r) {
      // Recomputed here, because few tiles need it, and hoisted out of the loop it would take a register for each
      // score.
      const KeyRange visible = work_.visible_keys(args_, work_.first_row + materialize(Products::row(r)));
      const uint32_t first = first_key + Products::key(0) - visible.begin;
      const uint32_t count = visible.end - visible.begin;
      UNROLL
      for (int c = 0; c < kScores; ++c) {
        if (first + (Products::key(c) - Products::key(0)) >= count) {
          logits[r][c] = kMinusInfinity;
        }
      }
    }
  }

  // A row that has seen no key yet must not subtract minus infinity.
  DEVICE float finite_row_max(int r) const { return row_max_[r] == kMinusInfinity ? 0.0f : row_max_[r]; }

  DEVICE void update_row_max(const Scores& logits, float (&rescale)[kRows]) {
    UNROLL
    for (int r = 0; r < kRows; ++r) {
      const float previous = row_max_[r];
      UNROLL
      for (int c = 0; c < kScores; ++c) {
        row_max_[r] = maximum(row_max_[r], logits[r][c]);
      }
      row_max_[r] = Products::row_max(row_max_[r]);
      rescale[r] = materialize(fast_exp2(previous - finite_row_max(r)));
      row_sum_[r] *= rescale[r];
    }
  }

  // After the first tiles a row's maximum seldom rises, and then whole waves skip this.
  DEVICE void rescale_output(const float (&rescale)[kRows]) {
    bool changed = false;
    UNROLL
    for (int r = 0; r < kRows; ++r) {
      changed |= rescale[r] != 1.0f;
    }
    if (!any_lane<G>(changed)) {
      return;
    }
    UNROLL
    for (int r = 0; r < kRows; ++r) {
      products_.rescale(r, rescale[r]);
    }
  }

  // Does one of `Slots` equal parts of the tile. Each lane keeps its own part of a row's sum until the end.
  template <int Slots>
  DEVICE void exponentiate(const Scores& logits, Probabilities& p, int slot) {
    constexpr int kPairs = kRows * kScores / 2;
    const int first = slot * kPairs / Slots;
    const int end = (slot + 1) * kPairs / Slots;
    UNROLL
    for (int i = 0; i < (kPairs + Slots - 1) / Slots; ++i) {
      if (first + i >= end) {
        continue;
      }
      const int r = 2 * (first + i) / kScores;
      const int c = 2 * (first + i) % kScores;
      const float a = fast_exp2(logits[r][c] - finite_row_max(r));
      const float b = fast_exp2(logits[r][c + 1] - finite_row_max(r));
      row_sum_[r] += a + b;
      p[r][c / 2] = materialize(narrow_pair<T>(a, b));
    }
  }

  DEVICE void store_rows(int split) {
    UNROLL
    for (int r = 0; r < kRows; ++r) {
      const float row_sum = Products::row_sum(row_sum_[r]);
      // Recomputed here, or the address arithmetic of Q's loads would hold registers across the loop.
      const int row = work_.first_row + materialize(Products::row(r));
      const int head = work_.head_of(args_, row);
      if (row >= work_.rows) {
        continue;
      }
      if (Decode && args_.splits > 1) {
        const int query = work_.sequence * args_.decode_queries.value + work_.query_of(args_, row);
        const Partials partials = Partials::of(args_, query * args_.q_heads.value + head);
        products_.for_each_output(r, [&](int d, float a, float b) INLINE_LAMBDA {
          // Or ROCm's LLVM reads each pair with overlapping vector loads, which leaves the accumulators in scratch.
          anchor(a);
          anchor(b);
          store(partials.sums + Partials::sum_index(args_, split, d), bit_cast<Words<2>>(Float2{a, b}));
          if (d == 0) {
            store(partials.statistics + 2 * split, bit_cast<Words<2>>(Float2{row_max_[r], row_sum}));
          }
        });
      } else {
        const float factor = output_factor(args_, head, row_max_[r], row_sum);
        char* out = work_.row_in(args_, args_.out, row);
        products_.for_each_output(r, [&](int d, float a, float b)
                                         INLINE_LAMBDA { store(out + 2 * d, narrow_pair<T>(a * factor, b * factor)); });
      }
    }
  }

  const AttentionArgs& args_;
  AttentionWork<kShape.rows(), Keys, Decode> work_;
  ExpectedBlocks<TileCopiers<Head, Keys, kThreads>> expected_;
  Products products_;
  float row_max_[kRows];
  float row_sum_[kRows];
};

}  // namespace vllm_rocm
