// What the delta rule makes of a token before it meets the state: its two gates, and the norms of q and k.
//
// Their errors add up over the tokens that the state remembers, so the hardware's approximations are refined here.
#pragma once

#include "deltanet/launch.h"
#include "platform/elements.h"
#include "platform/wave.h"

namespace vllm_rocm {

DEVICE float exponential(float x) {
  constexpr float kRounder = 0x1.8p23f;  // Adding it leaves no fraction.
  x = x < -100.0f ? -100.0f : x > 100.0f ? 100.0f : x;
  const float doublings = fused_multiply_add(x, 1.442695041f, kRounder) - kRounder;
  const float rest = fused_multiply_add(doublings, -1.428606765e-6f, fused_multiply_add(doublings, -0.693145752f, x));
  float series = 1.0f / 5040;
  for (const float coefficient : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = fused_multiply_add(series, rest, coefficient);
  }
  return series * fast_exp2(doublings);
}

// log(1 + e) is 2 atanh(e / (2 + e)), whose series is short for an e up to 1.
DEVICE float softplus(float x) {
  const float e = exponential(x < 0.0f ? x : -x);
  const float s = e * fast_reciprocal(2.0f + e);
  float series = 1.0f / 13;
  for (const float coefficient : {1.0f / 11, 1.0f / 9, 1.0f / 7, 1.0f / 5, 1.0f / 3, 1.0f}) {
    series = fused_multiply_add(series, s * s, coefficient);
  }
  return maximum(x, 0.0f) + 2.0f * s * series;
}

// A token's gates for one value head, as they lie in memory.
struct StoredGates {
  float g;
  float beta;

  static DEVICE StoredGates read(const DeltaArgs& args, int token, uint32_t key_head, uint32_t member) {
    const Gates& gates = args.gates;
    const char* g = gates.g.at(token, key_head, member);
    const char* beta = gates.beta.at(token, key_head, member);
    if (gates.dtype == DType::kF32) {
      return {load<float>(g), load<float>(beta)};
    }
    return {widen_half(load<uint16_t>(g), gates.dtype), widen_half(load<uint16_t>(beta), gates.dtype)};
  }
};

// A value head's `a_log` and `dt_bias`, each as its first and last 16 bits, so that no load waits behind a branch.
struct StoredRates {
  uint32_t halves[2][2];

  static DEVICE StoredRates read(const Gates& gates, uint32_t value_head) {
    StoredRates rates;
    unrolled<2, 2>([&](int i, int j) INLINE_LAMBDA {
      const int size = (i ? gates.dt_bias_dtype : gates.a_log_dtype) == DType::kF32 ? 4 : 2;
      rates.halves[i][j] = load<uint16_t>((i ? gates.dt_bias : gates.a_log) + value_head * size + j * (size - 2));
    });
    return rates;
  }

  DEVICE float widened(int i, DType dtype) const {
    return dtype == DType::kF32 ? bit_cast<float>(halves[i][0] | halves[i][1] << 16) : widen_half(halves[i][0], dtype);
  }
};

class HeadGates {
 public:
  DEVICE HeadGates(const Gates& gates, const StoredRates& rates)
      : are_raw_(true), a_log_(rates.widened(0, gates.a_log_dtype)), dt_bias_(rates.widened(1, gates.dt_bias_dtype)) {}

  DEVICE HeadGates(const Gates& gates, uint32_t value_head)
      : are_raw_(gates.a_log != nullptr),
        a_log_(are_raw_ ? read_float(gates.a_log, value_head, gates.a_log_dtype) : 0.0f),
        dt_bias_(are_raw_ ? read_float(gates.dt_bias, value_head, gates.dt_bias_dtype) : 0.0f) {}

  DEVICE float decay(const StoredGates& stored) const {
    return exponential(are_raw_ ? -exponential(a_log_) * softplus(stored.g + dt_bias_) : stored.g);
  }
  DEVICE float beta(const StoredGates& stored) const {
    return are_raw_ ? times_sigmoid(1.0f, stored.beta) : stored.beta;
  }

 private:
  const bool are_raw_;
  const float a_log_;
  const float dt_bias_;
};

// What the gated norm multiplies a normalised element by.
DEVICE float gated_weight(const DeltaArgs& args, float weight, float z) {
  return times_sigmoid(args.has_sigmoid_gate ? weight : weight * z, z);
}

// Sixteen neighbouring lanes hold a head of q or k, each eight elements of it.
inline constexpr int kHeadLanes = kDeltaKeySize / 8;

DEVICE Elements<float, 8> widened(const Bytes16& halves, DType dtype) {
  return Elements<float, 8>::from([&](int i)
                                      INLINE_LAMBDA { return widen_half(halves.word[i / 2] >> i % 2 * 16, dtype); });
}

// One over the head's length.
DEVICE float inverse_root(float sum_of_squares) {
  const float squares = sum_of_squares + 1e-6f;
  const float estimate = fast_rsqrt(squares);
  const float refined =
      fused_multiply_add(0.5f * estimate, fused_multiply_add(-squares * estimate, estimate, 1.0f), estimate);
  return estimate > 0.0f ? refined : estimate;
}

template <class G>
DEVICE float inverse_norm(const Elements<float, 8>& part) {
  return inverse_root(sum_over_lanes<G, kHeadLanes>(sum_of_squares(part)));
}

}  // namespace vllm_rocm
