#include "gemm/dequantize.h"
#include "gemm/formats/fp8.h"
#include "gemm/kernel.h"
#include "gemm/launch_tile.h"

namespace vllm_rocm {

// The dot loop takes FMAs under bf16, to which the codes decode slowly, and where dot2 would flush the smallest codes.
template <class T, MainLoop Loop>
using Decoded =
    std::conditional_t<Loop == MainLoop::kDot && (std::is_same_v<T, bf16> || kFlushesSubnormals), f16_for_fma, T>;

template <class T, MainLoop Loop, bool Normed, int Tokens, int Rows, int Depth, int LoadWords>
struct Fp8Kernel : GemmKernel<T, Fp8Format<Decoded<T, Loop>, LoadWords>, Loop, Tokens, Rows, Depth, Normed> {};

// These give the kernels the names that plans, profilers and the audit show.
template <class T, int... Tile>
struct fp8_dot_gemm : Fp8Kernel<T, MainLoop::kDot, false, Tile...> {};
template <class T, int... Tile>
struct fp8_matrix_gemm : Fp8Kernel<T, MainLoop::kMatrix, false, Tile...> {};
template <class T, int... Tile>
struct normed_fp8_dot_gemm : Fp8Kernel<T, MainLoop::kDot, true, Tile...> {};
template <class T, int... Tile>
struct normed_fp8_matrix_gemm : Fp8Kernel<T, MainLoop::kMatrix, true, Tile...> {};
template <class T>
struct fp8_dequantize : DequantizeKernel<Fp8Format<f16, 2>, T> {};

FormatLaunchers fp8_launchers() {
  return {launch_tile<kFp8, TileKind::kSkinny, fp8_dot_gemm, fp8_matrix_gemm>,
          launch_tile<kFp8, TileKind::kNormed, normed_fp8_dot_gemm, normed_fp8_matrix_gemm>,
          launch_dequantize<fp8_dequantize>};
}

}  // namespace vllm_rocm
