// The n-gram layer's causal convolution, whose taps lie `dilation` tokens apart. A thread has one channel.
//
// Only a sequence's first `history` tokens read its state. One workgroup has those, and then writes the new state, so
// no other can meet it half written. The workgroups after those of the sequences take all other tokens, in tiles.
#pragma once

#include "deltanet/sequences.h"
#include "hyper/launch.h"
#include "platform/elements.h"

namespace vllm_rocm {

struct dilated_conv {
  using Args = DilatedConvArgs;
  static constexpr int kMaxThreads = kDilatedConvThreads;
  static constexpr bool kUsesMatrix = false;

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    const int tile = args.channel_blocks.divide(block.index);
    const uint32_t channel = (block.index - tile * args.channel_blocks.value) * kDilatedConvThreads + thread_index();
    const Channel own{args, min_of(channel, args.channels - 1), channel < args.channels};
    if (tile < args.sequences.count) {
      own.start(Sequence::of(args.sequences, tile));
    } else {
      own.take_tile((tile - args.sequences.count) * kDilatedConvTokens);
    }
  }

 private:
  struct Channel {
    // So many loads are in flight at once.
    static constexpr int kTapsTogether = 4;
    static constexpr int kPlacesTogether = 12;

    const Args& args;
    uint32_t index;
    bool exists;

    DEVICE void start(const Sequence& sequence) const {
      if (sequence.slot < 0 || sequence.length() <= 0) {
        return;
      }
      if (args.out) {
        NO_UNROLL
        for (int position = 0; position < min_of(sequence.length(), args.history); ++position) {
          write(sequence, sequence.first + position);
        }
      }
      if (!args.is_trial) {
        advance(sequence);
      }
    }

    DEVICE void take_tile(int first) const {
      const PackedSequences& all = args.sequences;
      NO_UNROLL
      for (int token = first; token < min_of(first + kDilatedConvTokens, all.tokens); ++token) {
        const auto has_begun = [&](int i) INLINE_LAMBDA { return Sequence::start_of(all, i) <= token; };
        const Sequence sequence = Sequence::of(all, last_begun(-1, all.count + 1, has_begun));
        if (sequence.slot < 0 || token - sequence.first >= args.history) {
          write(sequence, token);
        }
      }
    }

    DEVICE const char* at(const MatrixView& rows, int token) const {
      return rows.data + token * rows.stride + 2 * index;
    }

    // A token before the sequence's first is in its state.
    DEVICE uint16_t input(const Sequence& sequence, int token) const {
      const char* const earlier = args.state.at(sequence.slot, index, args.history + token - sequence.first);
      return load<uint16_t>(token < sequence.first ? earlier : at(args.inputs, token));
    }

    DEVICE void write(const Sequence& sequence, int token) const {
      const uint16_t gated = load<uint16_t>(at(args.gated, token));
      const uint16_t x = load<uint16_t>(at(args.x.data ? args.x : args.gated, token));
      float sum = 0.0f;
      NO_UNROLL
      for (int first = 0; first < (sequence.slot < 0 ? 0 : args.taps); first += kTapsTogether) {
        uint16_t weights[kTapsTogether];
        uint16_t values[kTapsTogether];
        UNROLL
        for (int i = 0; i < kTapsTogether; ++i) {
          const int tap = min_of(first + i, args.taps - 1);
          weights[i] = load<uint16_t>(args.weight.at(index, tap));
          values[i] = input(sequence, token - args.history + tap * args.dilation);
        }
        scheduling_barrier();
        UNROLL
        for (int i = 0; i < kTapsTogether; ++i) {
          const Float2 both = widen_half_pair(weights[i] | uint32_t{values[i]} << 16, args.dtype);
          sum += first + i < args.taps ? both.low * both.high : 0.0f;
        }
      }
      const float branch = widen_half(gated, args.dtype) + times_sigmoid(sum, sum);
      if (exists) {
        const float result = args.x.data ? widen_half(x, args.dtype) + branch : branch;
        store(args.out + 2 * (int64_t{token} * args.channels + index), narrow_half(result, args.dtype));
      }
    }

    // The oldest places come first, since each takes its value from a later one.
    DEVICE void advance(const Sequence& sequence) const {
      NO_UNROLL
      for (int first = 0; first < args.history; first += kPlacesTogether) {
        uint16_t values[kPlacesTogether];
        UNROLL
        for (int i = 0; i < kPlacesTogether; ++i) {
          values[i] = input(sequence, min_of(sequence.end - args.history + first + i, sequence.end - 1));
        }
        UNROLL
        for (int i = 0; i < kPlacesTogether; ++i) {
          if (exists && first + i < args.history) {
            store(args.state.at(sequence.slot, index, first + i), values[i]);
          }
        }
      }
    }
  };
};

}  // namespace vllm_rocm
