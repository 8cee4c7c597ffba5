#include "ops/gemm_call.h"
#include "ops/overlap.h"
#include "ops/quantized.h"

namespace vllm_rocm::ops {
namespace {

constexpr std::string_view kOp = "wvSplitKQ";

}  // namespace

void fp8(const Tensor& x_tensor, const Tensor& w_tensor, const OptionalTensor& bias, const Tensor& out_tensor,
         const Tensor& scale_a, const Tensor& scale_b, int64_t choice) {
  const Argument w(kOp, "in_a", w_tensor), x(kOp, "in_b", x_tensor), out(kOp, "out_c", out_tensor);
  w.require_device_of(x);
  out.require_device_of(x);
  const Queue queue = queue_for(x);
  for (const Argument* matrix : {&w, &x, &out}) matrix->require_rank(2, 2);
  const DType dtype = x.dtype_among({DType::kE4m3fn, DType::kE4m3fnuz});
  const DType out_dtype = out.dtype_among({DType::kF16, DType::kBf16});
  w.require_dtype_of(x);
  const int64_t n = x.size(0), m = w.size(0), k = w.size(1);
  if (x.size(1) != k) x.reject("has shape ", x.shape(), "; it takes k = ", k, " columns, as in_a has");
  if (n > kFp8MaxTokens) x.reject("has n = ", n, " tokens; it takes at most ", kFp8MaxTokens);
  if (k % 16 || std::max(k, m) > kMaxExtent) {
    w.reject("has shape ", w.shape(), "; it takes a k that is a multiple of 16, and sizes up to 2^30");
  }
  if (out.size(0) != n || out.size(1) != m) out.reject("has shape ", out.shape(), "; it takes [", n, ", ", m, "]");
  x.require_row_alignment(16);
  w.require_row_alignment(16);
  out.require_adjacent_elements();
  require_no_self_overlap(out);
  require_disjoint(out, x);
  require_disjoint(out, w);
  if (bias && bias->numel()) require_disjoint(out, Argument(kOp, "in_bias", *bias));

  const GemmProblem problem{dtype, static_cast<int>(n), static_cast<int>(m), static_cast<int>(k)};
  GemmArgs args{};
  args.x = tokens_of(x).rows, args.w = {w.data(), w.stride(0)};
  args.out.scale_a = Argument(kOp, "scale_a", scale_a).device_scalar(x),
  args.out.scale_b = Argument(kOp, "scale_b", scale_b).device_scalar(x);
  args.out.bias = checked_bias(bias, "in_bias", out, n, m, true);
  args.out.y = out.mutable_data<uint16_t>(), args.out.y_stride = out.stride(0), args.out.dtype = out_dtype;
  run_gemm(x, problem, args, choice, queue);
}

void wv_split_k_q(const Tensor& in_a, const Tensor& in_b, const OptionalTensor& in_bias, const Tensor& out_c,
                  const Tensor& scale_a, const Tensor& scale_b, int64_t cu_count) {
  check_cu_count(kOp, cu_count);
  fp8(in_b, in_a, in_bias, out_c, scale_a, scale_b, kDefaultChoice);
}

}  // namespace vllm_rocm::ops
