// What follows each of a connection's two products, where those are launches of their own. A thread has eight
// elements of the result.
#pragma once

#include "hyper/launch.h"
#include "platform/elements.h"
#include "platform/wave.h"

namespace vllm_rocm {

DEVICE float silu_of_mean(float sum, float inverse_streams) {
  const float mean = sum * inverse_streams;
  return times_sigmoid(mean, mean);
}

// Calls f(token, vector), and stores what it returns.
template <class F>
DEVICE void write_own_vector(const MixArgs& args, Block block, F f) {
  const uint32_t index = block.index * kMixThreads + thread_index();
  if (index < args.tokens * args.vectors.value) {
    const uint32_t token = args.vectors.divide(index);
    f(token, index - token * args.vectors.value).write(args.out + 16 * size_t{index}, 0);
  }
}

template <class T>
struct stream_silu {
  using Args = MixArgs;
  static constexpr int kMaxThreads = kMixThreads;
  static constexpr bool kUsesMatrix = false;

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    using Vector = Elements<T, 8>;
    write_own_vector(args, block, [&](uint32_t token, uint32_t vector) INLINE_LAMBDA {
      const Vector sums = Vector::read(args.gates.data + token * args.gates.stride, 8 * vector);
      return Vector::from([&](int i) INLINE_LAMBDA { return silu_of_mean(sums[i], args.inverse_streams); });
    });
  }
};

template <class T>
struct mix_streams {
  using Args = MixArgs;
  static constexpr int kMaxThreads = kMixThreads;
  static constexpr bool kUsesMatrix = false;

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    using Vector = Elements<T, 8>;
    write_own_vector(args, block, [&](uint32_t token, uint32_t vector) INLINE_LAMBDA {
      float sums[8] = {};
      NO_UNROLL
      for (uint32_t stream = 0; stream < args.streams; ++stream) {
        const uint32_t first = 8 * (stream * args.vectors.value + vector);
        const Vector gates = Vector::read(args.gates.data + token * args.gates.stride, first);
        const Vector normed = Vector::read(args.normed.data + token * args.normed.stride, first);
        UNROLL
        for (int i = 0; i < 8; ++i) {
          sums[i] += times_sigmoid(normed[i] * args.inverse_streams, gates[i]);
        }
      }
      return Vector::from([&](int i) INLINE_LAMBDA { return sums[i]; });
    });
  }
};

}  // namespace vllm_rocm
