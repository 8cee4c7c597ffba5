// What lies between a layer's first projection and its attention: the norms of q and k, RoPE, and the cache write.
//
// A wave takes one head of one token, whether of q, k or v. A lane holds whole pairs, so the rotation needs no
// exchange.
#pragma once

#include "attention/launch.h"
#include "platform/wave.h"

namespace vllm_rocm {

struct rope_and_cache {
  using Args = RopeArgs;
  static constexpr int kMaxThreads = kRopeMaxThreads;
  static constexpr bool kUsesMatrix = false;

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    constexpr int kPairs = kRopeMaxHead / 2 / G::kWave;
    const int token = block.index;
    const int head = block.split;
    const bool is_q = head < args.q_heads;
    const bool is_v = head >= args.q_heads + args.kv_heads;
    const int rotated = is_v ? 0 : args.rotated_pairs;
    const uint16_t* q_weight = args.q_weight;
    const uint16_t* k_weight = is_v ? nullptr : args.k_weight;
    const uint16_t* weight = is_q ? q_weight : k_weight;
    const int source = head + min_of(head, args.q_heads) * (args.q_step - 1);
    const auto* x = reinterpret_cast<const uint16_t*>(args.qkv.data + token * args.qkv.token_stride +
                                                      source * args.qkv.head_stride);
    const float* angles = args.angles + token * args.angles_stride;
    const int slot = args.slots[token];

    // A lane past the head's end repeats its last pair, so that no load waits behind a branch.
    Pair pairs[kPairs];
    UNROLL
    for (int i = 0; i < kPairs; ++i) {
      Pair& pair = pairs[i];
      const int index = min_of(lane_index<G>() + i * G::kWave, args.head / 2 - 1);
      const bool is_split = index < rotated && !args.interleaved;
      const int angle = min_of(index, args.rotated_pairs - 1);
      pair.exists = lane_index<G>() + i * G::kWave < args.head / 2;
      pair.rotates = index < rotated;
      pair.first = is_split ? index : 2 * index;
      pair.second = is_split ? index + rotated : 2 * index + 1;
      pair.bits = x[pair.first] | uint32_t{x[pair.second]} << 16;
      const uint16_t* readable = weight ? weight : x;
      pair.weight_bits = readable[pair.first] | uint32_t{readable[pair.second]} << 16;
      pair.cosine = angles[angle];
      pair.sine = angles[args.rotated_pairs + angle];
    }

    float squares = 0.0f;
    UNROLL
    for (int i = 0; i < kPairs; ++i) {
      const Float2 value = widen_half_pair(pairs[i].bits, args.dtype);
      squares += pairs[i].exists ? value.low * value.low + value.high * value.high : 0.0f;
    }
    const float rstd = fast_rsqrt(sum_over_lanes<G>(squares) * args.inverse_head + args.epsilon);
    if (!is_q && (slot < 0 || slot >= args.cache_slots)) {
      return;
    }

    uint16_t* out =
        is_q ? args.q + (int64_t{token} * args.q_heads + head) * args.head : cache_row(args, slot, head, is_v);
    UNROLL
    for (int i = 0; i < kPairs; ++i) {
      const Pair& pair = pairs[i];
      Float2 value = widen_half_pair(pair.bits, args.dtype);
      if (weight) {
        const Float2 scale = widen_half_pair(pair.weight_bits, args.dtype);
        value.low *= rstd * (scale.low + args.weight_offset);
        value.high *= rstd * (scale.high + args.weight_offset);
      }
      if (pair.rotates) {
        value = {value.low * pair.cosine - value.high * pair.sine, value.high * pair.cosine + value.low * pair.sine};
      }
      if (pair.exists) {
        out[pair.first] = narrow_half(value.low, args.dtype);
        out[pair.second] = narrow_half(value.high, args.dtype);
      }
    }
  }

 private:
  struct Pair {
    bool exists;
    bool rotates;
    int first;  // This and the next are its places in the head.
    int second;
    uint32_t bits;
    uint32_t weight_bits;
    float cosine;
    float sine;
  };

  static DEVICE uint16_t* cache_row(const Args& args, uint32_t slot, int head, bool is_v) {
    const uint32_t block = args.block_size.divide(slot);
    const uint32_t offset = slot - block * args.block_size.value;
    const int kv_head = head - args.q_heads - (is_v ? args.kv_heads : 0);
    const auto row_in = [&](const CacheView& cache) INLINE_LAMBDA {
      return cache.data + block * cache.block_stride + offset * cache.slot_stride + kv_head * cache.head_stride;
    };
    char* in_k = row_in(args.k_cache);
    char* in_v = row_in(args.v_cache);
    return reinterpret_cast<uint16_t*>(is_v ? in_v : in_k);
  }
};

}  // namespace vllm_rocm
