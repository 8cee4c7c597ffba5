// The n-gram layer's gate. Each stream takes as much of the value as it agrees with its key, and that is normed for the
// convolution. A workgroup has one stream of one token, as in streams.h.
#pragma once

#include "hyper/streams.h"

namespace vllm_rocm {

template <class T>
struct ngram_gate {
  using Args = NgramGateArgs;
  static constexpr int kMaxThreads = kMaxStreamThreads;
  static constexpr bool kUsesMatrix = false;

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    using Vector = Elements<T, 8>;
    const StreamThread<G> own(args, args.streams, block);
    const uint32_t first = 8 * (own.stream * args.vectors + own.vector);
    const Vector key = Vector::read(args.key.data + own.token * args.key.stride, first);
    const Vector query = Vector::read(args.x.data + own.token * args.x.stride, first);
    const Vector value = Vector::read(args.value.data + own.token * args.value.stride, 8 * own.vector);
    const Vector key_weight = read_norm_weight<T>(args.key_norm, own.stream, own.vector);
    const Vector query_weight = read_norm_weight<T>(args.query_norm, own.stream, own.vector);
    const Vector conv_weight = read_norm_weight<T>(args.conv_norm, own.stream, own.vector);

    float squares[] = {sum_of_squares(key), sum_of_squares(query)};
    own.sum(squares);
    const float key_rstd = rstd_of(args.key_norm, squares[0]);
    const float query_rstd = rstd_of(args.query_norm, squares[1]);
    float score[] = {0.0f};
    UNROLL
    for (int i = 0; i < 8; ++i) {
      score[0] += normed(args.key_norm, key[i], key_rstd, key_weight[i]) *
                  normed(args.query_norm, query[i], query_rstd, query_weight[i]);
    }
    own.sum(score, 2);

    const float gate = times_sigmoid(1.0f, signed_root(score[0] * args.score_scale));
    const Vector gated = Vector::from([&](int i) INLINE_LAMBDA { return gate * value[i]; });
    own.write(args.gated, gated);
    float gated_squares[] = {sum_of_squares(gated)};
    own.sum(gated_squares, 3);
    const float rstd = rstd_of(args.conv_norm, gated_squares[0]);
    const auto conv_input = [&](int i) INLINE_LAMBDA { return normed(args.conv_norm, gated[i], rstd, conv_weight[i]); };
    own.write(args.conv_inputs, Vector::from(conv_input));
  }

 private:
  // sign(x) sqrt(max(|x|, 1e-6))
  static DEVICE float signed_root(float x) {
    const float root = fast_reciprocal(fast_rsqrt(maximum(__builtin_fabsf(x), 1e-6f)));
    return x > 0.0f ? root : x < 0.0f ? -root : x;
  }
};

}  // namespace vllm_rocm
