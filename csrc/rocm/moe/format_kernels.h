// The experts' tiled kernels of one weight format. The build compiles this once for each line of gemm/formats/list.h.
#pragma once

#include "gemm/launch_tile.h"
#include "moe/tiled.h"

#define VLLM_ROCM_EXPERT_KERNELS(Format, prefix)                                                                \
  namespace vllm_rocm {                                                                                         \
  VLLM_ROCM_NAME_KERNEL(expert_##prefix##tiled_gemm, TiledExpertKernel, Format, MainLoop::kTiled)               \
  VLLM_ROCM_NAME_KERNEL(expert_##prefix##dot_tiled_gemm, TiledExpertKernel, Format, MainLoop::kDotTiled)        \
  template <>                                                                                                   \
  void launch_tiled_experts<Format>(const ExpertPlan& plan, const ExpertArgs& args, const Queue& queue) {       \
    launch_tile<Format, TileKind::kTiledExperts, expert_##prefix##tiled_gemm, expert_##prefix##dot_tiled_gemm>( \
        plan, args.gemm.out.dtype, args, queue);                                                                \
  }                                                                                                             \
  }
