// Injects a branch into the streams, and norms each stream by itself. A workgroup has one stream of one token, and a
// thread eight elements of it.
#pragma once

#include "hyper/launch.h"
#include "platform/elements.h"
#include "platform/wave.h"

namespace vllm_rocm {

// The logit by which one stream of one token takes its branch, as it comes from memory.
template <class T>
class InjectionLogit {
 public:
  DEVICE InjectionLogit(const StreamSource& source, uint32_t token, uint32_t stream)
      : bits_(load<uint16_t>(source.logits.data + token * source.logits.stride + 2 * stream * source.has_logits)) {}

  DEVICE float weight(const StreamSource& source) const {
    return times_sigmoid(2.0f, widen_pair<T>(bits_ * source.has_logits).low * source.inverse_streams);
  }

 private:
  uint32_t bits_;
};

// Where eight elements of a stream and of its branch lie.
struct StreamPlace {
  const char* x;
  int64_t in_branch;  // An offset, since there may be no branch.

  DEVICE StreamPlace(const StreamSource& source, uint32_t token, uint32_t stream, uint32_t vector)
      : x(source.x.data + token * source.x.stride + (stream * source.stream_bytes + 16 * vector)),
        in_branch(token * source.branch.stride + 16 * vector) {}
};

// Those elements as they come from memory. They are zeros until they are read.
template <class T>
class StreamVector {
  using Vector = Elements<T, 8>;

 public:
  DEVICE void read(const StreamSource& source, const StreamPlace& place, uint32_t tokens_later = 0) {
    x_ = Vector::read(place.x + tokens_later * source.x.stride, 0);
    if (source.branch.data) {
      branch_ = Vector::read(source.branch.data + place.in_branch + tokens_later * source.branch.stride, 0);
    }
  }

  // Rounded, so that the norm sees what the next layer will.
  DEVICE Vector injected(float weight) const {
    return Vector::from([&](int i) INLINE_LAMBDA { return fused_multiply_add(weight, branch_[i], x_[i]); });
  }

 private:
  Vector x_{};
  Vector branch_{};
};

template <class T>
DEVICE Elements<T, 8> read_norm_weight(const StreamNormWeight& norm, uint32_t stream, uint32_t vector) {
  return Elements<T, 8>::read(norm.data + stream * norm.stream_bytes, 8 * vector);
}

DEVICE float rstd_of(const StreamNormWeight& norm, float squares) {
  return fast_rsqrt(squares * norm.inverse_width + norm.epsilon);
}

// rstd comes first, since x times the weight could overflow.
DEVICE float normed(const StreamNormWeight& norm, float x, float rstd, float weight) {
  return x * rstd * (weight + norm.offset);
}

// A thread's place, where a workgroup has one stream of one token. Threads past its end repeat its last vector.
template <class G>
struct StreamThread {
  uint32_t token;
  uint32_t stream;
  uint32_t vector;
  uint32_t waves;
  bool is_inside;
  int64_t offset;  // Of its vector in a contiguous result, in bytes.

  template <class Args>
  DEVICE StreamThread(const Args& args, const Divisor& streams, Block block)
      : token(streams.divide(block.index)),
        stream(block.index - token * streams.value),
        vector(min_of<uint32_t>(thread_index(), args.vectors - 1)),
        waves(args.waves),
        is_inside(static_cast<uint32_t>(thread_index()) < args.vectors),
        offset(16 * (int64_t{block.index} * args.vectors + vector)) {}

  // Replaces each value by its sum over the stream. They use the kernel's sums from `first` on.
  template <int Count>
  DEVICE void sum(float (&values)[Count], int first = 0) const {
    float* const parts = lds<float>() + first * waves;
    UNROLL
    for (int i = 0; i < Count; ++i) {
      const float own = sum_over_lanes<G>(is_inside ? values[i] : 0.0f);
      if (lane_index<G>() == 0) {
        parts[i * waves + wave_index<G>()] = own;
      }
    }
    block_barrier();
    const uint32_t lane = lane_index<G>();
    UNROLL
    for (int i = 0; i < Count; ++i) {
      values[i] = sum_over_lanes<G>(lane < waves ? parts[i * waves + lane] : 0.0f);
    }
  }

  template <class T>
  DEVICE void write(char* result, const Elements<T, 8>& values) const {
    if (is_inside) {
      values.write(result + offset, 0);
    }
  }
};

template <class T>
struct stream_norm {
  using Args = StreamNormArgs;
  static constexpr int kMaxThreads = kMaxStreamThreads;
  static constexpr bool kUsesMatrix = false;

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    using Vector = Elements<T, 8>;
    const StreamThread<G> own(args, args.streams, block);
    StreamVector<T> fetched;
    fetched.read(args.source, {args.source, own.token, own.stream, own.vector});
    const InjectionLogit<T> logit(args.source, own.token, own.stream);
    Vector weight{};
    if (args.normed) {
      weight = read_norm_weight<T>(args.norm, own.stream, own.vector);
    }
    const Vector x = fetched.injected(logit.weight(args.source));
    if (args.injected) {
      own.write(args.injected, x);
    }
    if (args.normed) {
      float squares[] = {sum_of_squares(x)};
      own.sum(squares);
      const float rstd = rstd_of(args.norm, squares[0]);
      own.write(args.normed,
                Vector::from([&](int i) INLINE_LAMBDA { return normed(args.norm, x[i], rstd, weight[i]); }));
    }
  }
};

}  // namespace vllm_rocm
