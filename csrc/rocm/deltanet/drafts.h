// A step that checks drafts, in vLLM's layout of the states. Its workgroups are those of step.h.
//
// Any of a sequence's tokens may turn out to be its last, so it has a row of slots, and leaves a state after each:
//
//   column             |   0    |   1    |   2    |   3    |     the next step starts from column `accepted - 1`
//   the state          | t0     | t1     | t2     | t3     |
//   the convolution    | h1 h2 t0 t1 t2 t3                 |     in column 0's slot, read from place `accepted - 1`
//
// The value heads of a key head count as soon as they have read the convolution's state. The last of them can then
// store q and k token by token, and no count waits for the states to be written.
#pragma once

#include "deltanet/step.h"

namespace vllm_rocm {

struct delta_rule_drafts {
  using Args = DeltaDraftArgs;
  static constexpr int kMaxThreads = kRecurrentThreads;
  static constexpr bool kUsesMatrix = false;
  static constexpr int kResidentWorkgroups = 2;  // One loads its state while the other works on its own.

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    const DeltaArgs& delta = args.step.delta;
    const StepHead head(delta, block);
    const auto channels = [&]() INLINE_LAMBDA {
      return StepChannels<G>(reread_arguments(args).step, head.key_head, head.member);
    };
    const int row = max_of(min_of(head.sequence, delta.sequences.count - 1), 0);
    const int first = Sequence::start_of(delta.sequences, head.sequence);
    const int length = Sequence::start_of(delta.sequences, head.sequence + 1) - first;
    const int last_accepted = min_of(max_of(uniform(args.accepted[row]), 1), args.columns) - 1;
    const int conv_slot = checked(args, listed_slot(args, row, 0));
    const int first_slot = checked(args, listed_slot(args, row, last_accepted));
    if (length <= 0) {
      return;
    }
    if (head.sequence < 0 || head.sequence >= delta.sequences.count || !conv_slot || !first_slot) {
      channels().store_zeros(first, first + length);
      return;
    }

    const StoredWindow stored = channels().read_window(conv_slot, last_accepted);
    StepInput input = channels().read_input(first);
    const StoredRates rates = StoredRates::read(delta.gates, head.value_head);
    RecurrentState<G> state(delta, delta.state.at(first_slot, head.value_head), delta.value_size);
    keep_loads_above();
    ConvWindow window(stored);
    const HeadGates gates(delta.gates, rates);
    Float2 norm_factors;
    const bool is_last =
        is_last_to_finish(args.step.counters + block.index, delta.group, &lds<StepLds>()->verdict,
                          [&]() INLINE_LAMBDA { norm_factors = channels().stage(window, input, gates); });
    channels().write_window(conv_slot, window, is_last);
    NO_UNROLL
    for (int column = 0;;) {
      // These two loads have until the end of this token's work.
      const int listed = listed_slot(reread_arguments(args), row, materialize(column));
      input = channels().template read_input<true>(first + min_of(column + 1, length - 1));
      advance_by_staged_token(state, delta.query_scale);
      block_barrier();
      channels().finish(first + column, norm_factors);
      const Args& late = reread_arguments(args);
      if (++column < length) {
        norm_factors = channels().stage(window, input, gates);
        if (column < late.columns) {
          channels().append_input(conv_slot, column, input, is_last);
        }
      }
      if (const int slot = column <= late.columns ? checked(late, listed) : 0) {
        state.write_to(late.step.delta.state.at(slot, head.value_head));
      }
      if (column == length) {
        break;
      }
      block_barrier();
    }
  }

 private:
  static DEVICE int listed_slot(const Args& args, int row, int column) {
    return args.step.delta.sequences.slots[row * args.slot_row_stride + min_of(column, args.columns - 1)];
  }

  // Zero stands for no slot.
  static DEVICE int checked(const Args& args, int slot) {
    return uniform(slot > 0 && slot < args.step.delta.sequences.state_slots ? slot : 0);
  }
};

}  // namespace vllm_rocm
