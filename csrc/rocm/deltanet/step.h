// A step of decode in one launch: the convolution, the gates, the delta rule and the gated norm. A workgroup has one
// value head of one sequence, and takes its few tokens one at a time.
//
//   threads      | 0..63 | 64..127 | 128..191 | 192..255                          two channels each
//   work on      |   q   |    k    |    v     | the gates, z and the result
//
// The value heads of a key head all convolve its q and k, so the last of them to finish stores that part of the state.
// A step is mostly start-up, so every load is on its way before the first is used.
#pragma once

#include "deltanet/recurrent_state.h"
#include "deltanet/step_channels.h"
#include "platform/handoff.h"
#include "platform/launch.h"

namespace vllm_rocm {

struct StepHead {
  int sequence;  // As `Sequence` counts them.
  uint32_t key_head;
  uint32_t member;
  uint32_t value_head;

  DEVICE StepHead(const DeltaArgs& delta, Block block) {
    const int index = block.index / delta.key_heads;
    key_head = block.index - index * delta.key_heads;
    member = block.split;
    value_head = key_head * delta.group + member;
    // The tokens in front of the first sequence come last, so that real ones start first.
    sequence = index > delta.sequences.count ? -1 : index;
  }
};

template <class G>
DEVICE void advance_by_staged_token(RecurrentState<G>& state, float query_scale) {
  using Quad = Elements<float, 4>;
  StepLds& staged = *lds<StepLds>();
  const float q_factor = query_scale * inverse_root(staged.squares[0] + staged.squares[1]);
  const float k_factor = inverse_root(staged.squares[2] + staged.squares[3]);
  const Quad v = state.is_first_of_column()
                     ? Quad::read(reinterpret_cast<const char*>(staged.heads[2]), state.first_column())
                     : Quad{};
  const float* q = staged.heads[0];
  const float* k = staged.heads[1];
  const Quad out = state.rows_are_adjacent()
                       ? state.template advance<false>(q, k, v, staged.decay, staged.beta, q_factor, k_factor)
                       : state.template advance<true>(q, k, v, staged.decay, staged.beta, q_factor, k_factor);
  if (state.is_first_of_column()) {
    out.write(reinterpret_cast<char*>(staged.result), state.first_column());
  }
}

struct delta_rule_step {
  using Args = DeltaStepArgs;
  static constexpr int kMaxThreads = kRecurrentThreads;
  static constexpr bool kUsesMatrix = false;
  static constexpr int kResidentWorkgroups = 2;  // One loads its state while the other works on its own.

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    const DeltaArgs& delta = args.delta;
    const StepHead head(delta, block);
    const Sequence sequence = Sequence::of(delta.sequences, head.sequence);
    const auto channels = [&]() INLINE_LAMBDA {
      return StepChannels<G>(reread_arguments(args), head.key_head, head.member);
    };
    if (sequence.length() <= 0) {
      return;
    }
    if (sequence.slot < 0) {
      channels().store_zeros(sequence.first, sequence.end);
      return;
    }

    const StoredWindow stored = channels().read_window(sequence.slot);
    StepInput input = channels().read_input(sequence.first);
    const StoredRates rates = StoredRates::read(delta.gates, head.value_head);
    RecurrentState<G> state(delta, delta.state.at(sequence.slot, head.value_head), delta.value_size);
    keep_loads_above();
    ConvWindow window(stored);
    const HeadGates gates(delta.gates, rates);
    Float2 norm_factors = channels().stage(window, input, gates);
    NO_UNROLL
    for (int token = sequence.first;;) {
      block_barrier();
      advance_by_staged_token(state, delta.query_scale);
      block_barrier();
      channels().finish(token, norm_factors);
      if (++token == sequence.end) {
        break;
      }
      input = channels().read_input(token);
      norm_factors = channels().stage(window, input, gates);
    }

    const Args& late = reread_arguments(args);
    if (late.is_trial) {
      return;
    }
    const bool is_last = is_last_to_finish(late.counters + block.index, late.delta.group, &lds<StepLds>()->verdict,
                                           [&]() INLINE_LAMBDA { state.write(); });
    channels().write_window(sequence.slot, window, is_last);
  }
};

}  // namespace vllm_rocm
