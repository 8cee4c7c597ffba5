// A GEMM's prologue supplies X. It is built before the main loop, by every thread, and the main loops read X through it
// alone. Work on X that is done here therefore serves both main loops.
#pragma once

#include "gemm/launch.h"
#include "platform/elements.h"
#include "platform/wave.h"

namespace vllm_rocm {

// X as it lies in memory.
class IdentityPrologue {
 public:
  static constexpr bool kIsInLds = false;

  struct Row {
    const char* data;

    // The vector at byte `offset + immediate`. `immediate` is a constant, which goes into the instruction.
    DEVICE Bytes16 vector(size_t offset, int immediate) const { return load<Bytes16>(data + offset + immediate); }
  };

  DEVICE explicit IdentityPrologue(const GemmArgs& args) : x_(args.x) {}

  DEVICE Row row(uint32_t token, bool pin) const { return {pin_address(x_.data + token * x_.stride, pin)}; }

  DEVICE void finish() const {}

  // Applies any factor of a token's X that the prologue left for after the sum. A plain X has none.
  DEVICE float completed(float sum, int) const { return sum; }

 private:
  const MatrixView& x_;
};

// RMSNorm. Each workgroup normalises all of X into its LDS, rounding each element once.
//
//   constructor      starts each thread's first loads of X and of the norm's weight
//   the main loop    starts its first loads of W, which stay in flight
//   finish           X to LDS, and its squares summed | barrier | scaled in place | barrier
//
// bf16 has the range for X times the weight, without rstd. It skips the second pass, and rstd multiplies the sums.
template <class G, class T>
class NormPrologue {
 public:
  static constexpr bool kIsInLds = true;

  struct Row {
    uint32_t start;

    DEVICE Bytes16 vector(uint32_t offset, int immediate) const {
      return load<Bytes16>(lds<char>() + (start + offset) + immediate);
    }
  };

  DEVICE explicit NormPrologue(const GemmArgs& args) : args_(args) {
    UNROLL
    for (int i = 0; i < kHeld; ++i) {
      const uint32_t at = min_of(first_element() + i * element_stride(), static_cast<uint32_t>(args.k) - 8);
      x_[i] = Vector::read(args.x.data, at);
      weight_[i] = Vector::read(args.norm.weight, at);
    }
  }

  DEVICE Row row(uint32_t token, bool) const { return {args_.norm.lds_offset + token * normed_pitch(args_.k)}; }

  // Every thread of the workgroup must call this, before it reads X.
  DEVICE void finish() const {
    copy_and_sum_squares(0, [&](uint32_t at, int held)
                                INLINE_LAMBDA { return held < kHeld ? x_[held] : Vector::read(args_.x.data, at); });
    NO_UNROLL
    for (int token = 1; token < args_.out.n; ++token) {
      const char* x = args_.x.data + token * args_.x.stride;
      copy_and_sum_squares(token, [&](uint32_t at, int) INLINE_LAMBDA { return Vector::read(x, at); });
    }
    block_barrier();
    if constexpr (kDefersRstd) {
      // The epilogue's barrier comes before these are read.
      for (int token = wave_index<G>(); token < args_.out.n; token += args_.norm.threads / G::kWave) {
        const float rstd = rstd_of(token);
        if (lane_index<G>() == 0) {
          wave_sums(token)[kMaxNormedWaves] = rstd;
        }
      }
    } else {
      NO_UNROLL
      for (int token = 0; token < args_.out.n; ++token) {
        normalise(token);
      }
      block_barrier();
    }
  }

  DEVICE float completed(float sum, int token) const {
    return kDefersRstd ? sum * wave_sums(token)[kMaxNormedWaves] : sum;
  }

 private:
  using Vector = Elements<T, 8>;
  static constexpr bool kDefersRstd = std::is_same_v<T, bf16>;
  static constexpr int kHeld = 2;  // Vectors that a thread loads ahead.

  static DEVICE uint32_t first_element() { return 8 * thread_index(); }
  DEVICE uint32_t element_stride() const { return 8 * args_.norm.threads; }
  DEVICE char* in_lds(int token) const { return lds<char>() + row(token, false).start; }
  DEVICE float* wave_sums(int token) const { return reinterpret_cast<float*>(in_lds(token) + 2 * args_.k); }

  // Calls f(first element, index among the held vectors) for each of this thread's vectors of a row.
  template <class F>
  DEVICE void for_each_vector(F f) const {
    const uint32_t k = args_.k;
    uint32_t at = first_element();
    UNROLL
    for (int i = 0; i < kHeld; ++i, at += element_stride()) {
      if (at < k) {
        f(at, i);
      }
    }
    for (; at < k; at += element_stride()) {
      f(at, kHeld);
    }
  }

  template <class Read>
  DEVICE void copy_and_sum_squares(int token, Read read) const {
    float sum = 0.0f;
    for_each_vector([&](uint32_t at, int held) INLINE_LAMBDA {
      const Vector x = read(at, held);
      (kDefersRstd ? weighted(x, at, held, 1.0f) : x).write(in_lds(token), at);
      sum += sum_of_squares(x);
    });
    sum = sum_over_lanes<G>(sum);
    if (lane_index<G>() == 0) {
      wave_sums(token)[wave_index<G>()] = sum;
    }
  }

  DEVICE Vector weighted(const Vector& x, uint32_t at, int held, float rstd) const {
    const Vector weight = held < kHeld ? weight_[held] : Vector::read(args_.norm.weight, at);
    const float offset = args_.norm.weight_offset * rstd;
    return Vector::from([&](int i) INLINE_LAMBDA { return x[i] * fused_multiply_add(weight[i], rstd, offset); });
  }

  DEVICE float rstd_of(int token) const {
    const NormPrologueArgs& norm = args_.norm;
    const int wave = thread_index() & (kMaxNormedWaves - 1);
    const float part = wave * G::kWave < norm.threads ? wave_sums(token)[wave] : 0.0f;
    return fast_rsqrt(sum_over_lanes<G, kMaxNormedWaves>(part) * norm.inverse_k + norm.epsilon);
  }

  DEVICE void normalise(int token) const {
    const float rstd = rstd_of(token);
    for_each_vector([&](uint32_t at, int held) INLINE_LAMBDA {
      weighted(Vector::read(in_lds(token), at), at, held, rstd).write(in_lds(token), at);
    });
  }

  const GemmArgs& args_;
  Vector x_[kHeld];
  Vector weight_[kHeld];
};

}  // namespace vllm_rocm
