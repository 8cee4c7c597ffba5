// The n-gram layer's causal convolution, whose taps lie `dilation` tokens apart. A thread has one channel.
//
// Only a sequence's first `history` tokens read its state. One workgroup has those, and then writes the new state, so
// no other can meet it half written. The workgroups after those of the sequences take all other tokens, in tiles.
#pragma once

#include "deltanet/sequences.h"
#include "hyper/launch.h"
#include "platform/elements.h"

namespace vllm_rocm {

template <class T>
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
          write<1>(sequence, sequence.first + position);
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
        if (sequence.slot >= 0 && token - sequence.first < args.history) {
          continue;
        }
        if (token == first && sequence.end - first >= kDilatedConvTokens) {
          write<kDilatedConvTokens>(sequence, first);
          return;
        }
        write<1>(sequence, token);
      }
    }

    DEVICE const char* at(const MatrixView& rows, int token) const {
      return rows.data + token * rows.stride + 2 * index;
    }

    template <int Tokens>
    DEVICE void read(uint32_t (&values)[Tokens], const MatrixView& rows, int token) const {
      const char* const first = pin_address(at(rows, token), true);
      UNROLL
      for (int t = 0; t < Tokens; ++t) {
        values[t] = load<uint16_t>(first + t * rows.stride);
      }
    }

    // A token before the sequence's first is in its state.
    DEVICE uint16_t input(const Sequence& sequence, int token) const {
      const char* const earlier = args.state.at(sequence.slot, index, args.history + token - sequence.first);
      return load<uint16_t>(token < sequence.first ? earlier : at(args.inputs, token));
    }

    // Several tokens at once must all be past the reach of the state.
    template <int Tokens>
    DEVICE void write(const Sequence& sequence, int token) const {
      uint32_t gated[Tokens];
      uint32_t x[Tokens];
      read(gated, args.gated, token);
      read(x, args.x.data ? args.x : args.gated, token);
      float sums[Tokens] = {};
      NO_UNROLL
      for (int first = 0; first < (sequence.slot < 0 ? 0 : args.taps); first += kTapsTogether) {
        uint32_t weights[kTapsTogether];
        uint32_t values[kTapsTogether][Tokens];
        UNROLL
        for (int i = 0; i < kTapsTogether; ++i) {
          const int tap = min_of(first + i, args.taps - 1);
          const int earlier = token - args.history + tap * args.dilation;
          weights[i] = load<uint16_t>(args.weight.at(index, tap));
          if constexpr (Tokens == 1) {
            values[i][0] = input(sequence, earlier);
          } else {
            read(values[i], args.inputs, earlier);
          }
        }
        scheduling_barrier();
        unrolled<kTapsTogether, Tokens>([&](int i, int t) INLINE_LAMBDA {
          const float sum = fused_multiply_add(widened(weights[i]), widened(values[i][t]), sums[t]);
          sums[t] = first + i < args.taps ? sum : sums[t];
        });
      }
      if (!exists) {
        return;
      }
      char* const out = args.out + 2 * (int64_t{token} * args.channels + index);
      UNROLL
      for (int t = 0; t < Tokens; ++t) {
        const float branch = widened(gated[t]) + times_sigmoid(sums[t], sums[t]);
        const float result = args.x.data ? widened(x[t]) + branch : branch;
        store(out + 2 * int64_t{t} * args.channels, narrow<T>(result));
      }
    }

    static DEVICE float widened(uint32_t bits) { return widen_pair<T>(bits).low; }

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
