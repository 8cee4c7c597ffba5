// A dense expert's product with a few pairs, on the skinny GEMM's main loops.
//
//   gate and up      | team 0: gate rows | team 1: the same rows of up | team 2: the next gate rows ...
//   down             | team 0: rows      | team 1: the next rows ...
//   down, by token   | team 0: pair 0    | team 1: pair 1 ...                all for the same rows
//
// A team's waves split k between them, as in gemm/scheduler.h.
#pragma once

#include "gemm/skinny/kernel.h"
#include "moe/experts.h"
#include "moe/pairs.h"

namespace vllm_rocm {

template <class G, int Tokens, int Rows>
class ExpertScheduler {
 public:
  DEVICE ExpertScheduler(const ExpertArgs& args, Block block)
      : args_(args),
        team_(wave_index<G>() >> args.gemm.choice.k_waves_log2),
        pairs_(args, args.grouping == Grouping::kByToken ? team_ : args.row_blocks.divide(block.index)) {
    const GemmArgs& gemm = args.gemm;
    const uint32_t row_block = args.row_block_of(block);
    const uint32_t tile =
        args.grouping == Grouping::kByToken ? row_block : (row_block << gemm.choice.teams_log2) + team_;
    is_up_ = tile & gemm.is_gated;
    first_column_ = (tile >> gemm.is_gated) * Rows;
    first_iteration_ = wave_index<G>() & ((1 << gemm.choice.k_waves_log2) - 1);
  }

  DEVICE const TilePairs<G, Tokens>& pairs() const { return pairs_; }
  DEVICE uint32_t team() const { return team_; }
  DEVICE bool is_up() const { return is_up_; }
  DEVICE int column(int r) const { return first_column_ + r; }

  // The rest is what the main loops ask of DenseScheduler.

  DEVICE DenseRow weight_row(int r, bool pin) const {
    return dense_expert_row(args_, pairs_.expert(), row_in_expert(args_, column(r), is_up_), pin);
  }

  DEVICE uint32_t token(int t) const { return pairs_.x_row(args_, t); }
  DEVICE uint32_t k_iteration(int i) const { return first_iteration_ + (i << args_.gemm.choice.k_waves_log2); }

  DEVICE int iterations(uint32_t row_length, uint32_t iteration_length) const {
    const int in_row = static_cast<int>((row_length + iteration_length - 1) / iteration_length);
    const int last = pairs_.tokens() && first_column_ < args_.gemm.out.m ? in_row - 1 : -1;
    return ((last - first_iteration_) >> args_.gemm.choice.k_waves_log2) + 1;
  }

 private:
  const ExpertArgs& args_;
  const uint32_t team_;
  const TilePairs<G, Tokens> pairs_;
  bool is_up_;
  int first_column_;
  int first_iteration_;
};

// Stores each pair's activations, or its sums of down.
template <class Scheduler, class Sums>
DEVICE void store_pairs(const ExpertArgs& args, const Scheduler& scheduler, const Sums& sums) {
  const EpilogueArgs& out = args.gemm.out;
  const auto& pairs = scheduler.pairs();
  sums.for_each([&](int t, int r) INLINE_LAMBDA {
    const int column = scheduler.column(r);
    if (scheduler.is_up() || t >= pairs.tokens() || column >= out.m) {
      return;
    }
    const int64_t at = int64_t{pairs.pair(t)} * out.m + column;
    if (!args.gemm.is_gated) {
      out.partials[at] = sums.total(t, r);
      return;
    }
    const float gate = sums.total(t, r) + expert_bias(out, pairs.expert(), row_in_expert(args, column, false));
    const float up = sums.total(t, r, 1) + expert_bias(out, pairs.expert(), row_in_expert(args, column, true));
    out.y[at] = narrow_half(gated(out.activation, gate, up), out.dtype);
  });
}

// Each team weighs its own pair's sums, so that the loads for that overlap. One thread a column then adds them in
// order.
template <int Rows, class Scheduler, class Sums>
DEVICE void store_token(const ExpertArgs& args, const Scheduler& scheduler, const Sums& sums) {
  const EpilogueArgs& out = args.gemm.out;
  const auto& pairs = scheduler.pairs();
  float* terms = reinterpret_cast<float*>(lds<char>() + args.list_offset);
  const bool adds = thread_index() < Rows && scheduler.column(thread_index()) < out.m;
  const float first = adds ? first_term(out, args.shared, 0, scheduler.column(thread_index())) : 0.0f;
  sums.for_each([&](int t, int r) INLINE_LAMBDA {
    if (t > 0) {
      return;
    }
    float term = 0.0f;
    if (pairs.tokens()) {
      const float bias = expert_bias(out, pairs.expert(), row_in_expert(args, scheduler.column(r), false));
      term = weight_of(args.pairs, scheduler.team()) * (sums.total(0, r) + bias);
    }
    terms[scheduler.team() * Rows + r] = term;
  });
  block_barrier();
  if (const int r = thread_index(); adds) {
    float sum = 0.0f;
    for (uint32_t pair = 0; pair < args.pairs.top_k; ++pair) {
      sum += terms[pair * Rows + r];
    }
    out.y[scheduler.column(r)] = narrow_half(sum + first, out.dtype);
  }
}

// `Config` is the dense kernel with the same tile.
template <class Config>
struct SkinnyExpertKernel : Config {
  using Args = ExpertArgs;

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    using Main = std::conditional_t<Config::kUsesMatrix, MatrixLoop<G, Config, IdentityPrologue>,
                                    DotLoop<G, Config, IdentityPrologue>>;
    using Sums = TeamSums<G, Config::kTokens, Config::kRows, Config::kMaxThreads>;
    const ExpertScheduler<G, Config::kTokens, Config::kRows> scheduler(args, block);
    if (!scheduler.pairs().tokens() && args.grouping != Grouping::kByToken) {
      return;
    }
    const IdentityPrologue prologue(args.gemm);
    Main(args.gemm, scheduler, prologue).run(scheduler, prologue, Sums(args.gemm.choice));
    block_barrier();
    const Args& later = reread_arguments(args);
    if (later.grouping == Grouping::kByToken) {
      store_token<Config::kRows>(later, scheduler, Sums(later.gemm.choice));
    } else {
      store_pairs(later, scheduler, Sums(later.gemm.choice));
    }
  }
};

}  // namespace vllm_rocm
