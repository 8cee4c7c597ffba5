#include "gemm/op_arguments.h"
#include "moe/launch.h"
#include "moe/op.h"
#include "torch/counters.h"
#include "torch/queue.h"

namespace vllm_rocm::ops {
namespace {

struct CheckedChoice {
  Tensor weights;
  Tensor ids;
  SelectArgs args;  // All but its threads.
};

// The experts' logits are the first columns of `logits`.
CheckedChoice checked_choice(const Argument& logits, const SelectProblem& problem, const OptionalArgument& bias,
                             bool sigmoid, bool renormalize, double scale) {
  if (const auto reason = select_unsupported(problem)) {
    throw std::runtime_error(*reason);
  }
  if (bias) {
    bias->require_device_of(logits);
    bias->require_dtype({DType::kF32, DType::kF16, DType::kBf16});
    bias->require_shape({problem.experts});
    bias->require_adjacent_elements();
  }
  const int64_t sizes[] = {problem.tokens, problem.top_k};
  const Tensor weights = logits.new_empty(sizes, 2, DType::kF32);
  const Tensor ids = logits.new_empty(sizes, 2, DType::kInt32);
  const SelectArgs args{.logits = logits.data(),
                        .logits_stride = logits.stride(0),
                        .bias = bias ? bias->data() : nullptr,
                        .dtype = logits.dtype(),
                        .bias_dtype = bias ? bias->dtype() : DType::kF32,
                        .threads = 0,
                        .experts = static_cast<int>(problem.experts),
                        .top_k = static_cast<int>(problem.top_k),
                        .groups = static_cast<int>(problem.groups),
                        .top_groups = static_cast<int>(problem.top_groups),
                        .uses_sigmoid = sigmoid,
                        .renormalizes = renormalize,
                        .scale = static_cast<float>(scale),
                        .expert_scales = nullptr,
                        .scales_dtype = DType::kF32,
                        .weights = static_cast<float*>(weights.mutable_data_ptr()),
                        .ids = static_cast<int*>(ids.mutable_data_ptr())};
  return {weights, ids, args};
}

}  // namespace

std::tuple<Tensor, Tensor> select_experts(const Tensor& logits_tensor, const OptionalTensor& bias_tensor, int64_t top_k,
                                          bool sigmoid, bool renormalize, int64_t groups, int64_t top_groups,
                                          double scale) {
  const Argument logits("select_experts", "logits", logits_tensor);
  const OptionalArgument bias = optional_argument(logits.op(), "bias", bias_tensor);
  const Queue queue = queue_for(logits);
  logits.require_rank(2, 2);
  logits.require_adjacent_elements();
  const SelectProblem problem{logits.dtype(), logits.size(0), logits.size(1), top_k, groups, top_groups};
  CheckedChoice choice = checked_choice(logits, problem, bias, sigmoid, renormalize, scale);
  const Geometry geometry = plan_select(queue.arch, problem.tokens, problem.experts);
  choice.args.threads = geometry.threads;
  if (problem.tokens) {
    launch_select(geometry, choice.args, queue);
  }
  return {choice.weights, choice.ids};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> route_tokens(
    const Tensor& x_tensor, const OptionalTensor& norm_tensor, double epsilon, double weight_offset,
    const Tensor& w_tensor, const OptionalTensor& bias_tensor, const OptionalTensor& gate_tensor,
    const OptionalTensor& choice_bias, int64_t top_k, bool sigmoid, bool renormalize, int64_t groups,
    int64_t top_groups, double scale, const Tensor& counters_tensor, const OptionalTensor& router_norm_tensor,
    double logit_scale, const OptionalTensor& expert_scales_tensor) {
  const Argument x("route_tokens", "x", x_tensor);
  const Argument w(x.op(), "w", w_tensor);
  const Argument counters(x.op(), "counters", counters_tensor);
  const OptionalArgument bias = optional_argument(x.op(), "bias", bias_tensor);
  const OptionalArgument gate = optional_argument(x.op(), "shared_gate", gate_tensor);
  const Queue queue = queue_for(x);
  x.require_rank(2, 2);
  w.require_device_of(x);
  w.require_rank(2, 2);
  w.require_shape({w.size(0), x.size(1)});
  const RouterProblem problem{
      x.dtype(), w.dtype(), x.size(0), w.size(0), x.size(1), gate.has_value(), checked_counters(counters, x)};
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
  const auto norm_of = [&](const char* name, const OptionalTensor& weight) {
    return weight ? checked_norm({x.op(), name, *weight}, x, epsilon, weight_offset) : NormArgs{};
  };
  const NormArgs experts_norm = norm_of("norm_weight", norm_tensor);
  const NormArgs norm = router_norm_tensor ? norm_of("router_norm_weight", router_norm_tensor) : experts_norm;
  if (router_norm_tensor && !norm_tensor) {
    refuse(x.op(), "router_norm_weight came without norm_weight");
  }
  const int64_t sizes[] = {problem.tokens, problem.rows()};
  const int64_t normed_sizes[] = {norm_tensor ? problem.tokens : 0, problem.width};
  Tensor normed = x.new_empty(normed_sizes, 2, x.dtype());
  Tensor logits = x.new_empty(sizes, 2, DType::kF32);
  const SelectProblem select{DType::kF32, problem.tokens, problem.experts, top_k, groups, top_groups};
  CheckedChoice choice =
      checked_choice({x.op(), "logits", logits}, select, optional_argument(x.op(), "choice_bias", choice_bias), sigmoid,
                     renormalize, scale);
  if (const OptionalArgument scales = optional_argument(x.op(), "expert_scales", expert_scales_tensor)) {
    scales->require_vector(x, problem.experts, {DType::kF32, DType::kF16, DType::kBf16});
    choice.args.expert_scales = scales->data();
    choice.args.scales_dtype = scales->dtype();
  }
  const std::vector<PlannedLaunch> launches = plan_router(queue.arch, problem);
  choice.args.threads = launches.back().threads;
  const RouterArgs args{.x = {x.data(), x.stride_bytes(0)},
                        .w = {w.data(), w.stride_bytes(0)},
                        .norm = norm,
                        .experts_norm_weight = experts_norm.weight,
                        .logit_scale = static_cast<float>(logit_scale),
                        .bias = bias ? bias->data() : nullptr,
                        .last_row = gate ? gate->data() : w.data() + (w.size(0) - 1) * w.stride_bytes(0),
                        .width = static_cast<uint32_t>(problem.width),
                        .experts = static_cast<int>(w.size(0)),
                        .rows = static_cast<int>(problem.rows()),
                        .threads = launches[0].threads,
                        .normed = static_cast<char*>(normed.mutable_data_ptr()),
                        .logits = static_cast<float*>(logits.mutable_data_ptr()),
                        .counters = problem.chooses() ? counters.mutable_data<int>() : nullptr,
                        .select = choice.args};
  if (problem.tokens) {
    launch_router(problem, launches[0], args, queue);
  }
  if (problem.tokens && !problem.chooses()) {
    launch_select(launches[1], choice.args, queue);
  }
  return {normed, logits, choice.weights, choice.ids};
}

}  // namespace vllm_rocm::ops
