// A skinny GEMM kernel is a scheduler, a prologue, a main loop and an epilogue. Its weight is dense.
#pragma once

#include "gemm/epilogue.h"
#include "gemm/skinny/dot_loop.h"
#include "gemm/skinny/matrix_loop.h"
#include "gemm/skinny/prologue.h"
#include "gemm/skinny/scheduler.h"
#include "platform/launch.h"

namespace vllm_rocm {

// T is the type of X and of W.
template <class T, MainLoop Loop, bool Normed, int Tokens, int Rows, int Depth>
struct GemmKernel {
  using Args = GemmArgs;
  using Activation = T;
  static constexpr GemmTile kTile = listed({kDense, Loop, Tokens, Rows, Depth});
  static constexpr int kMaxThreads = kTile.max_threads;
  static constexpr bool kUsesMatrix = Loop != MainLoop::kDot;
  template <class G>
  static constexpr bool kRunsOn = tile_runs_on(kTile, G::kSimd);

  // The main loop reads these, and kTile, as its Config.
  static constexpr int kTokens = Tokens;
  static constexpr int kRows = Rows;
  // Small tiles have registers to spare for the address of each row.
  static constexpr bool kPinsAddresses = Tokens * Rows <= 256 || (Tokens == 32 && Rows == 16);

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    using Scheduler = DenseScheduler<G, Tokens, Rows>;
    using Prologue = std::conditional_t<Normed, NormPrologue<G, T>, IdentityPrologue>;
    using Main = std::conditional_t<kUsesMatrix, MatrixLoop<G, GemmKernel, Prologue>, DotLoop<G, GemmKernel, Prologue>>;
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

}  // namespace vllm_rocm
