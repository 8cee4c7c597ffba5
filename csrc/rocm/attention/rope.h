// What lies between a layer's first projection and its attention: the norms of q, k and v, RoPE, and the cache write. A
// decode workgroup does its own share first, and then reads it back as it would from another launch.
//
//   q          each split prepares its rows, in a copy of its own
//   k and v    the split whose tile holds the token stores them, so no workgroup reads what another one writes
//
// For a prompt, a step with several drafts, or very wide heads, a launch of its own does the same.
//
// A wave takes whole heads. A lane holds whole pairs, so the rotation needs no exchange.
#pragma once

#include "attention/int8_rows.h"
#include "attention/scheduler.h"
#include "platform/launch.h"
#include "platform/wave.h"

namespace vllm_rocm {

template <class G, class T, int Head, int Waves, bool MayBeInt8>
class TokenPreparer {
  static constexpr int kPairs = max_of(1, Head / 2 / G::kWave);  // Of one head in one lane.
  static constexpr int kBatch = kPairs > 2 ? 2 : 4;              // The heads of q that a wave loads at once.

 public:
  // A lane past the head's end repeats its last pair, so that no load waits behind a branch.
  DEVICE TokenPreparer(const AttentionArgs& args, int token) : args_(args), new_(args.new_tokens), token_(token) {
    const int rotated = new_.rotated_pairs;
    const float* angles = new_.angles + token * new_.angles_stride;
    UNROLL
    for (int i = 0; i < kPairs; ++i) {
      const int index = min_of(index_of_pair(i), pairs() - 1);
      const bool is_split = index < rotated && !new_.interleaved;
      places_[i][0] = 2 * (is_split ? index : 2 * index);
      places_[i][1] = 2 * (is_split ? index + rotated : 2 * index + 1);
      cosines_[i] = angles[min_of(index, rotated - 1)];
      sines_[i] = angles[rotated + min_of(index, rotated - 1)];
    }
  }

  // Prepares the heads of q from `first` up to `end`, and the KV head if stores_key(args) says so. That is asked last,
  // because it waits for the sequence's length.
  template <class StoresKey>
  DEVICE void prepare(int first, int end, char* q_out, int kv_head, StoresKey stores_key) const {
    const int wave = wave_index<G>();
    const bool has_key = wave == Waves - 1;
    const char* k = head_in(new_.k, kv_head);
    const Halves q_weight = read(new_.q_weight ? new_.q_weight : k);
    const Halves k_weight = read(new_.k_weight ? new_.k_weight : k);
    const Halves key[] = {read(k)};
    const Halves value = read(head_in(new_.v, kv_head));
    const uint32_t slot = load_ahead(new_.slots + token_);
    const float q_scale = new_.q_scales ? new_.q_scales[token_] : 1.0f;

    Halves heads[kBatch];
    const auto read_batch = [&](int head) INLINE_LAMBDA {
      UNROLL
      for (int b = 0; b < kBatch; ++b) {
        heads[b] = read(head_in(new_.q, min_of(head + b * Waves, end - 1)));
      }
    };
    read_batch(first + wave);
    NO_UNROLL
    for (int head = first + wave;;) {
      rotate(heads, new_.q_weight, q_weight, q_scale, [&](int b, const Halves& rotated) INLINE_LAMBDA {
        if (head + b * Waves < end) {
          write(q_out + (head + b * Waves) * args_.q.head_stride, rotated);
        }
      });
      head += Waves * kBatch;
      if (head >= end) {
        break;
      }
      read_batch(head);
    }

    const AttentionArgs& late = reread_arguments(args_);
    if ((has_key || wave == 0) && slot < late.new_tokens.cache_slots && stores_key(late)) {
      if (has_key) {
        rotate(key, late.new_tokens.k_weight, k_weight, 1.0f, [&](int, const Halves& rotated) INLINE_LAMBDA {
          cache(late, row_in(late, late.k, slot, kv_head), rotated);
        });
      }
      if (wave == 0) {
        cache(late, row_in(late, late.v, slot, kv_head), late.new_tokens.normalises_v ? normalised(value) : value);
      }
    }
  }

 private:
  // A lane's part of a head.
  struct Halves {
    T at[kPairs][2];
  };

  static DEVICE int index_of_pair(int i) { return lane_index<G>() + i * G::kWave; }
  DEVICE int pairs() const { return 4 * (args_.k_rows.last_vector + 1); }

  DEVICE const char* head_in(const HeadsView& heads, int head) const {
    return heads.data + token_ * heads.token_stride + head * heads.head_stride;
  }

  static DEVICE char* row_in(const AttentionArgs& args, const CacheView& cache, uint32_t slot, int kv_head) {
    const uint32_t block = args.block_size.divide(slot);
    const uint32_t offset = slot - block * args.block_size.value;
    return cache.data + block * cache.block_stride + offset * cache.slot_stride + kv_head * cache.head_stride;
  }

  DEVICE Halves read(const char* head) const {
    Halves halves;
    unrolled<kPairs, 2>([&](int i, int j) INLINE_LAMBDA { halves.at[i][j] = load<T>(head + places_[i][j]); });
    return halves;
  }

  DEVICE void write(char* head, const Halves& halves) const {
    UNROLL
    for (int i = 0; i < kPairs; ++i) {
      if (index_of_pair(i) < pairs()) {
        store(head + places_[i][0], halves.at[i][0]);
        store(head + places_[i][1], halves.at[i][1]);
      }
    }
  }

