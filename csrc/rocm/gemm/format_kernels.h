// The GEMM kernels of one weight format. The build compiles this once for each line of formats/list.h.
#pragma once

#include "gemm/dequantize.h"
#include "gemm/launch_tile.h"
#include "gemm/skinny/kernel.h"
#include "gemm/tiled/kernel.h"

namespace vllm_rocm {

template <class Entry, class T, MainLoop Loop>
using SkinnyValue = std::conditional_t<Loop == MainLoop::kDot, typename Entry::template DotValue<T>, T>;

template <class Entry, class T, MainLoop Loop, bool Normed, int Tokens, int Rows, int Depth, int LoadWords = 4>
struct SkinnyKernelOf : GemmKernel<T, typename Entry::template Reader<SkinnyValue<Entry, T, Loop>, LoadWords>, Loop,
                                   Tokens, Rows, Depth, Normed> {};

template <class Entry, class T, MainLoop Loop, int Tokens, int Rows>
struct TiledKernelOf : TiledKernel<T, TiledReader<Entry, T>, Loop, Tokens, Rows> {};

// A load that decodes to one vector of eight values.
template <class Entry, class T>
struct DequantizeKernelOf : DequantizeKernel<typename Entry::template Reader<f16, Entry::kTraits.weight_bits / 4>, T> {
};

}  // namespace vllm_rocm

// These structs give the kernels the names that plans, tuning tables, profilers and the audit show. Only those with a
// tile in the entry are compiled.
#define VLLM_ROCM_GEMM_KERNELS(Entry, prefix)                                                                         \
  namespace vllm_rocm {                                                                                               \
  VLLM_ROCM_NAME_KERNEL(prefix##dot_gemm, SkinnyKernelOf, Entry, MainLoop::kDot, false)                               \
  VLLM_ROCM_NAME_KERNEL(prefix##matrix_gemm, SkinnyKernelOf, Entry, MainLoop::kMatrix, false)                         \
  VLLM_ROCM_NAME_KERNEL(prefix##column_gemm, SkinnyKernelOf, Entry, MainLoop::kColumns, false)                        \
  VLLM_ROCM_NAME_KERNEL(prefix##exchange_gemm, SkinnyKernelOf, Entry, MainLoop::kExchange, false)                     \
  VLLM_ROCM_NAME_KERNEL(normed_##prefix##dot_gemm, SkinnyKernelOf, Entry, MainLoop::kDot, true)                       \
  VLLM_ROCM_NAME_KERNEL(normed_##prefix##matrix_gemm, SkinnyKernelOf, Entry, MainLoop::kMatrix, true)                 \
  VLLM_ROCM_NAME_KERNEL(normed_##prefix##column_gemm, SkinnyKernelOf, Entry, MainLoop::kColumns, true)                \
  VLLM_ROCM_NAME_KERNEL(normed_##prefix##exchange_gemm, SkinnyKernelOf, Entry, MainLoop::kExchange, true)             \
  VLLM_ROCM_NAME_KERNEL(prefix##tiled_gemm, TiledKernelOf, Entry, MainLoop::kTiled)                                   \
  VLLM_ROCM_NAME_KERNEL(prefix##dot_tiled_gemm, TiledKernelOf, Entry, MainLoop::kDotTiled)                            \
  template <>                                                                                                         \
  void launch_gemm<Entry>(const GemmPlan& plan, bool normed, DType dtype, const GemmArgs& args, const Queue& queue) { \
    if (plan.tile().is_tiled()) {                                                                                     \
      launch_tile<Entry, TileKind::kTiled, prefix##tiled_gemm, prefix##dot_tiled_gemm>(plan, dtype, args, queue);     \
    } else if (normed) {                                                                                              \
      launch_tile<Entry, TileKind::kNormed, normed_##prefix##dot_gemm, normed_##prefix##matrix_gemm,                  \
                  normed_##prefix##column_gemm, normed_##prefix##exchange_gemm>(plan, dtype, args, queue);            \
    } else {                                                                                                          \
      launch_tile<Entry, TileKind::kSkinny, prefix##dot_gemm, prefix##matrix_gemm, prefix##column_gemm,               \
                  prefix##exchange_gemm>(plan, dtype, args, queue);                                                   \
    }                                                                                                                 \
  }                                                                                                                   \
  }

#define VLLM_ROCM_DEQUANTIZE_KERNEL(Entry, prefix)                                                    \
  namespace vllm_rocm {                                                                               \
  template <class T>                                                                                  \
  struct prefix##dequantize : DequantizeKernelOf<Entry, T> {};                                        \
  template <>                                                                                         \
  void launch_dequantize<Entry>(const Geometry& geometry, DType dtype, const DequantizeArgs& args,    \
                                const Queue& queue) {                                                 \
    with_half_type(dtype, [&]<class T>(T) { launch<prefix##dequantize<T>>(geometry, args, queue); }); \
  }                                                                                                   \
  }
