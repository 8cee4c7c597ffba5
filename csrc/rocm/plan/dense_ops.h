// What each dense op takes. The ops enforce this table and the dispatcher consults it.
#pragma once

#include "plan/gemm.h"

namespace vllm_rocm {

struct DenseOp {
  std::string_view name;
  const char* x_name;
  const char* w_name;
  const char* bias_name;
  int min_tokens = 0;
  int max_tokens;
  int k_multiple = 8;
  int m_multiple = 1;
  bool takes_bf16 = true;
  bool bias_wraps = false;  // A [By, Bx] bias repeats over Y.
  bool dot_only = false;    // Runs the kernel that gfx10 runs, on every arch.
};

enum DenseOpId { kLlmm1, kWvSplitK, kWvSplitKrc, kGemvF16Rdna2, kRdnaGemmSmallm, kSkinnyGemm };

// clang-format off
inline constexpr DenseOp kDenseOps[] = {
    {.name = "LLMM1", .x_name = "in_b", .w_name = "in_a", .bias_name = nullptr, .min_tokens = 1, .max_tokens = 1},
    {.name = "wvSplitK", .x_name = "in_b", .w_name = "in_a", .bias_name = "in_bias", .max_tokens = 5,
     .bias_wraps = true},
    {.name = "wvSplitKrc", .x_name = "in_a", .w_name = "in_b", .bias_name = "in_bias", .max_tokens = 128,
     .bias_wraps = true},
    {.name = "gemv_f16_rdna2", .x_name = "x", .w_name = "w", .bias_name = "bias", .max_tokens = 32,
     .takes_bf16 = false, .dot_only = true},
    {.name = "rdna_gemm_smallm", .x_name = "x", .w_name = "w", .bias_name = nullptr, .max_tokens = 32,
     .k_multiple = 32, .m_multiple = 4, .takes_bf16 = false, .dot_only = true},
    {.name = "skinny_gemm", .x_name = "x", .w_name = "w", .bias_name = "bias", .max_tokens = 128},
};
// clang-format on

// Why the op does not take this call, or nothing when it does.
inline std::optional<std::string> dense_refusal(DenseOpId id, const Arch& arch, DType dtype, int64_t n, int64_t m,
                                                int64_t k) {
  const DenseOp& op = kDenseOps[id];
  if (id == kWvSplitK && arch.name == kRdna2.name) return "wvSplitK is not built for gfx10 (RDNA2); use gemv_f16_rdna2";
  if (id == kWvSplitKrc && !has_matrix(arch)) {
    return text("wvSplitKrc needs a matrix unit, which it has no kernel for on ", arch.id, "; use skinny_gemm");
  }
  if (dtype != DType::kF16 && !(op.takes_bf16 && dtype == DType::kBf16)) {
    return text(op.name, ": ", op.x_name, " has dtype ", torch_name_of(dtype), "; it takes float16",
                op.takes_bf16 ? " or bfloat16" : "");
  }
  if (n < op.min_tokens || n > op.max_tokens) {
    return text(op.name, ": ", op.x_name, " has n = ", n, " tokens; it takes ",
                op.min_tokens == op.max_tokens ? "exactly " : "at most ", op.max_tokens);
  }
  if (k % op.k_multiple || k > kMaxExtent) {
    return text(op.name, ": ", op.w_name, " has k = ", k, "; it takes a multiple of ", op.k_multiple, " up to 2^30");
  }
  if (m % op.m_multiple || m > kMaxExtent) {
    return text(op.name, ": ", op.w_name, " has m = ", m, "; it takes a multiple of ", op.m_multiple, " up to 2^30");
  }
  return std::nullopt;
}

}  // namespace vllm_rocm
