// A product in which each head has a weight of its own, as latent attention has on both sides of its cache. The grid's
// second dimension counts the heads, and within one the skinny GEMM's parts see an ordinary product.
#pragma once

#include "gemm/formats/dense.h"
#include "gemm/skinny/kernel.h"

namespace vllm_rocm {

template <class T>
struct gemm_by_head {
  using Args = ByHeadArgs;
  static constexpr int kMaxThreads = kByHeadThreads;
  static constexpr bool kUsesMatrix = true;

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    constexpr GemmTile kTile = by_head_tile(G::kSimd);
    constexpr int kTeamsLog2 = floor_log2(kByHeadThreads / G::kWave);
    using Config = GemmKernel<T, kTile.loop, false, kTile.tokens, kTile.rows, kTile.depth>;
    using Main = std::conditional_t<Config::kUsesMatrix, MatrixLoop<G, Config, IdentityPrologue>,
                                    DotLoop<G, Config, IdentityPrologue>>;
    GemmArgs gemm{};
    gemm.x = {args.x.data + block.split * args.x_head_stride, args.x.stride};
    gemm.w = {args.w.data + block.split * args.w_head_stride, args.w.stride};
    gemm.k = args.k;
    gemm.rows = args.m;
    gemm.choice.teams_log2 = kTeamsLog2;
    gemm.token_tiles_log2 = args.token_tiles_log2;
    gemm.out.y = args.y + block.split * args.y_head_stride;
    gemm.out.y_stride = args.y_stride;
    gemm.out.dtype = std::is_same_v<T, f16> ? DType::kF16 : DType::kBf16;
    gemm.out.n = args.n;
    const IdentityPrologue prologue(gemm);
    const DenseScheduler<G, kTile.tokens, kTile.rows> scheduler(gemm, {block.index, 0});
    const TeamSums<G, kTile.tokens, kTile.rows, kMaxThreads> sums(gemm.choice);
    Main(gemm, scheduler, prologue).run(scheduler, prologue, sums);
    block_barrier();
    epilogue(gemm, scheduler, prologue, sums);
  }
};

}  // namespace vllm_rocm
