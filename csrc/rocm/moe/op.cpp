#include "moe/op.h"

#include "gemm/op_arguments.h"
#include "moe/launch.h"
#include "torch/queue.h"

namespace vllm_rocm::ops {
namespace {

constexpr std::string_view kOp = "moe";

// One of the two projections, as the op is given it.
struct Projection {
  WeightFormat format;
  Argument w;
  OptionalArgument scales;
  OptionalArgument zeros;
  OptionalArgument bias;
};

struct CheckedProduct {
  GemmProblem problem;
  ExpertArgs args{};
};

Pairs checked_pairs(const Argument& x, const Argument& weights, const Argument& ids, int64_t experts) {
  ids.require_device_of(x);
  ids.require_dtype({DType::kInt32, DType::kInt64});
  ids.require_rank(2, 2);
  ids.require_shape({x.size(0), ids.size(1)});
  ids.require_contiguous();
  weights.require_device_of(x);
  weights.require_dtype({DType::kF32, DType::kF16, DType::kBf16});
  weights.require_shape_of(ids);
  weights.require_contiguous();
  return {.ids = ids.data(),
          .weights = weights.data(),
          .id_bytes = static_cast<uint32_t>(ids.element_bytes()),
          .weight_dtype = weights.dtype(),
          .count = static_cast<uint32_t>(ids.numel()),
          .top_k = static_cast<uint32_t>(ids.size(1)),
          .experts = static_cast<uint32_t>(experts)};
}

// `x` has the product's k columns, and each expert has `rows` rows.
CheckedProduct checked_product(const Argument& x, const Projection& projection, int64_t experts, int64_t rows) {
  const auto& [format, w, scales, zeros, bias] = projection;
  CheckedProduct product{{kFusedDense, x.dtype(), 0, rows, x.size(1)}};
  GemmArgs& gemm = product.args.gemm;
  if (scales) {
    const CheckedGemm checked = checked_quantized(format, GemmKind::kProduct, x, w, *scales, zeros);
    w.require_shape({experts * rows, w.size(1)});
    product.problem = checked.problem;
    product.problem.op_id = op_of(format, GemmKind::kFused);
    product.problem.m = rows;
    gemm = checked.args;
  } else {
    w.require_device_of(x);
    w.require_dtype_of(x);
    w.require_shape({experts, rows, x.size(1)});
    w.require_adjacent_elements();
    product.problem.w_alignment = w.row_alignment();
    product.args.expert_stride = w.stride_bytes(0);
    gemm.x = {x.data(), x.stride_bytes(0)};
    gemm.w = {w.data(), w.stride_bytes(1)};
  }
  if (bias) {
    bias->require_device_of(x);
    bias->require_dtype_of(x);
    bias->require_shape({experts, rows});
    gemm.out.bias = {.data = bias->data<uint16_t>(), .row_stride = bias->stride(0), .col_stride = bias->stride(1)};
  }
  product.args.expert_rows = static_cast<uint32_t>(rows);
  product.args.row_step = 1;
  product.args.pairs_per_x_row = 1;
  gemm.k = static_cast<int>(x.size(1));
  gemm.out.dtype = x.dtype();
  return product;
}

// A quantized weight does not say how many experts it holds, but each has a row of down for every column of x.
int64_t count_experts(const Argument& x, const Projection& down) {
  down.w.require_rank(down.scales ? 2 : 3, down.scales ? 2 : 3);
  const int64_t experts = down.scales ? down.w.size(0) / std::max<int64_t>(x.size(1), 1) : down.w.size(0);
  if (experts < 1) {
    down.w.reject("has shape ", down.w.shape(), "; expected one or more experts of ", x.size(1), " rows");
  }
  return experts;
}

const uint16_t* checked_addend(const OptionalArgument& addend, const Argument& x) {
  if (!addend) {
    return nullptr;
  }
  addend->require_device_of(x);
  addend->require_dtype_of(x);
  addend->require_shape_of(x);
  addend->require_contiguous();
  return addend->data<uint16_t>();
}

SharedExpert checked_shared(const OptionalArgument& y, const OptionalArgument& logits, const Argument& x) {
  require_both_or_neither(y, logits);
  if (!y) {
    return {};
  }
  logits->require_device_of(x);
  logits->require_dtype({DType::kF32});
  logits->require_shape({x.size(0)});
  return {checked_addend(y, x), logits->data<float>(), logits->stride(0)};
}

MoePlan checked_plan(const Arch& arch, const MoeProblem& problem, int64_t choice) {
  const auto plan = plan_moe(arch, problem, choice < 0 ? default_choice(arch, problem) : MoeChoice::from_code(choice));
  if (!plan) {
    refuse(kOp, "plan ", choice, " does not fit this call on ", arch.id);
  }
  return *plan;
}

void launch_product(const ExpertPlan& plan, const SortArgs& pairs, ExpertArgs args, const Queue& queue) {
  args.pairs = pairs.pairs;
  args.sorted = pairs.sorted;
  args.grouping = plan.grouping;
  args.row_blocks = plan.row_blocks;
  args.list_offset = plan.list_offset;
  args.gemm.choice = plan.choice;
  with_entry(Formats{}, plan.tile().format,
             [&]<class Entry>(Entry) { launch_experts<Entry>(plan, args.gemm.out.dtype, args, queue); });
}

// Allocates what the plan needs, before its first launch.
void launch_moe(const MoePlan& plan, const Argument& x, const Pairs& pairs, const ExpertArgs& gate_up, ExpertArgs down,
                const Queue& queue) {
  SortArgs sort{pairs, {}};
  OptionalTensor sorted;
  OptionalTensor sums;
  if (!plan.down_sums()) {
    sums = x.new_floats(int64_t{pairs.count} * down.gemm.out.m);
    down.gemm.out.partials = static_cast<float*>(sums->mutable_data_ptr());
  }
  if (plan.sorts()) {
    const int64_t words = int64_t{pairs.experts} + 1 + pairs.count;
    sorted = x.new_empty(&words, 1, DType::kInt32);
    sort.sorted.starts = static_cast<uint32_t*>(sorted->mutable_data_ptr());
    sort.sorted.order = sort.sorted.starts + pairs.experts + 1;
    launch_sort_pairs(sort, queue);
  }
  launch_product(plan.gate_up, sort, gate_up, queue);
  launch_product(plan.down, sort, down, queue);
  if (sums) {
    launch_sum_pairs({pairs, down.gemm.out, down.shared}, queue);
  }
}

}  // namespace

Tensor moe(const Tensor& x_tensor, const Tensor& weights, const Tensor& ids_tensor, int64_t gate_up_format,
           const Tensor& gate_up_tensor, const OptionalTensor& gate_up_scales, const OptionalTensor& gate_up_zeros,
           const OptionalTensor& gate_up_bias, int64_t down_format, const Tensor& down_tensor,
           const OptionalTensor& down_scales, const OptionalTensor& down_zeros, const OptionalTensor& down_bias,
           int64_t activation, bool interleaved, const OptionalTensor& residual_tensor,
           const OptionalTensor& shared_tensor, const OptionalTensor& shared_logits, bool may_round_weights,
           int64_t choice) {
  const Argument x(kOp, "x", x_tensor);
  const Argument ids(kOp, "ids", ids_tensor);
  const Projection first{checked_format(kOp, gate_up_format),
                         {kOp, "gate_up", gate_up_tensor},
                         optional_argument(kOp, "gate_up_scales", gate_up_scales),
                         optional_argument(kOp, "gate_up_zeros", gate_up_zeros),
                         optional_argument(kOp, "gate_up_bias", gate_up_bias)};
  const Projection second{checked_format(kOp, down_format),
                          {kOp, "down", down_tensor},
                          optional_argument(kOp, "down_scales", down_scales),
                          optional_argument(kOp, "down_zeros", down_zeros),
                          optional_argument(kOp, "down_bias", down_bias)};
  for (const Projection* each : {&first, &second}) {
    require_tables(each->format, each->w, each->scales, each->zeros);
  }
  const Queue queue = queue_for(x);
  x.require_rank(2, 2);
  x.require_dtype({DType::kF16, DType::kBf16});
  x.require_row_alignment(16);
  if (activation < static_cast<int>(Activation::kSilu) || activation > static_cast<int>(Activation::kGptOss)) {
    refuse(kOp, "activation is ", activation, "; expected 1 (silu), 2 (gelu_tanh) or 3 (gpt_oss)");
  }
  const int64_t experts = count_experts(x, second);
  const Pairs pairs = checked_pairs(x, {kOp, "weights", weights}, ids, experts);
  first.w.require_rank(first.scales ? 2 : 3, first.scales ? 2 : 3);
  const int64_t width = (first.scales ? first.w.size(0) / experts : first.w.size(1)) / 2;
  CheckedProduct gate_up = checked_product(x, first, experts, 2 * width);

  const int64_t activations_shape[] = {ids.numel(), width};
  const Tensor activations = x.new_empty(activations_shape, 2, x.dtype());
  CheckedProduct down = checked_product({kOp, "the activations", activations}, second, experts, x.size(1));
  gate_up.problem.n = down.problem.n = x.size(0);
  const MoeProblem problem{gate_up.problem, down.problem, experts, ids.size(1), may_round_weights};
  if (const auto reason = moe_unsupported(queue.arch, problem)) {
    throw std::runtime_error(*reason);
  }

  ExpertArgs& gated = gate_up.args;
  gated.pairs_per_x_row = pairs.top_k;
  gated.row_step = interleaved ? 2 : 1;
  gated.up_offset = interleaved ? 1 : static_cast<uint32_t>(width);
  gated.gemm.is_gated = true;
  gated.gemm.out.activation = static_cast<Activation>(activation);
  gated.gemm.out.y = static_cast<uint16_t*>(activations.mutable_data_ptr());
  gated.gemm.out.m = static_cast<int>(width);

  EpilogueArgs& out = down.args.gemm.out;
  out.residual = checked_addend(optional_argument(kOp, "residual", residual_tensor), x);
  down.args.shared = checked_shared(optional_argument(kOp, "shared", shared_tensor),
                                    optional_argument(kOp, "shared_logits", shared_logits), x);
  Tensor y = x.new_empty(x.sizes(), 2, x.dtype());
  out.y = static_cast<uint16_t*>(y.mutable_data_ptr());
  out.n = static_cast<int>(x.size(0));
  out.m = static_cast<int>(x.size(1));
  if (pairs.count) {
    launch_moe(checked_plan(queue.arch, problem, choice), x, pairs, gated, down.args, queue);
  }
  return y;
}

}  // namespace vllm_rocm::ops
