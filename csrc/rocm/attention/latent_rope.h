// What lies between the projections of latent attention and its cache: the latent's norm, RoPE and the cache write.
//
// A wave takes one head of a token's q, and one more wave the token's key. Rotated pairs are stored as two halves,
// however they came, since that is the order of transformers' cache and a score does not depend on it.
#pragma once

#include "attention/launch.h"
#include "platform/wave.h"

namespace vllm_rocm {

struct latent_rope_and_cache {
  using Args = LatentRopeArgs;
  static constexpr int kMaxThreads = kRopeMaxThreads;
  static constexpr bool kUsesMatrix = false;
  static constexpr bool kSpendsRegisters = true;

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    const int token = block.index;
    if (const int head = block.split; head < args.heads) {
      const auto row_in = [&](const HeadsView& heads) INLINE_LAMBDA {
        return reinterpret_cast<uint16_t*>(heads.data + token * heads.token_stride + head * heads.head_stride);
      };
      rotate<G>(args, token, row_in(args.q), row_in(args.q_out));
      return;
    }
    const int slot = args.slots[token];
    if (slot < 0 || slot >= args.cache_slots) {
      return;
    }
    const uint32_t cache_block = args.block_size.divide(slot);
    const uint32_t offset = slot - cache_block * args.block_size.value;
    const auto* kv = reinterpret_cast<const uint16_t*>(args.kv + token * args.kv_stride);
    auto* row = reinterpret_cast<uint16_t*>(args.cache.data + cache_block * args.cache.block_stride +
                                            offset * args.cache.slot_stride);
    normalise<G>(args, kv, row);
    rotate<G>(args, token, kv + args.latent, row + args.latent);
  }

 private:
  template <class G>
  static DEVICE void normalise(const Args& args, const uint16_t* x, uint16_t* out) {
    constexpr int kElements = kMaxValueHead / G::kWave;
    const auto index = [](int i) INLINE_LAMBDA { return lane_index<G>() + i * G::kWave; };
    float products[kElements];
    float squares = 0.0f;
    UNROLL
    for (int i = 0; i < kElements; ++i) {
      const int at = min_of(index(i), args.latent - 1);
      const float value = widen_half(x[at], args.dtype);
      squares += index(i) < args.latent ? value * value : 0.0f;
      products[i] = value * widen_half(args.weight[at], args.dtype);
    }
    const float rstd = fast_rsqrt(sum_over_lanes<G>(squares) * args.inverse_latent + args.epsilon);
    UNROLL
    for (int i = 0; i < kElements; ++i) {
      if (index(i) < args.latent) {
        out[index(i)] = narrow_half(products[i] * rstd, args.dtype);
      }
    }
  }

  template <class G>
  static DEVICE void rotate(const Args& args, int token, const uint16_t* x, uint16_t* out) {
    const int pairs = args.rotated_pairs;
    const float* angles = args.angles + token * args.angles_stride;
    for (int pair = lane_index<G>(); pair < pairs; pair += G::kWave) {
      const float first = widen_half(x[args.interleaved ? 2 * pair : pair], args.dtype);
      const float second = widen_half(x[args.interleaved ? 2 * pair + 1 : pair + pairs], args.dtype);
      const float cosine = angles[pair];
      const float sine = angles[pairs + pair];
      out[pair] = narrow_half(first * cosine - second * sine, args.dtype);
      out[pairs + pair] = narrow_half(second * cosine + first * sine, args.dtype);
    }
  }
};

}  // namespace vllm_rocm
