// Reads the pairs' ids and weights, and finds the pairs of a workgroup's slot.
#pragma once

#include "moe/slots.h"
#include "platform/elements.h"
#include "platform/wave.h"

namespace vllm_rocm {

inline constexpr uint32_t kNoExpert = UINT32_MAX;

// A bad id, and a pair past the last, have no expert. There is no branch, so that several loads can be in flight.
DEVICE uint32_t expert_of(const Pairs& pairs, uint32_t pair) {
  const char* id = pairs.ids + size_t{min_of(pair, pairs.count - 1)} * pairs.id_bytes;
  const uint32_t low = load<uint32_t>(id);
  const uint32_t last_word = load<uint32_t>(id + pairs.id_bytes - 4);
  const uint32_t high = pairs.id_bytes == 8 ? last_word : 0;
  const bool is_valid = (pair < pairs.count) & (low < pairs.experts) & (high == 0);
  return is_valid ? low : kNoExpert;
}

DEVICE float weight_of(const Pairs& pairs, uint32_t pair) {
  return read_float(pairs.weights, pair, pairs.weight_dtype);
}

DEVICE float shared_weight(const SharedExpert& shared, int64_t token) {
  return shared.logits ? times_sigmoid(1.0f, shared.logits[token * shared.logit_stride]) : 1.0f;
}

// The wave calls use(i, read(i)) for each i from `first` to `end`, and for some beyond. Lanes take adjacent values.
template <class G, int Batch, class Read, class Use>
DEVICE void sweep(uint32_t first, uint32_t end, Read read, Use use) {
  NO_UNROLL
  for (uint32_t base = first; base < end; base += Batch * G::kWave) {
    uint32_t values[Batch];
    UNROLL
    for (int i = 0; i < Batch; ++i) {
      values[i] = read(base + i * G::kWave + lane_index<G>());
    }
    UNROLL
    for (int i = 0; i < Batch; ++i) {
      use(base + i * G::kWave + lane_index<G>(), values[i]);
    }
  }
}

// Up to `Tokens` pairs that share an expert. Every thread of the workgroup must make this, with the same slot unless
// the grouping is by token.
template <class G, int Tokens>
class TilePairs {
  static constexpr bool kIsAlwaysSorted = Tokens >= kMaxSkinnyTokens;

 public:
  DEVICE TilePairs(const ExpertSlots& args, uint32_t slot)
      : list_(reinterpret_cast<uint32_t*>(lds<char>() + args.list_offset)),
        is_listed_(kIsAlwaysSorted || (Tokens > 1 && args.grouping >= Grouping::kScanned)),
        slot_(slot) {
    if (kIsAlwaysSorted || (Tokens > 1 && args.grouping == Grouping::kSorted)) {
      take_sorted(args);
    } else {
      const uint32_t expert = uniform(expert_of(args.pairs, slot));
      expert_ = expert == kNoExpert ? 0 : expert;
      tokens_ = expert != kNoExpert;
      if (is_listed_) {
        scan(args, expert);
      }
    }
    if (is_listed_) {
      block_barrier();
    }
  }

  DEVICE uint32_t expert() const { return expert_; }
  DEVICE int tokens() const { return tokens_; }
  DEVICE bool is_listed() const { return is_listed_; }
  DEVICE uint32_t pair(int t) const { return is_listed_ ? list_[t] : slot_; }

  // Past its last token a tile repeats that one.
  DEVICE uint32_t x_row(const ExpertSlots& args, int t) const {
    return is_listed_ ? list_[Tokens + min_of(t, tokens_ - 1)]
                      : args.pairs_per_x_row.divide(min_of(slot_, args.pairs.count - 1));
  }

 private:
  DEVICE void put(const ExpertSlots& args, uint32_t t, uint32_t pair) const {
    list_[t] = pair;
    list_[Tokens + t] = args.pairs_per_x_row.divide(pair);
  }

  // A slot is a pair. Of the pairs that share an expert, the first of every `Tokens` takes those after it.
  DEVICE void scan(const ExpertSlots& args, uint32_t own) {
    uint32_t earlier = 0;
    uint32_t found = 0;
    const auto read = [&](uint32_t pair) INLINE_LAMBDA { return expert_of(args.pairs, pair); };
    sweep<G, 2>(0, args.pairs.count, read, [&](uint32_t pair, uint32_t expert) INLINE_LAMBDA {
      const bool joins = expert == own && pair >= slot_;
      const LaneCount joining = count_lanes<G>(joins);
      if (joins && found + joining.below < Tokens && wave_index<G>() == 0) {
        put(args, found + joining.below, pair);
      }
      found += joining.total;
      earlier += count_lanes<G>(expert == own && pair < slot_).total;
    });
    tokens_ = own == kNoExpert || earlier % Tokens ? 0 : min_of<int>(found, Tokens);
  }

  // Expert e's slots begin at starts[e] / Tokens + e. That leaves room for its tiles, and takes no sum over experts.
  DEVICE void take_sorted(const ExpertSlots& args) {
    const uint32_t* starts = args.sorted.starts;
    const uint32_t experts = args.pairs.experts;
    uint32_t begun = 0;
    const auto read = [&](uint32_t expert) INLINE_LAMBDA { return starts[min_of(expert, experts)]; };
    sweep<G, 4>(0, experts, read, [&](uint32_t expert, uint32_t start) INLINE_LAMBDA {
      begun += count_lanes<G>(expert < experts && start / Tokens + expert <= slot_).total;
    });
    expert_ = begun - 1;
    const uint32_t start = uniform(starts[expert_]);
    const int first = start + (slot_ - start / Tokens - expert_) * Tokens;
    tokens_ = max_of(min_of(uniform(starts[begun]) - first, Tokens), 0);
    if (thread_index() < tokens_) {
      put(args, thread_index(), args.sorted.order[first + thread_index()]);
    }
  }

  uint32_t* const list_;
  const bool is_listed_;
  const uint32_t slot_;
  uint32_t expert_;
  int tokens_;
};

}  // namespace vllm_rocm
