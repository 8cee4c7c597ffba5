// An expert's product with many pairs, on the tiled GEMM's main loop.
// Its gate and up share a wave as they do there.
#pragma once

#include "gemm/tiled/kernel.h"
#include "moe/experts.h"
#include "moe/pairs.h"

namespace vllm_rocm {

// `Rows` are those of one wave. Neighbouring workgroups take the same pairs, and neighbouring slots the same expert.
template <class G, int Tokens, int Rows>
class ExpertTileScheduler {
 public:
  DEVICE ExpertTileScheduler(const ExpertArgs& args, Block block)
      : args_(args), pairs_(args, args.row_blocks.divide(block.index)), row_block_(args.row_block_of(block)) {}

  DEVICE const TilePairs<G, Tokens>& pairs() const { return pairs_; }

  DEVICE int column(uint32_t r, bool is_gated) const {
    const uint32_t row = row_block_ * (kTiledWaves * Rows) + r;
    return is_gated ? gated_row<Rows>(row) : row;
  }

  // The rest is what the main loop asks of DenseTileScheduler.

  DEVICE int tokens() const { return pairs_.tokens(); }
  DEVICE int split() const { return 0; }
  DEVICE uint32_t first_stage(int split, uint32_t stages) const { return split * stages; }
  DEVICE uint32_t x_row(int t) const { return pairs_.x_row(args_, t); }

  template <class Stage>
  DEVICE typename Stage::Row weight_row(uint32_t r, bool is_second_half) const {
    const bool is_gated = args_.gemm.is_gated;
    const bool is_up = is_gated && is_second_half;
    const uint32_t row = row_in_expert(args_, column(r, is_gated), is_up);
    if constexpr (std::is_same_v<typename Stage::Row, DenseRow>) {
      return dense_expert_row(args_, pairs_.expert(), row, true);
    } else {
      // Up may be a weight of its own.
      const GemmArgs& gemm = args_.gemm;
      WeightPart own{gemm.w.data, nullptr, 0, 0, 0, gemm.type};
      own.take_if(is_up, gemm.later_parts[0]);
      return Stage::row(gemm, own.w, own.type, pairs_.expert() * args_.expert_rows + row);
    }
  }

 private:
  const ExpertArgs& args_;
  const TilePairs<G, Tokens> pairs_;
  const uint32_t row_block_;
};

// Calls f(c, first element of the pair's row) for each of this lane's tokens.
template <class Products, class Scheduler, class F>
DEVICE void for_each_pair(const EpilogueArgs& out, const Scheduler& scheduler, F f) {
  UNROLL
  for (int c = 0; c < Products::kLaneTokens; ++c) {
    if (Products::token(c) < scheduler.tokens()) {
      f(c, int64_t{scheduler.pairs().pair(Products::token(c))} * out.m);
    }
  }
}

template <class T, class Loop, class Scheduler, class Products>
DEVICE void store_activations(const ExpertArgs& args, const Scheduler& scheduler, const Products& products) {
  constexpr int kColumns = Products::kLaneRows / 2;
  const EpilogueArgs& out = args.gemm.out;
  float biases[kColumns][2];
  unrolled<kColumns, 2>([&](int i, int is_up) INLINE_LAMBDA {
    const uint32_t row = row_in_expert(args, scheduler.column(Loop::row(i), true), is_up);
    biases[i][is_up] = expert_bias(out, scheduler.pairs().expert(), row);
  });
  for_each_pair<Products>(out, scheduler, [&](int c, int64_t first) INLINE_LAMBDA {
    UNROLL
    for (int i = 0; i < kColumns; ++i) {
      if (const int column = scheduler.column(Loop::row(i), true); column < out.m) {
        const float gate = products.sum(i, c) + biases[i][0];
        const float up = products.sum(kColumns + i, c) + biases[i][1];
        out.y[first + column] = narrow<T>(gated(out.activation, gate, up)).bits;
      }
    }
  });
}

template <class Loop, class Scheduler, class Products>
DEVICE void store_sums(const EpilogueArgs& out, const Scheduler& scheduler, const Products& products) {
  for_each_pair<Products>(out, scheduler, [&](int c, int64_t first) INLINE_LAMBDA {
    UNROLL
    for (int i = 0; i < Products::kLaneRows; ++i) {
      if (const int column = scheduler.column(Loop::row(i), false); column < out.m) {
        out.partials[first + column] = products.sum(i, c);
      }
    }
  });
}

template <class T, class Format, MainLoop Loop, int Tokens, int Rows, int Span = 0>
struct TiledExpertKernel : TiledKernel<T, Format, Loop, Tokens, Rows, Span> {
  using Args = ExpertArgs;

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    using Main = TiledLoop<G, T, Format, TiledKernel<T, Format, Loop, Tokens, Rows, Span>>;
    const ExpertTileScheduler<G, Tokens, Rows> scheduler(args, block);
    if (!scheduler.tokens()) {
      return;
    }
    typename Main::Products products;
    Main(args.gemm, scheduler).run(scheduler, products);
    const Args& later = reread_arguments(args);
    if (later.gemm.is_gated) {
      store_activations<T, Main>(later, scheduler, products);
    } else {
      store_sums<Main>(later.gemm.out, scheduler, products);
    }
  }
};

}  // namespace vllm_rocm
