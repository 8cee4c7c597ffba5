// A thread's two channels in a step of decode: their way through the convolution into LDS, and the result's way out.
#pragma once

#include "deltanet/gates.h"
#include "deltanet/sequences.h"

namespace vllm_rocm {

// As they lie in memory. The threads of z have the norm's weight as their last tap.
struct StoredWindow {
  uint32_t taps[kMaxConvTaps][2];
  uint32_t inputs[kMaxConvTaps - 1][2];
};

struct StepInput {
  uint32_t pair;
  uint16_t a;
  uint16_t b;
};

// The taps and the latest inputs, as pairs with the newest last.
struct ConvWindow {
  uint32_t taps[kMaxConvTaps];
  uint32_t inputs[kMaxConvTaps] = {};

  DEVICE explicit ConvWindow(const StoredWindow& stored) {
    const auto pair = [](const uint32_t (&halves)[2])
                          INLINE_LAMBDA { return materialize(halves[0]) | halves[1] << 16; };
    UNROLL
    for (int i = 0; i < kMaxConvTaps; ++i) {
      taps[i] = pair(stored.taps[i]);
    }
    UNROLL
    for (int i = 1; i < kMaxConvTaps; ++i) {
      inputs[i] = pair(stored.inputs[i - 1]);
    }
  }

  // The result is rounded, as it is between two launches.
  DEVICE Float2 convolve(uint32_t input, int tap_count, DType dtype) {
    Float2 sum{};
    UNROLL
    for (int i = 0; i < kMaxConvTaps; ++i) {
      inputs[i] = i + 1 < kMaxConvTaps ? inputs[(i + 1) % kMaxConvTaps] : input;
      const Float2 w = widen_half_pair(taps[i], dtype);
      const Float2 value = widen_half_pair(i + tap_count >= kMaxConvTaps ? inputs[i] : 0, dtype);
      sum = {sum.low + w.low * value.low, sum.high + w.high * value.high};
    }
    const Float2 activated{times_sigmoid(sum.low, sum.low), times_sigmoid(sum.high, sum.high)};
    return widen_half_pair(narrow_half_pair(activated, dtype), dtype);
  }
};

// One is made for each use, so that none of its addresses holds a register while the state is worked on.
template <class G>
class StepChannels {
  static constexpr int kPartThreads = kDeltaKeySize / 2;
  static constexpr int kV = 2;  // The parts are q, k, v and z.
  static constexpr int kZ = 3;
  static_assert(kRecurrentColumns == kDeltaKeySize && kRecurrentThreads == 4 * kPartThreads);

 public:
  DEVICE StepChannels(const DeltaStepArgs& args, uint32_t key_head, uint32_t member)
      : args_(args),
        delta_(args.delta),
        thread_(materialize(thread_index())),
        part_(uniform(thread_ / kPartThreads)),
        key_head_(key_head),
        member_(member) {}

  // The threads of z read v's inputs and never use them, so that no load waits behind a branch.
  DEVICE StoredWindow read_window(int slot, int first_place = 0) const {
    const bool has_norm_weight = part_ == kZ && delta_.z.data;
    const char* norm_weight = delta_.norm_weight + 2 * clamped_element();
    StoredWindow stored;
    unrolled<kMaxConvTaps, 2>([&](int i, int j) INLINE_LAMBDA {
      const char* tap = args_.conv_weight.at(channel() + j, max_of(i - kMaxConvTaps + args_.taps, 0));
      stored.taps[i][j] = load<uint16_t>(has_norm_weight && i == kMaxConvTaps - 1 ? norm_weight + 2 * j : tap);
    });
    unrolled<kMaxConvTaps - 1, 2>([&](int i, int j) INLINE_LAMBDA {
      const int place = first_place + max_of(i + 1 - kMaxConvTaps + args_.history, 0);
      stored.inputs[i][j] = load<uint16_t>(args_.conv_state.at(slot, channel() + j, place));
    });
    return stored;
  }

  template <bool IsAhead = false>
  DEVICE StepInput read_input(int token) const {
    const char* x = nullptr;
    UNROLL
    for (int part = 0; part <= kZ; ++part) {
      x = part == part_ ? args_.parts[part].at(token, key_head_, member_) : x;
    }
    // LLVM would move what all lanes share to scalar registers, and so wait for it at once.
    const uint32_t no_offset = IsAhead ? materialize(0u) : 0;
    const auto gate = [&](const Strided& gates)
                          INLINE_LAMBDA { return load<uint16_t>(gates.at(token, key_head_, member_) + no_offset); };
    return {load<uint32_t>(x + 2 * clamped_element()), gate(delta_.gates.g), gate(delta_.gates.beta)};
  }

