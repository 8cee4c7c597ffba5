// The experts' kernels of one weight format. The build compiles this once for each line of gemm/formats/list.h.
#pragma once

#include "gemm/launch_tile.h"
#include "moe/skinny.h"
#include "moe/tiled.h"

namespace vllm_rocm {

template <class Entry, class T, MainLoop Loop, int Tokens, int Rows, int Depth, int LoadWords = 4>
struct SkinnyExpertsOf
    : SkinnyExpertKernel<typename Entry::template Reader<T, LoadWords>,
                         GemmKernel<T, typename Entry::template Reader<T, LoadWords>, Loop, Tokens, Rows, Depth>> {};

template <class Entry, class T, MainLoop Loop, int Tokens, int Rows>
struct TiledExpertsOf : TiledExpertKernel<T, TiledReader<Entry, T>, Loop, Tokens, Rows> {};

}  // namespace vllm_rocm

#define VLLM_ROCM_EXPERT_KERNELS(Entry, prefix)                                                                  \
  namespace vllm_rocm {                                                                                          \
  VLLM_ROCM_NAME_KERNEL(expert_##prefix##dot_gemm, SkinnyExpertsOf, Entry, MainLoop::kDot)                       \
  VLLM_ROCM_NAME_KERNEL(expert_##prefix##matrix_gemm, SkinnyExpertsOf, Entry, MainLoop::kMatrix)                 \
  VLLM_ROCM_NAME_KERNEL(expert_##prefix##column_gemm, SkinnyExpertsOf, Entry, MainLoop::kColumns)                \
  VLLM_ROCM_NAME_KERNEL(expert_##prefix##exchange_gemm, SkinnyExpertsOf, Entry, MainLoop::kExchange)             \
  VLLM_ROCM_NAME_KERNEL(expert_##prefix##tiled_gemm, TiledExpertsOf, Entry, MainLoop::kTiled)                    \
  VLLM_ROCM_NAME_KERNEL(expert_##prefix##dot_tiled_gemm, TiledExpertsOf, Entry, MainLoop::kDotTiled)             \
  template <>                                                                                                    \
  void launch_experts<Entry>(const ExpertPlan& plan, DType dtype, const ExpertArgs& args, const Queue& queue) {  \
    if (plan.tile().is_tiled()) {                                                                                \
      launch_tile<Entry, TileKind::kTiledExperts, expert_##prefix##tiled_gemm, expert_##prefix##dot_tiled_gemm>( \
          plan, dtype, args, queue);                                                                             \
    } else {                                                                                                     \
      launch_tile<Entry, TileKind::kSkinnyExperts, expert_##prefix##dot_gemm, expert_##prefix##matrix_gemm,      \
                  expert_##prefix##column_gemm, expert_##prefix##exchange_gemm>(plan, dtype, args, queue);       \
    }                                                                                                            \
  }                                                                                                              \
  }
