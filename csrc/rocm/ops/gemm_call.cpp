#include "ops/gemm_call.h"

namespace vllm_rocm::ops {

void check_cu_count(std::string_view op, int64_t cu_count) {
  if (cu_count <= 0) refuse(op, "CuCount is ", cu_count, "; it takes a positive count");
}

Tokens tokens_of(const Argument& x) {
  int64_t n = 1, stride = 0;
  for (int dim = x.rank() - 2; dim >= 0; --dim) {
    if (x.size(dim) == 1) continue;
    if (n == 1) stride = x.stride(dim);
    if (x.numel() && x.stride(dim) != n * stride) x.reject("has unevenly spaced rows; it takes one row stride");
    n *= x.size(dim);
  }
  return {n, {x.data(), stride * x.element_bytes()}};
}

Bias checked_bias(const OptionalTensor& tensor, const char* name, const Argument& like, int64_t n, int64_t m,
                  bool wraps) {
  if (!tensor) return {};
  const Argument bias(like.op(), name, *tensor);
  if (bias.numel() == 0 && (wraps || m == 0)) return {};
  bias.require_device_of(like);
  bias.require_dtype_of(like);
  bias.require_rank(1, 2);
  const int64_t rows = bias.rank() == 2 ? bias.size(0) : 1, cols = bias.size(-1);
  if (!wraps && (rows != 1 || cols != m)) bias.reject("has shape ", bias.shape(), "; it takes m = ", m, " elements");
  if (m % cols || n % rows) {
    bias.reject("has shape ", bias.shape(), "; it takes [Bx] or [By, Bx], where Bx divides m = ", m,
                " and By divides n = ", n);
  }
  return {bias.data<uint16_t>(), static_cast<int>(rows), static_cast<int>(cols), bias.rank() == 2 ? bias.stride(0) : 0,
          bias.stride(-1)};
}

Tensor attach_output(GemmOutput& out, const Argument& x, int64_t m, DType dtype) {
  std::vector<int64_t> sizes(x.sizes(), x.sizes() + x.rank());
  sizes.back() = m;
  Tensor y = x.new_empty(sizes.data(), x.rank(), dtype);
  out.y = static_cast<uint16_t*>(y.mutable_data_ptr()), out.y_stride = m, out.dtype = dtype;
  return y;
}

void run_gemm(const Argument& x, const GemmProblem& problem, GemmArgs args, int64_t choice, const Queue& queue) {
  if (problem.n == 0 || problem.m == 0) return;
  const auto plan =
      choice < 0 ? plan_gemm(queue.arch, problem) : plan_gemm(queue.arch, problem, GemmChoice::from_code(choice));
  if (!plan) refuse(x.op(), "plan ", choice, " does not fit this call on ", queue.arch.id);
  OptionalTensor partials;
  if (plan->partial_floats) {
    partials = x.new_floats(plan->partial_floats);
    args.out.partials = static_cast<float*>(partials->mutable_data_ptr());
  }
  args.k = problem.k, args.out.n = problem.n, args.out.m = problem.m;
  args.choice = plan->choice;
  args.token_tiles_log2 = plan->token_tiles_log2;
  launch_gemm(*plan, problem.dtype, args, queue);
}

}  // namespace vllm_rocm::ops