  // In the threads of z, this returns what multiplies the normalised result.
  DEVICE Float2 stage(ConvWindow& window, const StepInput& input, const HeadGates& gates) const {
    StepLds& staged = *lds<StepLds>();
    if (part_ == kZ) {
      if (element() == 0) {
        const StoredGates stored{widen_half(input.a, delta_.dtype), widen_half(input.b, delta_.dtype)};
        staged.decay = gates.decay(stored);
        staged.beta = gates.beta(stored);
      }
      const Float2 z = widen_half_pair(input.pair, delta_.dtype);
      const Float2 weight = widen_half_pair(window.taps[kMaxConvTaps - 1], delta_.dtype);
      return {gated_weight(delta_, weight.low, z.low), gated_weight(delta_, weight.high, z.high)};
    }
    const Float2 convolved = window.convolve(input.pair, args_.taps, delta_.dtype);
    const Float2 y = exists() ? convolved : Float2{};
    store(&staged.heads[part_][element()], bit_cast<Words<2>>(y));
    const float squares = sum_over_lanes<G, 32>(y.low * y.low + y.high * y.high);
    if (thread_ % 32 == 0) {
      staged.squares[thread_ / 32] = squares;
    }
    return {};
  }

  DEVICE void finish(int token, Float2 norm_factors) const {
    if (part_ != kZ) {
      return;
    }
    const float* result = lds<StepLds>()->result;
    Float2 out = bit_cast<Float2>(load<Words<2>>(result + element()));
    if (delta_.z.data) {
      // The columns past the head's end are zero.
      const auto quad = Elements<float, 4>::read(reinterpret_cast<const char*>(result), 4 * (thread_ % 32));
      const float squares = sum_over_lanes<G, 32>(sum_of_squares(quad));
      const float rstd = fast_rsqrt(squares * fast_reciprocal(delta_.value_size) + delta_.epsilon);
      out = {out.low * rstd * norm_factors.low, out.high * rstd * norm_factors.high};
    }
    store_result(token, narrow_half_pair(out, delta_.dtype));
  }

  DEVICE void store_zeros(int first, int end) const {
    for (int token = first; token < end; ++token) {
      store_result(token, 0);
    }
  }

  DEVICE void write_window(int slot, const ConvWindow& window, bool with_q_and_k) const {
    if (!writes_window(with_q_and_k)) {
      return;
    }
    char* const first = args_.conv_state.at(slot, channel());
    unrolled<kMaxConvTaps, 2>([&](int i, int j) INLINE_LAMBDA {
      const int place = i - kMaxConvTaps + args_.history;
      char* const to = first + j * args_.conv_state.strides[1] + max_of(place, 0) * args_.conv_state.strides[2];
      if (place >= 0) {
        store(to, static_cast<uint16_t>(window.inputs[i] >> 16 * j));
      }
    });
  }

  // Stores the input of a later token behind those that `write_window` stored after the first.
  DEVICE void append_input(int slot, int token, const StepInput& input, bool with_q_and_k) const {
    if (writes_window(with_q_and_k)) {
      char* const to = args_.conv_state.at(slot, channel(), args_.history - 1 + token);
      store(to, static_cast<uint16_t>(input.pair));
      store(to + args_.conv_state.strides[1], static_cast<uint16_t>(input.pair >> 16));
    }
  }

 private:
  DEVICE void store_result(int token, uint32_t pair) const {
    if (part_ == kZ && exists()) {
      store(delta_.out.at(token, head()) + 2 * element(), pair);
    }
  }

  DEVICE bool writes_window(bool with_q_and_k) const {
    return exists() && part_ != kZ && (part_ >= kV || with_q_and_k);
  }

  DEVICE uint32_t head() const { return key_head_ * delta_.group + member_; }
  DEVICE int size() const { return part_ < kV ? delta_.key_size : delta_.value_size; }
  DEVICE int element() const { return 2 * (thread_ % kPartThreads); }
  DEVICE bool exists() const { return element() < size(); }
  DEVICE int clamped_element() const { return min_of(element(), size() - 2); }

  DEVICE uint32_t channel() const {
    const uint32_t first = min_of(part_, int{kV}) * delta_.key_heads * delta_.key_size;
    return first + (part_ < kV ? key_head_ : head()) * size() + clamped_element();
  }

  const DeltaStepArgs& args_;
  const DeltaArgs& delta_;
  const uint32_t thread_;
  const int part_;
  const uint32_t key_head_;
  const uint32_t member_;
};

}  // namespace vllm_rocm
