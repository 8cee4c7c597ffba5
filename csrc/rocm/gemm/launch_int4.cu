#include "gemm/dequantize.h"
#include "gemm/formats/int4.h"
#include "gemm/kernel.h"
#include "gemm/launch_tile.h"

namespace vllm_rocm {

template <class T, MainLoop Loop, bool Normed, int Tokens, int Rows, int Depth, int LoadWords>
struct Int4Kernel : GemmKernel<T, Int4Format<T, LoadWords>, Loop, Tokens, Rows, Depth, Normed> {};

// These give the kernels the names that plans, profilers and the audit show.
template <class T, int... Tile>
struct int4_dot_gemm : Int4Kernel<T, MainLoop::kDot, false, Tile...> {};
template <class T, int... Tile>
struct int4_matrix_gemm : Int4Kernel<T, MainLoop::kMatrix, false, Tile...> {};
template <class T, int... Tile>
struct int4_column_gemm : Int4Kernel<T, MainLoop::kColumns, false, Tile...> {};
template <class T, int... Tile>
struct int4_exchange_gemm : Int4Kernel<T, MainLoop::kExchange, false, Tile...> {};
template <class T, int... Tile>
struct normed_int4_dot_gemm : Int4Kernel<T, MainLoop::kDot, true, Tile...> {};
template <class T, int... Tile>
struct normed_int4_matrix_gemm : Int4Kernel<T, MainLoop::kMatrix, true, Tile...> {};
template <class T, int... Tile>
struct normed_int4_column_gemm : Int4Kernel<T, MainLoop::kColumns, true, Tile...> {};
template <class T, int... Tile>
struct normed_int4_exchange_gemm : Int4Kernel<T, MainLoop::kExchange, true, Tile...> {};
template <class T>
struct int4_dequantize : DequantizeKernel<Int4Format<f16, 1>, T> {};

FormatLaunchers int4_launchers() {
  return {launch_tile<kInt4, TileKind::kSkinny, int4_dot_gemm, int4_matrix_gemm, int4_column_gemm, int4_exchange_gemm>,
          launch_tile<kInt4, TileKind::kNormed, normed_int4_dot_gemm, normed_int4_matrix_gemm, normed_int4_column_gemm,
                      normed_int4_exchange_gemm>,
          launch_dequantize<int4_dequantize>};
}

}  // namespace vllm_rocm
