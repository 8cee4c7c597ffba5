// What follows each of a connection's two products, where those are launches of their own. A thread has eight
// elements of the result.
#pragma once

#include "hyper/streams.h"
#include "platform/packed.h"

namespace vllm_rocm {

DEVICE float silu_of_mean(float sum, float inverse_streams) {
  const float mean = sum * inverse_streams;
  return times_sigmoid(mean, mean);
}

template <class T>
struct stream_silu {
  using Args = SiluArgs;
  static constexpr int kMaxThreads = kSiluThreads;
  static constexpr bool kUsesMatrix = false;

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    using Vector = Elements<T, 8>;
    const uint32_t index = block.index * kSiluThreads + thread_index();
    if (index < args.tokens * args.vectors.value) {
      const uint32_t token = args.vectors.divide(index);
      const uint32_t vector = index - token * args.vectors.value;
      const Vector sums = Vector::read(args.sums.data + token * args.sums.stride, 8 * vector);
      const auto activation = [&](int i) INLINE_LAMBDA { return silu_of_mean(sums[i], args.inverse_streams); };
      Vector::from(activation).write(args.out + 16 * size_t{index}, 0);
    }
  }
};

// A workgroup has one token. It also multiplies by the few rows of `inject`, which spares a pass over the streams.
template <class T>
struct mix_streams {
  using Args = MixArgs;
  static constexpr int kMaxThreads = kMaxStreamThreads;
  static constexpr bool kUsesMatrix = false;

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    using Vector = Elements<T, 8>;
    constexpr Divisor kOne = Divisor::of(1);
    const StreamThread<G> own(args, kOne, block);
    float sums[8] = {};
    float logits[1][kStreamSums] = {};
    NO_UNROLL
    for (uint32_t stream = 0; stream < args.streams; ++stream) {
      const uint32_t first = 8 * (stream * args.vectors + own.vector);
      const Vector gates = Vector::read(args.gates.data + own.token * args.gates.stride, first);
      const Vector normed = Vector::read(args.normed.data + own.token * args.normed.stride, first);
      if (args.inject.data) {
        Bytes16 rows[kStreamSums];
        UNROLL
        for (uint32_t r = 0; r < kStreamSums; ++r) {
          rows[r] = Vector::read(args.inject.data + min_of(r, args.streams - 1) * args.inject.stride, first).vectors[0];
        }
        add_products<T>(logits, rows, normed.vectors);
      }
      UNROLL
      for (int i = 0; i < 8; ++i) {
        sums[i] += times_sigmoid(normed[i] * args.inverse_streams, gates[i]);
      }
    }
    own.write(args.mixed, Vector::from([&](int i) INLINE_LAMBDA { return sums[i]; }));
    if (args.inject.data) {
      own.sum(logits[0]);
      UNROLL
      for (uint32_t r = 0; r < kStreamSums; ++r) {
        if (thread_index() == 0 && r < args.streams) {
          store(args.logits + 2 * (size_t{own.token} * args.streams + r), narrow<T>(logits[0][r]));
        }
      }
    }
  }
};

}  // namespace vllm_rocm
