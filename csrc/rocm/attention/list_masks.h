// Turns each token's list of slots into a mask of its sequence's positions, so that prefill can attend to the lists.
//
// A workgroup has one token, and a thread makes a word at a time. The table and the list both ascend, so the thread
// searches the list once, and then walks along both.
#pragma once

#include "attention/scheduler.h"
#include "platform/wave.h"

namespace vllm_rocm {

struct mask_lists {
  using Args = AttentionArgs;
  static constexpr int kMaxThreads = kMaskThreads;
  static constexpr bool kUsesMatrix = true;
  template <class G>
  static constexpr bool kRunsOn = G::kSimd.has_matrix();

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    const ListMasks& masks = args.list_masks;
    const int token = block.index;
    const int sequence = Queries::last_up_to(args, token, [&](int s) INLINE_LAMBDA { return Queries::start(args, s); });
    const Queries queries = Queries::of(args, sequence);
    const int length = min_of(max_of(args.lengths[sequence], 0), args.key_capacity);
    const int count = min_of(masks.list_lengths[token], masks.list_width);
    const int seen = count > 0 ? min_of(length - (queries.first_token + queries.count - token) + 1, length) : 0;
    const int* const table = args.table + sequence * args.table_stride;
    const int* const list = masks.lists + token * masks.list_stride;

    for (int word = thread_index(); word < masks.words; word += kMaskThreads) {
      const int first = kMaskBits * word;
      uint32_t bits = 0;
      if (first < seen) {
        int next = first_at_least(list, count, table[first]);
        for (int bit = 0; bit < min_of(seen - first, int{kMaskBits}); ++bit) {
          const bool is_listed = (list[min_of(next, count - 1)] == table[first + bit]) & (next < count);
          bits |= uint32_t{is_listed} << bit;
          next += is_listed;
        }
      }
      masks.bits[int64_t{token} * masks.words + word] = bits;
    }
  }

 private:
  static DEVICE int first_at_least(const int* list, int count, int slot) {
    int first = 0;
    for (int end = count; first < end;) {
      const int middle = (first + end) / 2;
      if (list[middle] < slot) {
        first = middle + 1;
      } else {
        end = middle;
      }
    }
    return first;
  }
};

}  // namespace vllm_rocm