  DEVICE void cache(const AttentionArgs& args, char* head, const Halves& halves) const {
    if (!MayBeInt8 || args.cache_dtype != DType::kInt8) {
      write(head, halves);
      return;
    }
    const auto has_scale = [&](int i, int j, uint32_t index)
                               INLINE_LAMBDA { return int8_scale_index(places_[i][j] / 16) == index; };
    bf16 scales[kPairs][2] = {};
    UNROLL
    for (uint32_t index = 0; index < kInt8Scales; ++index) {
      float largest = 0.0f;
      unrolled<kPairs, 2>([&](int i, int j) INLINE_LAMBDA {
        largest = maximum(largest, has_scale(i, j, index) ? int8_magnitude(widen(halves.at[i][j])) : 0.0f);
      });
      const bf16 scale = int8_scale(max_over_lanes<G>(largest));
      unrolled<kPairs, 2>([&](int i, int j) INLINE_LAMBDA {
        scales[i][j].bits = has_scale(i, j, index) ? scale.bits : scales[i][j].bits;
      });
      if (lane_index<G>() == 0) {
        store(head + 2 * (pairs() + index), scale);
      }
    }
    unrolled<kPairs, 2>([&](int i, int j) INLINE_LAMBDA {
      const uint8_t code = int8_code(widen(halves.at[i][j]), scales[i][j]);
      if (index_of_pair(i) < pairs()) {
        store(head + places_[i][j] / 2, code);
      }
    });
  }

  // Calls f with the number and the result of each head.
  template <int Count, class F>
  DEVICE void rotate(const Halves (&heads)[Count], bool has_norm, const Halves& weight, float scale, F f) const {
    float values[Count][kPairs][2];
    unrolled<Count, 2 * kPairs>([&](int b, int e)
                                    INLINE_LAMBDA { values[b][e / 2][e % 2] = widen(heads[b].at[e / 2][e % 2]); });
    if (has_norm) {
      UNROLL
      for (int b = 0; b < Count; ++b) {
        normalise(values[b], weight);
      }
    }
    UNROLL
    for (int b = 0; b < Count; ++b) {
      Halves rotated;
      UNROLL
      for (int i = 0; i < kPairs; ++i) {
        const float x = values[b][i][0] * scale;
        const float y = values[b][i][1] * scale;
        const bool rotates = index_of_pair(i) < new_.rotated_pairs;
        rotated.at[i][0] = narrow<T>(rotates ? x * cosines_[i] - y * sines_[i] : x);
        rotated.at[i][1] = narrow<T>(rotates ? y * cosines_[i] + x * sines_[i] : y);
      }
      f(b, rotated);
    }
  }

  DEVICE float rstd_of(const float (&values)[kPairs][2]) const {
    float squares = 0.0f;
    UNROLL
    for (int i = 0; i < kPairs; ++i) {
      squares += index_of_pair(i) < pairs() ? values[i][0] * values[i][0] + values[i][1] * values[i][1] : 0.0f;
    }
    return fast_rsqrt(sum_over_lanes<G>(squares) * new_.inverse_head + new_.epsilon);
  }

  DEVICE void normalise(float (&values)[kPairs][2], const Halves& weight) const {
    const float rstd = rstd_of(values);
    unrolled<kPairs, 2>([&](int i, int j)
                            INLINE_LAMBDA { values[i][j] *= rstd * (widen(weight.at[i][j]) + new_.weight_offset); });
  }

  // Without a weight.
  DEVICE Halves normalised(const Halves& head) const {
    float values[kPairs][2];
    unrolled<kPairs, 2>([&](int i, int j) INLINE_LAMBDA { values[i][j] = widen(head.at[i][j]); });
    const float rstd = rstd_of(values);
    Halves result;
    unrolled<kPairs, 2>([&](int i, int j) INLINE_LAMBDA { result.at[i][j] = narrow<T>(values[i][j] * rstd); });
    return result;
  }

  const AttentionArgs& args_;
  const NewTokens& new_;
  const int token_;
  uint32_t places_[kPairs][2];  // Of the pairs' elements in a head, in bytes.
  float cosines_[kPairs];
  float sines_[kPairs];
};

// `work` has its rows, and not yet its keys. Where a sequence has several tiles of rows, each stores the keys that it
// reads, so some store the same bytes.
template <class G, class T, int Head, int Waves, bool MayBeInt8, class Work>
DEVICE void prepare_tokens(const AttentionArgs& kernel_args, const Work& work, int split) {
  const int group = kernel_args.group.value;
  const int first_head = work.kv_head * group;
  NO_UNROLL
  for (int query = 0; query * group < work.end_row(); ++query) {
    const AttentionArgs& args = reread_arguments(kernel_args);
    const int token = work.queries.first_token + query;
    const int first = first_head + max_of(work.first_row - query * group, 0);
    const int end = first_head + min_of(work.end_row() - query * group, group);
    char* const q_out = args.q.data + split * args.q_split_stride + token * args.q.token_stride;
    const auto stores_key = [&](const AttentionArgs& late)
                                INLINE_LAMBDA { return work.split_of_new_key(late, query) == split; };
    TokenPreparer<G, T, Head, Waves, MayBeInt8>(args, token).prepare(first, end, q_out, work.kv_head, stores_key);
  }
}

template <class T, int Head>
struct rope_and_cache {
  using Args = AttentionArgs;
  static constexpr int kMaxThreads = prepare_waves(Head) * kRopeMaxThreads;
  static constexpr bool kUsesMatrix = false;

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    const int token = args.kv_heads.divide(block.index);
    const int kv_head = block.index - token * args.kv_heads.value;
    const int first = kv_head * args.group.value;
    const TokenPreparer<G, T, Head, prepare_waves(Head), true> preparer(args, token);
    preparer.prepare(first, first + args.group.value, args.q.data + token * args.q.token_stride, kv_head,
                     [](const Args&) INLINE_LAMBDA { return true; });
  }
};

}  // namespace vllm_rocm
