// The block GEMM's loop over k for the two-level types. A wave branches once, to the loop of its weight's type.
#pragma once

#include "gemm/block/x_staged.h"
#include "gemm/two_level/dot_loop.h"
#include "gemm/two_level/matrix_loop.h"
#include "gemm/two_level/x_prepared.h"

namespace vllm_rocm {

// X for a token or a few, which a wave brings into its own LDS as x_block.h has it.
template <class G, int Tokens>
class XStagedByChunk : public XStaged<G, Tokens, ChunkOrder<G::kSimd.k_groups>, 16 * kPreparedVectors> {
  using Base = XStaged<G, Tokens, ChunkOrder<G::kSimd.k_groups>, 16 * kPreparedVectors>;

 public:
  template <class XRow>
  DEVICE XStagedByChunk(const BlockArgs& args, char* lds, const XRow& x_row) : Base(args, lds, x_row) {}

  template <XSums Sums>
  DEVICE void arrive(bool is_tail) {
    Base::arrive(is_tail, [](char* block, const FittedVector& x) INLINE_LAMBDA { store_x_block<G, Sums>(block, x); });
  }

  // As XPrepared has them. On the matrix unit there is one token.
  DEVICE auto extras(int d, int) const { return Base::operand(d, 4, 0, false); }

  template <class Operand>
  static DEVICE float factor(const Operand& extras, int) {
    return bit_cast<float>(extras.vector[0][0].word[2]);
  }
};

template <class G, class Config>
class TwoLevelMainLoop {
  static constexpr GemmTile kTile = Config::kTile;
  static constexpr int kDepth = pipeline_depth(kTile, G::kSimd);

  template <class Decoder>
  using Loop = std::conditional_t<Config::kUsesMatrix, TwoLevelMatrixLoop<G, Decoder, Config>,
                                  TwoLevelDotLoop<G, Decoder, Config>>;

 public:
  using X = std::conditional_t<kTile.stages_x(), XStagedByChunk<G, kTile.tokens>, XPrepared<G, kTile.tokens, kDepth>>;

  std::conditional_t<Config::kUsesMatrix, MatrixSums<G, Config>, DotSums<G, Config>> sums;

  // Any iteration may be the last. A copy of each loop for that one would double the time that these take to compile.
  DEVICE void run(const BlockArgs& args, const RowRange& range, X& x, uint32_t first) {
    with_decoder(range.source.type.index(), [&](auto type) INLINE_LAMBDA {
      using Own = Loop<typename decltype(type)::type>;
      Own loop(args, range);
      NO_UNROLL
      for (uint32_t iteration = first; iteration * (kDepth * kStepVectors) < args.vectors; iteration += args.k_waves) {
        x.fetch_before_weights(iteration, true);
        loop.fetch(iteration);
        x.fetch_after_weights(iteration, true);
        keep_loads_above();
        scheduling_barrier();
        x.template arrive<Own::kXSums>(true);
        loop.multiply(sums, x);
      }
    });
  }
};

}  // namespace vllm_rocm
