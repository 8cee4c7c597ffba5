// Turns a checked product and its plan into the block GEMM's arguments.
#pragma once

#include "gemm/block/launch.h"
#include "gemm/block/plan.h"

namespace vllm_rocm {

// What a plain product and that of experts have in common. The source is one weight with no gate.
inline BlockArgs block_args_of(const GemmArgs& gemm, const GemmProblem& problem, const GemmChoice& choice,
                               const Geometry& geometry, const Arch& arch) {
  BlockArgs args{};
  args.x = gemm.x;
  args.source = {gemm.w.data, gemm.w.data, 0, gemm.type, gemm.type};
  args.w_stride = gemm.w.stride;
  args.vectors = static_cast<uint32_t>(problem.k / kVectorColumns);
  args.rows = static_cast<uint32_t>(problem.m >> problem.gated);
  args.blocks = static_cast<uint32_t>(geometry.blocks);
  args.k_waves = static_cast<uint8_t>(choice.waves);
  args.waves = static_cast<uint8_t>(geometry.threads / arch.wave);
  args.block_rows = static_cast<uint8_t>(block_rows_of(kGemmTiles[choice.tile], problem));
  args.tile_rows_log2 = static_cast<uint8_t>(floor_log2(kTileRows >> problem.splits_row_tiles));
  args.gating = problem.gates_by_team ? Gating::kByTeam : problem.gated ? Gating::kApart : Gating::kNone;
  args.has_bias = gemm.out.bias.data;
  args.tokens = static_cast<int>(problem.n);
  args.groups = gemm.groups;
  args.norm = gemm.norm;
  args.out = gemm.out;
  return args;
}

inline void launch_block(const GemmChoice& choice, const Geometry& geometry, const BlockArgs& args,
                         const Queue& queue) {
  with_quantized_format(kGemmTiles[choice.tile].format,
                        [&]<class Format>(Format) { launch_block_gemm<Format>(choice, geometry, args, queue); });
}

}  // namespace vllm_rocm
