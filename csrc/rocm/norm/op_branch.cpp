#include "norm/launch.h"
#include "norm/op.h"
#include "torch/queue.h"

namespace vllm_rocm::ops {
namespace {

constexpr std::string_view kOp = "add_branch";

BranchRows checked_rows(const OptionalArgument& rows, const Argument& residual) {
  if (!rows) {
    return {};
  }
  rows->require_device_of(residual);
  rows->require_dtype_of(residual);
  rows->require_shape_of(residual);
  rows->require_row_alignment(16);
  return {rows->data(), rows->stride_bytes(0)};
}

BranchNorm checked_norm(const OptionalArgument& weight, const Argument& residual, double epsilon, double offset) {
  if (!weight) {
    return {};
  }
  weight->require_vector(residual, residual.size(1), {residual.dtype()});
  weight->require_row_alignment(16);
  require_epsilon(kOp, epsilon);
  return {weight->data(), static_cast<float>(epsilon), static_cast<float>(offset)};
}

}  // namespace

std::tuple<Tensor, Tensor> add_branch(const Tensor& residual_tensor, const Tensor& branch_tensor, const Tensor& weight,
                                      double epsilon, double weight_offset, const OptionalTensor& second_tensor,
                                      const OptionalTensor& first_weight, const OptionalTensor& second_weight,
                                      const OptionalTensor& scale_tensor, const OptionalTensor& next_weight,
                                      double next_epsilon, double next_offset) {
  const Argument residual(kOp, "residual", residual_tensor);
  const OptionalArgument second = optional_argument(kOp, "second", second_tensor);
  const OptionalArgument of_first = optional_argument(kOp, "first_weight", first_weight);
  const OptionalArgument of_second = optional_argument(kOp, "second_weight", second_weight);
  const OptionalArgument scale = optional_argument(kOp, "scale", scale_tensor);
  const Queue queue = queue_for(residual);
  residual.require_rank(2, 2);
  const int64_t rows = residual.size(0);
  const int64_t width = residual.size(1);
  refuse_if(kOp, add_branch_unsupported(residual.dtype(), rows, width));
  require_both_or_neither(second, of_first);
  require_both_or_neither(second, of_second);
  if (scale) {
    scale->require_vector(residual, 1, {DType::kF32, DType::kF16, DType::kBf16});
  }
  const PlannedLaunch plan = plan_add_branch(queue.arch, residual.dtype(), rows, width);
  const int64_t normed_sizes[] = {next_weight ? rows : 0, width};
  const Tensor out = residual.new_empty(residual.sizes(), 2, residual.dtype());
  const Tensor normed = residual.new_empty(normed_sizes, 2, residual.dtype());
  const BranchArgs args{
      .residual = checked_rows(residual, residual),
      .branch = checked_rows(Argument(kOp, "branch", branch_tensor), residual),
      .second = checked_rows(second, residual),
      .after = checked_norm(Argument(kOp, "weight", weight), residual, epsilon, weight_offset),
      .of_first = checked_norm(of_first, residual, epsilon, weight_offset),
      .of_second = checked_norm(of_second, residual, epsilon, weight_offset),
      .next = checked_norm(optional_argument(kOp, "next_weight", next_weight), residual, next_epsilon, next_offset),
      .scale = scale ? scale->data() : nullptr,
      .scale_dtype = scale ? scale->dtype() : DType::kF32,
      .width = static_cast<uint32_t>(width),
      .threads = static_cast<uint32_t>(plan.threads),
      .inverse_width = 1.0f / width,
      .out = static_cast<char*>(out.mutable_data_ptr()),
      .normed = static_cast<char*>(normed.mutable_data_ptr())};
  if (rows) {
    launch_add_branch(residual.dtype(), plan, args, queue);
  }
  return {out, normed};
}

}  // namespace vllm_rocm::ops
