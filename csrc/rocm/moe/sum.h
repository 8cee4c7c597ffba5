// Adds the weighted sums of each token's pairs, in their order. A thread has a few adjacent columns of one token.
#pragma once

#include "gemm/block/split_norm.h"
#include "moe/experts.h"
#include "moe/pairs.h"

namespace vllm_rocm {

struct sum_pairs {
  using Args = SumArgs;
  static constexpr int kMaxThreads = kSumThreads;
  static constexpr bool kUsesMatrix = false;
  static constexpr bool kSpendsRegisters = true;

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    constexpr int kBatch = 4;  // Pairs whose loads are in flight together.
    const auto& [pairs, out, shared, next_norm] = args;
    const uint32_t token_blocks = (out.m - 1u) / (kSumThreads * kSumColumns) + 1;
    const uint32_t token = block.index / token_blocks;
    const int own_column = (block.index % token_blocks * kSumThreads + thread_index()) * kSumColumns;
    // A thread beyond the row repeats the last columns, since the norm's sum needs whole waves.
    const int column = min_of(own_column, out.m - kSumColumns);
    const int64_t at = own_column < out.m ? int64_t{token} * out.m + column : -1;
    float firsts[kSumColumns];
    uint32_t norm_weights[kSumColumns];
    UNROLL
    for (int j = 0; j < kSumColumns; ++j) {
      norm_weights[j] = next_norm.weight ? next_norm.weight[column + j] : 0;
      firsts[j] = first_term(out, shared, token, column + j);
    }
    if (shared.has_pairs) {
      const Sums own = Sums::read(row_of(args, pairs.count + token), column);
      UNROLL
      for (int j = 0; j < kSumColumns; ++j) {
        firsts[j] += shared_weight(shared, token) * own[j];
      }
    }
    float sums[kSumColumns] = {};
    const uint32_t end = (token + 1) * pairs.top_k;
    NO_UNROLL
    for (uint32_t first = token * pairs.top_k; first < end; first += kBatch) {
      Term terms[kBatch];
      UNROLL
      for (int i = 0; i < kBatch; ++i) {
        terms[i] = term_of(args, min_of(first + i, end - 1), column);
      }
      UNROLL
      for (int i = 0; i < kBatch; ++i) {
        // A bad id's row was never written.
        if (first + i < end && terms[i].expert != kNoExpert) {
          add(out, terms[i], column, sums);
        }
      }
    }
    UNROLL
    for (int j = 0; j < kSumColumns; ++j) {
      const uint16_t y = narrow_half(sums[j] + firsts[j], out.dtype);
      sums[j] = widen_half(y, out.dtype);
      if (at >= 0) {
        out.y[at + j] = y;
      }
    }
    if (next_norm.weight) {
      prepare_norm<G>(next_norm, at, sums, norm_weights);
    }
  }

 private:
  using Sums = Elements<float, kSumColumns>;

  struct Term {
    Sums sums;
    uint32_t expert;
    float weight;
  };

  static DEVICE const char* row_of(const Args& args, uint32_t pair) {
    return reinterpret_cast<const char*>(args.out.partials + int64_t{pair} * args.out.m);
  }

  static DEVICE Term term_of(const Args& args, uint32_t pair, int column) {
    return {Sums::read(row_of(args, pair), column), expert_of(args.pairs, pair), weight_of(args.pairs, pair)};
  }

  static DEVICE void add(const EpilogueArgs& out, const Term& term, int column, float (&sums)[kSumColumns]) {
    UNROLL
    for (int j = 0; j < kSumColumns; ++j) {
      sums[j] += term.weight * (term.sums[j] + expert_bias(out, term.expert, column + j));
    }
  }
};

}  // namespace vllm_rocm
