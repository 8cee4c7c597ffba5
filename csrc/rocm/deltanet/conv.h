// The causal convolution in front of the delta rule, with its SiLU. Each channel has taps of its own.
//
//   workgroups   | each sequence's first run of tokens | later runs, one for each multiple of the run's length |
//
// Only a first run reads the state, so that one also writes it, and decode finds its sequence without a search.
#pragma once

#include "deltanet/sequences.h"

namespace vllm_rocm {

struct causal_conv {
  using Args = ConvArgs;
  static constexpr int kMaxThreads = kConvThreads;
  static constexpr bool kUsesMatrix = false;
  static constexpr bool kSpendsRegisters = true;

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    const uint32_t channel_blocks = (args.channels - 1) / (2 * kConvThreads) + 1;
    const uint32_t channel = 2 * (block.index % channel_blocks * kConvThreads + thread_index());
    const auto [sequence, first] = locate(args.sequences, block.index / channel_blocks);
    if (channel >= args.channels || first >= sequence.end) {
      return;
    }
    const Inputs inputs(args, sequence, channel);
    // Decode is all start-up, so it skips the loads for the rest of a run.
    if (sequence.end - first == 1) {
      convolve<1>(args, sequence, first, channel, inputs);
    } else {
      convolve<kConvTokens>(args, sequence, first, channel, inputs);
    }
  }

 private:
  struct Run {
    Sequence sequence;
    int first;
  };

  static DEVICE Run locate(const PackedSequences& all, int run) {
    if (run < all.count + 2) {
      const Sequence sequence = Sequence::of(all, run - 1);
      return {sequence, sequence.first};
    }
    const int token = (run - all.count - 2) * kConvTokens;
    const auto has_begun = [&](int index) INLINE_LAMBDA { return Sequence::start_of(all, index) <= token; };
    const Sequence sequence = Sequence::of(all, last_begun(-1, all.count + 1, has_begun));
    return {sequence, sequence.first + (max_of(token - sequence.first, 0) / kConvTokens + 1) * kConvTokens};
  }

  static DEVICE uint32_t read_pair(const char* first, int64_t stride) {
    return load<uint16_t>(first) | uint32_t{load<uint16_t>(first + stride)} << 16;
  }

  // Two channels of a sequence.
  class Inputs {
   public:
    DEVICE Inputs(const Args& args, const Sequence& sequence, uint32_t channel) : last_(sequence.end - 1) {
      UNROLL
      for (int i = 0; i < kConvParts; ++i) {
        const ConvPart& part = args.parts[i];
        const bool has_begun = i == 0 || channel >= part.first_channel;
        if (has_begun) {
          const uint32_t place = channel - part.first_channel;
          x_ = part.x.at(0, place / part.width, place % part.width);
        }
        // Assigned in the branch, the parts' strides become an array in scratch under ROCm 10's compiler.
        stride_ += has_begun * (part.x.strides[0] - stride_);
      }
    }

    DEVICE uint32_t at(int token) const { return load<uint32_t>(x_ + max_of(min_of(token, last_), 0) * stride_); }

   private:
    const int last_;
    const char* x_;
    int64_t stride_ = 0;
  };

  template <int Tokens>
  static DEVICE void convolve(const Args& args, const Sequence& sequence, int first, uint32_t channel,
                              const Inputs& inputs) {
    constexpr int kTaps = kMaxConvTaps;
    const bool has_state = first == sequence.first && sequence.slot >= 0;
    uint32_t weights[kTaps];
    uint32_t x[kTaps + Tokens];  // The run's tokens follow those before it.
    UNROLL
    for (int i = 0; i < kTaps; ++i) {
      weights[i] = read_pair(args.weight.at(channel, max_of(i - kTaps + args.taps, 0)), args.weight.strides[0]);
    }
    UNROLL
    for (int i = 0; i < kTaps + Tokens; ++i) {
      x[i] = inputs.at(first - kTaps + i);
    }
    if (has_state && args.history) {
      UNROLL
      for (int i = 0; i < kTaps; ++i) {
        x[i] = stored_input(args, sequence.slot, channel, i);
      }
      write_state(args, sequence, channel, inputs);
    }

    UNROLL
    for (int t = 0; t < Tokens; ++t) {
      Float2 sum{};
      UNROLL
      for (int i = 0; i < kTaps; ++i) {
        const Float2 w = widen_half_pair(weights[i], args.dtype);
        const Float2 value = widen_half_pair(i + args.taps >= kTaps ? x[t + 1 + i] : 0, args.dtype);
        sum = {sum.low + w.low * value.low, sum.high + w.high * value.high};
      }
      if (first + t < sequence.end) {
        const uint32_t y =
            narrow_half_pair({times_sigmoid(sum.low, sum.low), times_sigmoid(sum.high, sum.high)}, args.dtype);
        store(args.out + 2 * (int64_t{first + t} * args.channels + channel), sequence.slot >= 0 ? y : 0);
      }
    }
  }

  // Input i of the last kMaxConvTaps. One that the state does not hold is never used.
  static DEVICE uint32_t stored_input(const Args& args, int slot, uint32_t channel, int i) {
    const int place = max_of(min_of(i - kMaxConvTaps, -1) + args.history, 0);
    return read_pair(args.state.at(slot, channel, place), args.state.strides[1]);
  }

  // A short sequence leaves some of the old inputs in the state.
  static DEVICE void write_state(const Args& args, const Sequence& sequence, uint32_t channel, const Inputs& inputs) {
    uint32_t pairs[kMaxConvTaps];
    UNROLL
    for (int i = 0; i < kMaxConvTaps; ++i) {
      const uint32_t old = stored_input(args, sequence.slot, channel, i + sequence.length());
      const uint32_t fresh = inputs.at(sequence.end - kMaxConvTaps + i);
      pairs[i] = i + sequence.length() < kMaxConvTaps ? old : fresh;
    }
    UNROLL
    for (int i = 0; i < kMaxConvTaps; ++i) {
      if (const int place = i - kMaxConvTaps + args.history; place >= 0) {
        store(args.state.at(sequence.slot, channel, place), static_cast<uint16_t>(pairs[i]));
        store(args.state.at(sequence.slot, channel + 1, place), static_cast<uint16_t>(pairs[i] >> 16));
      }
    }
  }
};

}  // namespace vllm_rocm
