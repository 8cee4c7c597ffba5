#include "gemm/formats/dense.h"
#include "gemm/formats/fp8.h"
#include "gemm/formats/int4.h"
#include "gemm/formats/mxfp4.h"
#include "gemm/launch_tile.h"
#include "moe/skinny.h"

namespace vllm_rocm {

template <class T, MainLoop Loop, int... Tile>
struct DenseExperts : SkinnyExpertKernel<DenseFormat<T>, GemmKernel<T, DenseFormat<T>, Loop, Tile...>> {};

template <template <class, int> class Format, class T, MainLoop Loop, int Tokens, int Rows, int Depth, int LoadWords>
struct QuantizedExperts
    : SkinnyExpertKernel<Format<T, LoadWords>, GemmKernel<T, Format<T, LoadWords>, Loop, Tokens, Rows, Depth>> {};

// These give the kernels the names that plans, profilers and the audit show.
template <class T, int... Tile>
struct expert_dot_gemm : DenseExperts<T, MainLoop::kDot, Tile...> {};
template <class T, int... Tile>
struct expert_matrix_gemm : DenseExperts<T, MainLoop::kMatrix, Tile...> {};
template <class T, int... Tile>
struct expert_int4_dot_gemm : QuantizedExperts<Int4Format, T, MainLoop::kDot, Tile...> {};
template <class T, int... Tile>
struct expert_int4_matrix_gemm : QuantizedExperts<Int4Format, T, MainLoop::kMatrix, Tile...> {};
template <class T, int... Tile>
struct expert_int4_column_gemm : QuantizedExperts<Int4Format, T, MainLoop::kColumns, Tile...> {};
template <class T, int... Tile>
struct expert_int4_exchange_gemm : QuantizedExperts<Int4Format, T, MainLoop::kExchange, Tile...> {};
template <class T, int... Tile>
struct expert_fp8_dot_gemm : QuantizedExperts<Fp8Format, T, MainLoop::kDot, Tile...> {};
template <class T, int... Tile>
struct expert_fp8_matrix_gemm : QuantizedExperts<Fp8Format, T, MainLoop::kMatrix, Tile...> {};
template <class T, int... Tile>
struct expert_mxfp4_dot_gemm : QuantizedExperts<Mxfp4Format, T, MainLoop::kDot, Tile...> {};
template <class T, int... Tile>
struct expert_mxfp4_matrix_gemm : QuantizedExperts<Mxfp4Format, T, MainLoop::kMatrix, Tile...> {};
template <class T, int... Tile>
struct expert_mxfp4_column_gemm : QuantizedExperts<Mxfp4Format, T, MainLoop::kColumns, Tile...> {};
template <class T, int... Tile>
struct expert_mxfp4_exchange_gemm : QuantizedExperts<Mxfp4Format, T, MainLoop::kExchange, Tile...> {};

void launch_skinny_experts(const ExpertPlan& plan, DType dtype, const ExpertArgs& args, const Queue& queue) {
  const WeightFormat& format = plan.tile().format;
  if (format == kDense) {
    launch_tile<kDense, TileKind::kSkinnyExperts, expert_dot_gemm, expert_matrix_gemm>(plan, dtype, args, queue);
  } else if (format == kInt4) {
    launch_tile<kInt4, TileKind::kSkinnyExperts, expert_int4_dot_gemm, expert_int4_matrix_gemm, expert_int4_column_gemm,
                expert_int4_exchange_gemm>(plan, dtype, args, queue);
  } else if (format == kFp8) {
    launch_tile<kFp8, TileKind::kSkinnyExperts, expert_fp8_dot_gemm, expert_fp8_matrix_gemm>(plan, dtype, args, queue);
  } else {
    launch_tile<kMxfp4, TileKind::kSkinnyExperts, expert_mxfp4_dot_gemm, expert_mxfp4_matrix_gemm,
                expert_mxfp4_column_gemm, expert_mxfp4_exchange_gemm>(plan, dtype, args, queue);
  }
}

}  // namespace vllm_rocm
