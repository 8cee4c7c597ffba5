// X for a token or a few, which each wave brings into its own LDS as fp16 while its weights are on their way.
//
// A block is one step of one token. Sixteen lanes multiply it by the norm's weight, and by a power of two that suits
// fp16's range. The products take that power back out of their sums. No wave waits for another: the norm's rstd needs
// all of k, so each wave only adds up its squares, and the epilogue applies it.
#pragma once

#include "gemm/block/launch.h"
#include "gemm/block/x_fitted.h"
#include "platform/mma.h"
#include "platform/wave_sync.h"

namespace vllm_rocm {

// A wave stages one token of an iteration at a time, so an iteration has a step for every 16 lanes.
template <class G, int Tokens, class Codes, int Pitch = kStagedPitch>
class XStaged {
  static constexpr int kZerosOffset = 16 * kStepVectors;
  static constexpr int kFactorOffset = kZerosOffset + 16;

 public:
  using Value = f16;
  static constexpr bool kIsStaged = true;

  // x_row(t) is the row of X that holds token t.
  template <class XRow>
  DEVICE XStaged(const BlockArgs& args, char* wave_lds, const XRow& x_row) : args_(args), lds_(wave_lds) {
    UNROLL
    for (int t = 0; t < Tokens; ++t) {
      rows_[t] = args.x.data + x_row(t) * args.x.stride;
    }
  }

  // operand() needs these if it is to leave some columns out.
  DEVICE void put_zeros() const { store(block(lane_index<G>() / kStepVectors, 0) + kZerosOffset, Bytes16{}); }

  // Loads return in order, and this is needed first.
  DEVICE void fetch_before_weights(uint32_t iteration, bool is_tail) {
    const uint32_t vector = iteration * G::kWave + lane_index<G>();
    is_inside_ = vector < args_.vectors;
    const uint32_t offset = 16 * (is_tail ? min_of(vector, args_.vectors - 1) : vector);
    UNROLL
    for (int t = 0; t < Tokens; ++t) {
      fetched_[t] = load<Bytes16>(rows_[t] + offset);
    }
    if (args_.norm.weight) {
      norm_weight_ = load<Bytes16>(args_.norm.weight + offset);
    }
    wave_barrier();  // The last iteration's reads of LDS end here too.
  }

  DEVICE void fetch_after_weights(uint32_t, bool) {}

  // Waits for the fetched X, and puts it into LDS.
  DEVICE void arrive(bool is_tail) {
    arrive(is_tail, [](char* own, const FittedVector& x) INLINE_LAMBDA {
      store(own + lane_index<G>() % kStepVectors * 16, x.values);
      store(own + kFactorOffset, x.factor);
    });
  }

  // The same, in a layout of the caller's. put(block, vector) stores the lane's vector.
  template <class Put>
  DEVICE void arrive(bool is_tail, Put put) {
    Floats x[Tokens];
    UNROLL
    for (int t = 0; t < Tokens; ++t) {
      fetched_[t] = zeros_unless(!is_tail || is_inside_, fetched_[t]);
    }
    if (args_.out.dtype == DType::kF16) {
      widen_and_weigh<f16>(x);
    } else {
      widen_and_weigh<bf16>(x);
    }
    UNROLL
    for (int t = 0; t < Tokens; ++t) {
      put(block(lane_index<G>() / kStepVectors, t), fit_to_f16<G>(x[t]));
    }
    wave_barrier();
  }

  DEVICE Bytes16 vector(uint32_t d, uint32_t token, uint32_t index) const {
    return load<Bytes16>(block(d, token) + 16 * index);
  }

  // A matrix instruction has more columns than there are tokens. The others repeat them, or are zeros.
  DEVICE auto operand(int d, int j, int, bool, bool is_zeros = false) const {
    using Tile = MatrixTile<G>;
    typename Tile::Operand operand{};
    UNROLL
    for (int v = 0; v < Tile::kVectors; ++v) {
      const uint32_t index = Codes::lane_vector(Tile::group()) + Codes::later_vector(j, v);
      operand.vector[0][v] = vector(d, Tile::row(0) & (Tokens - 1), is_zeros ? kStepVectors : index);
    }
    return operand;
  }

  DEVICE float factor(uint32_t d, uint32_t token) const {
    return load<float>(block(d, token & (Tokens - 1)) + kFactorOffset);
  }

  // The sum of the squares that this wave has staged, in every lane.
  DEVICE float squares(int token) const { return sum_over_lanes<G>(squares_[token]); }

 private:
  using Floats = Elements<float, 8>;

  DEVICE char* block(uint32_t d, uint32_t token) const { return lds_ + (d * Tokens + token) * Pitch; }

  template <class T>
  DEVICE void widen_and_weigh(Floats (&x)[Tokens]) {
    UNROLL
    for (int t = 0; t < Tokens; ++t) {
      x[t] = Floats::from([&](int i) INLINE_LAMBDA { return Elements<T, 8>{{fetched_[t]}}[i]; });
    }
    if (!args_.norm.weight) {
      return;
    }
    const Elements<T, 8> stored{{norm_weight_}};
    const float offset = args_.norm.weight_offset * (1.0f / kNormHeadroom);
    UNROLL
    for (int t = 0; t < Tokens; ++t) {
      x[t] = Floats::from([&](int i) INLINE_LAMBDA {
        squares_[t] = fused_multiply_add(x[t][i], x[t][i], squares_[t]);
        return x[t][i] * fused_multiply_add(stored[i], 1.0f / kNormHeadroom, offset);
      });
    }
  }

  const BlockArgs& args_;
  char* const lds_;
  const char* rows_[Tokens];
  bool is_inside_;
  Bytes16 fetched_[Tokens];
  Bytes16 norm_weight_;
  float squares_[Tokens] = {};
};

}  // namespace vllm_rocm
