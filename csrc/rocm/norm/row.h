// What both norm kernels have in common: the walk over rows, a row's statistic, and the formula.
#pragma once

#include "norm/launch.h"
#include "platform/elements.h"
#include "platform/wave.h"

namespace vllm_rocm {

// The modes, as types so that they read well in a kernel's name.
struct plain {};
struct add {};
struct gated {};

// The sum of every thread's value. `sums` is LDS, with a float for each wave.
template <class G>
DEVICE float sum_over_waves(float value, float* sums, int waves) {
  const float sum = sum_over_lanes<G>(value);
  if (lane_index<G>() == 0) {
    sums[wave_index<G>()] = sum;
  }
  block_barrier();
  constexpr int kMaxWaves = kNormMaxThreads / G::kWave;
  const int wave = thread_index() & (kMaxWaves - 1);
  return sum_over_lanes<G, kMaxWaves>(wave < waves ? sums[wave] : 0.0f);
}

template <class G>
class NormRow {
 public:
  DEVICE NormRow(const NormArgs& args, Block block) : args_(args), first_(block.index * args.rows_per_block) {}

  // Whether there is another pass. The whole workgroup loops together, since a row may need a barrier.
  DEVICE bool advance() {
    parity_ ^= 1;
    first_ += args_.rows_per_pass;
    return first_ < args_.rows;
  }

  DEVICE int lanes() const { return args_.lanes; }
  DEVICE int lane() const { return thread_index() & ((1 << args_.lanes_log2) - 1); }

  // Zero for lanes past the last row, which then touch nothing.
  DEVICE int width() const { return index() < args_.rows ? args_.width : 0; }

  struct Starts {
    char* x;
    char* out;
    char* other;
  };
  DEVICE Starts starts() const {
    const uint32_t row = min_of(index(), args_.rows - 1);
    if (args_.inner_size == 0) {
      return starts([&](const int64_t* stride) INLINE_LAMBDA { return row * stride[0]; });
    }
    const uint32_t above = row / args_.inner_size;
    const uint32_t outer = above / args_.middle_size;
    const uint32_t inner = row - above * args_.inner_size;
    const uint32_t middle = above - outer * args_.middle_size;
    return starts([&](const int64_t* stride)
                      INLINE_LAMBDA { return inner * stride[0] + middle * stride[1] + outer * stride[2]; });
  }

  // From each lane's sum of squares.
  DEVICE float rstd(float sum) const {
    if (lanes() <= G::kWave) {
      sum = sum_over_lanes<G>(sum, lanes());
    } else {
      const int waves = static_cast<unsigned>(lanes()) / G::kWave;
      sum = sum_over_waves<G>(sum, lds<float>() + parity_ * waves, waves);
    }
    return fast_rsqrt(sum * args_.inverse_width + args_.epsilon);
  }

  DEVICE void store_rstd(float value) const {
    if (args_.rstd && lane() == 0 && index() < args_.rows) {
      args_.rstd[index()] = value;
    }
  }

 private:
  DEVICE uint32_t index() const { return first_ + (thread_index() >> args_.lanes_log2); }

  template <class Offset>
  DEVICE Starts starts(Offset offset) const {
    return {args_.x.data + offset(args_.x.stride), args_.out.data + offset(args_.out.stride),
            args_.other.data + offset(args_.other.stride)};
  }

  const NormArgs& args_;
  uint32_t first_;
  int parity_ = 0;
};

template <class T, int N>
DEVICE Elements<T, N> rounded_sum(const Elements<T, N>& a, const Elements<T, N>& b) {
  return Elements<T, N>::from([&](int i) INLINE_LAMBDA { return a[i] + b[i]; });
}

// Without a weight this gives zeros, and the host sets the offset to 1.
template <class W, int N>
DEVICE Elements<W, N> read_weight(const NormArgs& args, int index) {
  if (args.weight) {
    return Elements<W, N>::read(args.weight, index);
  }
  return {};
}

// `gate` is read in the gated mode alone.
template <class Mode, class T, class W, int N>
DEVICE Elements<T, N> normalised(const NormArgs& args, const Elements<T, N>& x, float rstd,
                                 const Elements<W, N>& weight, const Elements<T, N>& gate) {
  return Elements<T, N>::from([&](int i) INLINE_LAMBDA {
    const float value = x[i] * fused_multiply_add(weight[i], rstd, args.weight_offset * rstd);
    if constexpr (std::is_same_v<Mode, gated>) {
      const float gated_value = times_sigmoid(args.gating == Gating::kSigmoid ? value : value * gate[i], gate[i]);
      return args.gating == Gating::kAdd ? value + gate[i] : gated_value;
    } else {
      return value;
    }
  });
}

}  // namespace vllm_rocm
