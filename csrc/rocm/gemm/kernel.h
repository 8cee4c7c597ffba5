// A GEMM kernel is a scheduler, a prologue, a main loop over a weight format, and an epilogue.
#pragma once

#include "gemm/dot_loop.h"
#include "gemm/epilogue.h"
#include "gemm/matrix_loop.h"
#include "gemm/prologue.h"
#include "gemm/scheduler.h"
#include "platform/launch.h"

namespace vllm_rocm {

template <class Format, MainLoop Loop, int Tokens, int Rows, int Depth, bool Normed = false>
struct GemmKernel {
  using Args = GemmArgs;
  static constexpr GemmTile kTile = listed({Format::kTraits, Loop, Tokens, Rows, Depth, Format::kLoadWords});
  static constexpr int kMaxThreads = kTile.max_threads;
  static constexpr bool kUsesMatrix = Loop != MainLoop::kDot;
  template <class G>
  static constexpr bool kRunsOn = tile_runs_on(kTile, G::kSimd);

  // The main loop reads these, and kTile, as its Config.
  static constexpr MainLoop kLoop = Loop;
  static constexpr int kTokens = Tokens;
  static constexpr int kRows = Rows;
  // Small tiles have registers to spare for the address of each row.
  static constexpr bool kPinsAddresses = Tokens * Rows <= 256 || (Tokens == 32 && Rows == 16);

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    using Scheduler = DenseScheduler<G, Tokens, Rows>;
    using Prologue = std::conditional_t<Normed, NormPrologue<G, typename Format::Activation>, IdentityPrologue>;
    using Main = std::conditional_t<kUsesMatrix, MatrixLoop<G, Format, GemmKernel, Prologue>,
                                    DotLoop<G, Format, GemmKernel, Prologue>>;
    using Sums = TeamSums<G, Tokens, Rows, kMaxThreads>;
    const Prologue prologue(args);
    const Scheduler scheduler(args, block);
    Main(args, scheduler, prologue).run(scheduler, prologue, Sums(args.choice));
    block_barrier();
    // The tile is worked out afresh, so that none of it holds a register during the main loop.
    const Args& later = reread_arguments(args);
    epilogue(later, Scheduler(later, block), prologue, Sums(later.choice));
  }
};

// Calls f(T{}, index) with the element type of `dtype`, and the plan's row of kGemmTiles as a compile-time constant.
// f is instantiated for every row of `Format` and every dtype that the row takes, and for nothing else.
template <const WeightFormat& Format, class F>
void with_tile(const GemmPlan& plan, DType dtype, const F& f) {
  with_index<std::size(kGemmTiles)>(plan.choice.tile, [&](auto row) {
    with_index<std::size(kGemmDtypes)>(index_of(kGemmDtypes, dtype), [&](auto type) {
      constexpr GemmTile kTile = kGemmTiles[decltype(row)::value];
      constexpr DType kDtype = kGemmDtypes[decltype(type)::value];
      if constexpr (kTile.format == Format && kTile.takes(kDtype)) {
        f(TypeOf<kDtype>{}, row);
      } else {
        throw std::logic_error("a plan names a tile that has no kernel for its format and dtype");
      }
    });
  });
}

}  // namespace vllm_rocm
