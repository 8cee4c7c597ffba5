#include "gemm/op_arguments.h"
#include "moe/launch.h"
#include "moe/op.h"
#include "torch/queue.h"

namespace vllm_rocm::ops {

std::tuple<Tensor, Tensor> select_experts(const Tensor& logits_tensor, const OptionalTensor& bias_tensor, int64_t top_k,
                                          bool sigmoid, bool renormalize, int64_t groups, int64_t top_groups,
                                          double scale) {
  const Argument logits("select_experts", "logits", logits_tensor);
  const OptionalArgument bias = optional_argument(logits.op(), "bias", bias_tensor);
  const Queue queue = queue_for(logits);
  logits.require_rank(2, 2);
  logits.require_adjacent_elements();
  const SelectProblem problem{logits.dtype(), logits.size(0), logits.size(1), top_k, groups, top_groups};
  if (const auto reason = select_unsupported(problem)) {
    throw std::runtime_error(*reason);
  }
  if (bias) {
    bias->require_device_of(logits);
    bias->require_dtype({DType::kF32, DType::kF16, DType::kBf16});
    bias->require_shape({problem.experts});
    bias->require_adjacent_elements();
  }
  const int64_t sizes[] = {problem.tokens, top_k};
  Tensor weights = logits.new_empty(sizes, 2, DType::kF32);
  Tensor ids = logits.new_empty(sizes, 2, DType::kInt32);
  const Geometry geometry = plan_select(queue.arch, problem.tokens, problem.experts);
  const SelectArgs args{.logits = logits.data(),
                        .logits_stride = logits.stride(0),
                        .bias = bias ? bias->data() : nullptr,
                        .dtype = logits.dtype(),
                        .bias_dtype = bias ? bias->dtype() : DType::kF32,
                        .threads = geometry.threads,
                        .experts = static_cast<int>(problem.experts),
                        .top_k = static_cast<int>(top_k),
                        .groups = static_cast<int>(groups),
                        .top_groups = static_cast<int>(top_groups),
                        .uses_sigmoid = sigmoid,
                        .renormalizes = renormalize,
                        .scale = static_cast<float>(scale),
                        .weights = static_cast<float*>(weights.mutable_data_ptr()),
                        .ids = static_cast<int*>(ids.mutable_data_ptr())};
  if (problem.tokens) {
    launch_select(geometry, args, queue);
  }
  return {weights, ids};
}

std::tuple<Tensor, Tensor> router_logits(const Tensor& x_tensor, const Tensor& norm_weight, double epsilon,
                                         double weight_offset, const Tensor& w_tensor,
                                         const OptionalTensor& bias_tensor, const OptionalTensor& gate_tensor) {
  const Argument x("router_logits", "x", x_tensor);
  const Argument w(x.op(), "w", w_tensor);
  const OptionalArgument bias = optional_argument(x.op(), "bias", bias_tensor);
  const OptionalArgument gate = optional_argument(x.op(), "shared_gate", gate_tensor);
  const Queue queue = queue_for(x);
  x.require_rank(2, 2);
  w.require_device_of(x);
  w.require_rank(2, 2);
  w.require_shape({w.size(0), x.size(1)});
  const RouterProblem problem{x.dtype(), w.dtype(), x.size(0), w.size(0) + gate.has_value(), x.size(1)};
  if (const auto reason = router_unsupported(problem)) {
    throw std::runtime_error(*reason);
  }
  x.require_row_alignment(16);
  w.require_row_alignment(16);
  if (bias) {
    bias->require_device_of(x);
    bias->require_dtype_of(w);
    bias->require_shape({w.size(0)});
    bias->require_adjacent_elements();
  }
  if (gate) {
    gate->require_vector(x, problem.width, {w.dtype()});
    gate->require_row_alignment(16);
  }
  const NormPrologueArgs norm = checked_norm({x.op(), "norm_weight", norm_weight}, x, epsilon, weight_offset);
  const int64_t sizes[] = {problem.tokens, problem.experts};
  Tensor normed = x.new_empty(x.sizes(), 2, x.dtype());
  Tensor logits = x.new_empty(sizes, 2, DType::kF32);
  const RouterArgs args{.x = {x.data(), x.stride_bytes(0)},
                        .w = {w.data(), w.stride_bytes(0)},
                        .norm = norm,
                        .bias = bias ? bias->data() : nullptr,
                        .last_row = gate ? gate->data() : w.data() + (w.size(0) - 1) * w.stride_bytes(0),
                        .width = static_cast<uint32_t>(problem.width),
                        .experts = static_cast<int>(w.size(0)),
                        .rows = static_cast<int>(problem.experts),
                        .normed = static_cast<char*>(normed.mutable_data_ptr()),
                        .logits = static_cast<float*>(logits.mutable_data_ptr())};
  if (problem.tokens) {
    launch_router(problem, args, queue);
  }
  return {normed, logits};
}

}  // namespace vllm_rocm::ops
