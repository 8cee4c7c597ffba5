// Finds a sequence's tokens and its slot. The host never checked those numbers, so each is clamped.
#pragma once

#include "deltanet/launch.h"
#include "platform/wave.h"

namespace vllm_rocm {

// Sequence -1 is the tokens in front of the first, and sequence `count` those behind the last. Both are skipped.
struct Sequence {
  int first;
  int end;
  int slot;  // Negative if the sequence is skipped.

  DEVICE int length() const { return end - first; }
  DEVICE bool is_chunked(const DeltaArgs& args) const { return slot >= 0 && length() > args.max_recurrent_tokens; }

  static DEVICE int start_of(const PackedSequences& all, int index) {
    const int start = min_of(max_of(all.starts[min_of(max_of(index, 0), all.count)], 0), all.tokens);
    return uniform(index < 0 ? 0 : index > all.count ? all.tokens : start);
  }

  static DEVICE Sequence of(const PackedSequences& all, int index) {
    const int slot = uniform(all.slots[max_of(min_of(index, all.count - 1), 0)]);
    const bool is_real = index >= 0 && index < all.count && slot < all.state_slots;
    return {start_of(all, index), start_of(all, index + 1), is_real ? slot : -1};
  }
};

// The last index from `first` up to `end` for which has_begun(index) holds, or `first` if there is none.
template <class HasBegun>
DEVICE int last_begun(int first, int end, HasBegun has_begun) {
  while (end - first > 1) {
    const int middle = first + (end - first) / 2;
    if (has_begun(middle)) {
      first = middle;
    } else {
      end = middle;
    }
  }
  return first;
}

}  // namespace vllm_rocm
