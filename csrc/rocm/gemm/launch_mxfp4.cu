#include "gemm/dequantize.h"
#include "gemm/formats/mxfp4.h"
#include "gemm/kernel.h"
#include "gemm/launch_tile.h"

namespace vllm_rocm {

// The codes decode to fp16 in fewer instructions than to bf16, and an FMA takes either.
template <class T, MainLoop Loop, bool Normed, int Tokens, int Rows, int Depth, int LoadWords>
struct Mxfp4Kernel : GemmKernel<T, Mxfp4Format<std::conditional_t<Loop == MainLoop::kDot, f16, T>, LoadWords>, Loop,
                                Tokens, Rows, Depth, Normed> {};

// These give the kernels the names that plans, profilers and the audit show.
template <class T, int... Tile>
struct mxfp4_dot_gemm : Mxfp4Kernel<T, MainLoop::kDot, false, Tile...> {};
template <class T, int... Tile>
struct mxfp4_matrix_gemm : Mxfp4Kernel<T, MainLoop::kMatrix, false, Tile...> {};
template <class T, int... Tile>
struct mxfp4_column_gemm : Mxfp4Kernel<T, MainLoop::kColumns, false, Tile...> {};
template <class T, int... Tile>
struct mxfp4_exchange_gemm : Mxfp4Kernel<T, MainLoop::kExchange, false, Tile...> {};
template <class T, int... Tile>
struct normed_mxfp4_dot_gemm : Mxfp4Kernel<T, MainLoop::kDot, true, Tile...> {};
template <class T, int... Tile>
struct normed_mxfp4_matrix_gemm : Mxfp4Kernel<T, MainLoop::kMatrix, true, Tile...> {};
template <class T, int... Tile>
struct normed_mxfp4_column_gemm : Mxfp4Kernel<T, MainLoop::kColumns, true, Tile...> {};
template <class T, int... Tile>
struct normed_mxfp4_exchange_gemm : Mxfp4Kernel<T, MainLoop::kExchange, true, Tile...> {};
template <class T>
struct mxfp4_dequantize : DequantizeKernel<Mxfp4Format<f16, 1>, T> {};

FormatLaunchers mxfp4_launchers() {
  return {
      launch_tile<kMxfp4, TileKind::kSkinny, mxfp4_dot_gemm, mxfp4_matrix_gemm, mxfp4_column_gemm, mxfp4_exchange_gemm>,
      launch_tile<kMxfp4, TileKind::kNormed, normed_mxfp4_dot_gemm, normed_mxfp4_matrix_gemm, normed_mxfp4_column_gemm,
                  normed_mxfp4_exchange_gemm>,
      launch_dequantize<mxfp4_dequantize>};
}

}  // namespace vllm_rocm
