#include "gemm/op.h"
#include "gemm/op_arguments.h"
#include "torch/queue.h"

namespace vllm_rocm::ops {

Tensor join_products(const Tensor& first_tensor, const OptionalTensor& second, const OptionalTensor& third,
                     const OptionalTensor& fourth, int64_t activation, const OptionalTensor& residual_tensor,
                     const OptionalTensor& order_tensor) {
  constexpr std::string_view kOp = "join_products";
  const Argument first(kOp, "part0", first_tensor);
  const OptionalArgument parts[kMaxParts] = {first, optional_argument(kOp, "part1", second),
                                             optional_argument(kOp, "part2", third),
                                             optional_argument(kOp, "part3", fourth)};
  const Queue queue = queue_for(first);
  first.require_rank(2, 2);
  JoinArgs args{};
  JoinProblem problem{first.dtype(), first.size(0), 0, !order_tensor};
  int count = 0;
  std::ranges::fill(args.first_columns, UINT32_MAX);
  for (const OptionalArgument& part : parts) {
    if (!part) {
      continue;
    }
    part->require_device_of(first);
    part->require_dtype_of(first);
    part->require_rank(2, 2);
    part->require_shape({problem.n, part->size(1)});
    part->require_adjacent_elements();
    problem.aligned &= part->row_alignment() == 16 && part->size(1) % 8 == 0;
    if (!activation || count == 0) {
      args.first_columns[count] = static_cast<uint32_t>(problem.m);
      problem.m += part->size(1);
    }
    args.parts[count++] = {part->data(), part->stride_bytes(0)};
  }
  args.activation = checked_activation(kOp, activation);
  if (activation && (count != 2 || !parts[1] || parts[1]->size(1) != problem.m)) {
    refuse(kOp, "got an activation; expected it with two parts of one shape, the gate and up");
  }
  refuse_if(kOp, join_unsupported(problem));
  if (const OptionalArgument residual = optional_argument(kOp, "residual", residual_tensor)) {
    residual->require_device_of(first);
    residual->require_dtype_of(first);
    residual->require_shape({problem.n, problem.m});
    residual->require_contiguous();
    problem.aligned &= residual->row_alignment() == 16;
    args.residual = residual->data();
  }
  if (const OptionalArgument order = optional_argument(kOp, "order", order_tensor)) {
    order->require_vector(first, problem.m, {DType::kInt32});
    args.order = order->data<int>();
  }
  const int64_t sizes[] = {problem.n, problem.m};
  Tensor out = first.new_empty(sizes, 2, first.dtype());
  args.out = static_cast<char*>(out.mutable_data_ptr());
  args.columns = static_cast<uint32_t>(problem.m);
  if (problem.n && problem.m) {
    launch_join(problem, args, queue);
  }
  return out;
}

}  // namespace vllm_rocm::ops
