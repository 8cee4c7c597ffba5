#include "gemm/support.h"

namespace vllm_rocm {
namespace {

UnsupportedReason x_dtype_reason(const GemmProblem& p) {
  const GemmOp& op = p.op();
  if (op.dtypes == GemmDtypes::kFp8) {
    return dtype_reason(op.x_name, p.dtype, {DType::kE4m3fn, DType::kE4m3fnuz});
  }
  if (op.dtypes == GemmDtypes::kF16) {
    return dtype_reason(op.x_name, p.dtype, {DType::kF16});
  }
  return dtype_reason(op.x_name, p.dtype, {DType::kF16, DType::kBf16});
}

UnsupportedReason size_reason(const GemmProblem& p) {
  const GemmOp& op = p.op();
  if (p.n < op.min_tokens || p.n > op.max_tokens) {
    return concat(op.x_name, " has n = ", p.n, " tokens; expected ",
                  op.min_tokens == op.max_tokens ? "exactly " : "at most ", op.max_tokens);
  }
  if (p.k % op.k_multiple || p.k > kMaxExtent) {
    return concat(op.w_name, " has k = ", p.k, "; expected a multiple of ", op.k_multiple, " up to 2^30");
  }
  if (p.m % op.m_multiple || p.m > kMaxExtent) {
    return concat(op.w_name, " has m = ", p.m, "; expected a multiple of ", op.m_multiple, " up to 2^30");
  }
  if (is_fused(p) && p.k == 0) {
    return concat(op.w_name, " has k = 0; expected at least 8");
  }
  return std::nullopt;
}

UnsupportedReason group_reason(const GemmProblem& p) {
  const WeightFormat& format = p.op().format;
  if (format.group_size) {
    if (p.group_size != format.group_size) {
      return concat("a scale covers ", p.group_size, " columns; expected ", format.group_size);
    }
  } else if (const int block = limits_of(format).block_size) {
    if (p.group_size != p.k && p.group_size != block) {
      return concat("a scale covers ", p.group_size, " columns; expected k = ", p.k, " or ", block);
    }
  } else if (format.is_two_level) {
    if (!is_group_size(p.group_size, p.k) || p.group_size < std::min<int64_t>(kChunkColumns, p.k)) {
      return concat("group_size is ", p.group_size, "; expected k = ", p.k,
                    " or a power of two from 32 up that divides it");
    }
  } else if (!is_group_size(p.group_size, p.k)) {
    return concat("group_size is ", p.group_size, "; expected k = ", p.k,
                  " or a power of two from 8 up that divides it");
  }
  return std::nullopt;
}

UnsupportedReason scale_dtype_reason(DType dtype, const FormatLimits& limits) {
  if (limits.other_scale_dtype == limits.scale_dtype) {
    return dtype_reason("scales", dtype, {limits.scale_dtype});
  }
  return dtype_reason("scales", dtype, {limits.scale_dtype, limits.other_scale_dtype});
}

UnsupportedReason weight_reason(const GemmProblem& p) {
  const GemmOp& op = p.op();
  if (!op.format.is_quantized()) {
    return alignment_reason(op.w_name, p.w_alignment, 16);
  }
  if (p.k == 0) {
    return concat(op.w_name, " has k = 0; expected at least one group");
  }
  if (auto reason = group_reason(p)) {
    return reason;
  }
  const FormatLimits& limits = limits_of(op.format);
  if (auto reason = scale_dtype_reason(p.scale_dtype, limits)) {
    return reason;
  }
  if (!op.format.is_row_major && p.k > kMaxTiledColumns) {
    return concat(op.w_name, " has k = ", p.k, "; expected up to 2^27");
  }
  return alignment_reason(op.w_name, p.w_alignment, op.format.is_row_major ? 4 : 16);
}

}  // namespace

UnsupportedReason wide_result_unsupported(const GemmProblem& p) {
  if (p.n <= kMaxSkinnyTokens || p.n > kMaxGridYZ) {
    return concat("x has ", p.n, " tokens; expected ", kMaxSkinnyTokens + 1, " to ", kMaxGridYZ);
  }
  return std::nullopt;
}

UnsupportedReason split_norm_unsupported(const GemmProblem& p, int64_t columns) {
  if (p.n > kMaxSkinnyTokens) {
    return concat("a norm is only split for up to ", kMaxSkinnyTokens, " tokens");
  }
  if (p.dtype != DType::kBf16 || !p.op().format.is_quantized() || columns % kSplitNormColumns) {
    return concat("a norm is only split between quantized products in bfloat16, over a multiple of ", kSplitNormColumns,
                  " columns");
  }
  return std::nullopt;
}

UnsupportedReason gemm_unsupported(const Arch& arch, const GemmProblem& problem) {
  if (problem.op_id == kWvSplitK && arch.refuses_wv_split_k) {
    return "wvSplitK is not built for gfx10 (RDNA2); use gemv_f16_rdna2";
  }
  if (problem.op_id == kWvSplitKrc && !arch.has_matrix()) {
    return concat("wvSplitKrc needs matrix instructions, and has no kernel for ", arch.id, "; use skinny_gemm");
  }
  for (const auto check : {x_dtype_reason, size_reason, weight_reason}) {
    if (const auto reason = check(problem)) {
      return concat(problem.op().name, ": ", *reason);
    }
  }
  return std::nullopt;
}

}  // namespace vllm_rocm
