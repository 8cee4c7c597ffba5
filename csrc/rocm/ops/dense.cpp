#include "ops/dense.h"

#include "ops/gemm_call.h"
#include "plan/dense_ops.h"

namespace vllm_rocm::ops {
namespace {

struct Options {
  bool any_rank = false;
  int64_t choice = kDefaultChoice;
  int64_t rows_per_block = 4;
};

Tensor run(DenseOpId id, const Tensor& x_tensor, const Tensor& w_tensor, const OptionalTensor& bias,
           const Options& options = {}) {
  const DenseOp& op = kDenseOps[id];
  const Argument x(op.name, op.x_name, x_tensor), w(op.name, op.w_name, w_tensor);
  w.require_device_of(x);
  const Queue queue = queue_for(x);
  if (!options.any_rank || x.rank() == 0) x.require_rank(2, 2);
  w.require_rank(2, 2);
  const DType dtype = op.takes_bf16 ? x.dtype_among({DType::kF16, DType::kBf16}) : x.dtype_among({DType::kF16});
  w.require_dtype_of(x);
  const Tokens tokens = tokens_of(x);
  const int64_t m = w.size(0), k = w.size(1);
  if (x.size(-1) != k) x.reject("has shape ", x.shape(), "; it takes k = ", k, " columns, as ", w.name(), " has");
  if (const auto reason = dense_refusal(id, queue.arch, dtype, tokens.n, m, k)) throw std::runtime_error(*reason);
  x.require_row_alignment(16);
  w.require_row_alignment(16);
  if (bias && !op.bias_name) refuse(op.name, "got a bias; it takes none");

  const GemmProblem problem{dtype, static_cast<int>(tokens.n), static_cast<int>(m), static_cast<int>(k), op.dot_only};
  GemmArgs args{};
  args.x = tokens.rows, args.w = {w.data(), w.stride(0) * 2};
  args.out.bias = checked_bias(bias, op.bias_name, x, tokens.n, m, op.bias_wraps);
  Tensor y = attach_output(args.out, x, m, dtype);
  if (id != kLlmm1) {
    run_gemm(x, problem, args, options.choice, queue);
  } else if (m > 0) {
    args.k = problem.k, args.out.m = problem.m;
    launch_llmm1(plan_llmm1(queue.arch, problem.m, problem.k, options.rows_per_block), args, queue);
  }
  return y;
}

}  // namespace

Tensor llmm1(const Tensor& in_a, const Tensor& in_b, int64_t rows_per_block) {
  return run(kLlmm1, in_b, in_a, std::nullopt, {.rows_per_block = rows_per_block});
}

Tensor wv_split_k(const Tensor& in_a, const Tensor& in_b, const OptionalTensor& in_bias, int64_t cu_count) {
  check_cu_count("wvSplitK", cu_count);
  return run(kWvSplitK, in_b, in_a, in_bias);
}

Tensor wv_split_k_rc(const Tensor& in_a, const Tensor& in_b, const OptionalTensor& in_bias, int64_t cu_count) {
  check_cu_count("wvSplitKrc", cu_count);
  return run(kWvSplitKrc, in_a, in_b, in_bias);
}

Tensor gemv_f16_rdna2(const Tensor& x, const Tensor& w, const OptionalTensor& bias) {
  return run(kGemvF16Rdna2, x, w, bias);
}

Tensor rdna_gemm_smallm(const Tensor& x, const Tensor& w) { return run(kRdnaGemmSmallm, x, w, std::nullopt); }

Tensor skinny_gemm(const Tensor& x, const Tensor& w, const OptionalTensor& bias) {
  return run(kSkinnyGemm, x, w, bias);
}

Tensor dense(const Tensor& x, const Tensor& w, const OptionalTensor& bias, int64_t op, int64_t choice) {
  if (op < 0 || op >= std::ssize(kDenseOps)) refuse("dense", "op is ", op, "; it takes the number of a dense op");
  return run(static_cast<DenseOpId>(op), x, w, bias, {.any_rank = true, .choice = choice});
}

}  // namespace vllm_rocm::ops
