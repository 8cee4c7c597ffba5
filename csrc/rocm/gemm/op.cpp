#include "gemm/op.h"

#include "gemm/op_arguments.h"
#include "torch/queue.h"

namespace vllm_rocm::ops {
namespace {

GemmOpId checked_dense_op(int64_t op) {
  const bool is_listed = op >= 0 && op < std::ssize(kGemmOps) && kGemmOps[op].format == kDense;
  if (!is_listed || op == kWvSplitKQ || kGemmOps[op].kind != GemmKind::kProduct) {
    refuse("gemm", "op is ", op, "; expected the number of an op for dense weights");
  }
  return static_cast<GemmOpId>(op);
}

// Gives the parts their tiles and their columns of Y, one after the other. Up shares the gate's.
void place_parts(GemmArgs& args, const GemmProblem& problem, const GemmTile& tile) {
  args.rows = static_cast<int>(is_fused(problem) ? problem.part_rows[0] : problem.m);
  args.is_gated = problem.gated;
  args.has_later_parts = problem.part_rows[1] > 0;
  int64_t tiles = 0;
  int64_t columns = 0;
  for (int index = 1; index < kMaxParts && problem.part_rows[index]; ++index) {
    const int64_t rows_before = problem.gated ? 0 : problem.part_rows[index - 1];
    tiles += ceil_div(rows_before, tile.rows);
    columns += rows_before;
    args.later_parts[index - 1].first_tile = static_cast<uint32_t>(tiles);
    args.later_parts[index - 1].first_column = static_cast<int>(columns);
  }
}

// Plans, allocates the partial sums if there are any, and launches. `out` must be set, and for a fused call the parts.
void launch_planned(CheckedGemm& gemm, const Argument& x, int64_t choice) {
  auto& [queue, problem, args] = gemm;
  if (problem.n == 0 || problem.m == 0) {
    return;
  }
  args.k = static_cast<int>(problem.k);
  args.out.n = static_cast<int>(problem.n);
  args.out.m = static_cast<int>(problem.m);
  if (problem.op_id == kLlmm1) {
    launch_llmm1(plan_llmm1(queue.arch, problem.m, problem.k, choice), args, queue);
    return;
  }
  const auto plan =
      choice < 0 ? plan_gemm(queue.arch, problem) : plan_gemm(queue.arch, problem, GemmChoice::from_code(choice));
  if (!plan) {
    refuse(x.op(), "plan ", choice, " does not fit this call on ", queue.arch.id);
  }
  args.choice = plan->choice;
  args.token_tiles_log2 = plan->token_tiles_log2;
  args.norm.threads = plan->geometry.threads;
  args.norm.lds_offset = plan->normed_offset;
  place_parts(args, problem, plan->tile());
  OptionalTensor partials;
  if (plan->partial_floats) {
    partials = x.new_floats(plan->partial_floats);
    args.out.partials = static_cast<float*>(partials->mutable_data_ptr());
  }
  with_entry(Formats{}, problem.op().format, [&]<class Entry>(Entry) {
    launch_gemm<Entry>(*plan, gemm.problem.normed, gemm.problem.dtype, gemm.args, gemm.queue);
  });
  if (partials) {
    launch_reduce_split_k(*plan, args.out, queue);
  }
}

// Returns a new Y, shaped like x with m in place of k.
Tensor launch_into_new_tensor(CheckedGemm& gemm, const Argument& x, const OptionalTensor& bias, int64_t choice) {
  EpilogueArgs& out = gemm.args.out;
  out.bias = checked_bias(bias, x, gemm.problem);
  std::vector<int64_t> sizes(x.sizes(), x.sizes() + x.rank());
  sizes.back() = gemm.problem.m;
  Tensor y = x.new_empty(sizes.data(), x.rank(), x.dtype());
  out.y = static_cast<uint16_t*>(y.mutable_data_ptr());
  out.y_stride = gemm.problem.m;
  out.dtype = x.dtype();
  launch_planned(gemm, x, choice);
  return y;
}

// `out` is a contiguous [m, k] in the problem's dtype.
void dequantize_into(const CheckedGemm& gemm, char* out) {
  const auto& [queue, problem, args] = gemm;
  if (problem.m == 0) {
    return;
  }
  const Geometry geometry = plan_dequantize(problem.m, problem.k);
  const auto blocks_per_row = static_cast<uint32_t>(geometry.blocks / ceil_div(problem.m, kDequantizeRows));
  const DequantizeArgs dequantize{
      args.w, args.groups, static_cast<uint32_t>(problem.m), static_cast<uint32_t>(problem.k / 8), blocks_per_row, out};
  with_entry(Formats{}, problem.op().format, [&]<class Entry>(Entry) {
    if constexpr (Entry::kTraits.has_groups) {
      launch_dequantize<Entry>(geometry, gemm.problem.dtype, dequantize, gemm.queue);
    }
  });
}

}  // namespace

Tensor fused_linear(const Tensor& x_tensor, const OptionalTensor& norm_weight, double epsilon, double weight_offset,
                    int64_t activation, const OptionalTensor& residual_tensor, int64_t format, const OptionalTensor& w0,
                    const OptionalTensor& scales0, const OptionalTensor& zeros0, const OptionalTensor& bias0,
                    const OptionalTensor& w1, const OptionalTensor& scales1, const OptionalTensor& zeros1,
                    const OptionalTensor& bias1, const OptionalTensor& w2, const OptionalTensor& scales2,
                    const OptionalTensor& zeros2, const OptionalTensor& bias2, int64_t choice) {
  const Argument x("fused_linear", "x", x_tensor);
  x.require_rank(2, 2);
  CheckedGemm gemm =
      checked_parts(x, checked_format(x.op(), format),
                    {{w0, scales0, zeros0, bias0}, {w1, scales1, zeros1, bias1}, {w2, scales2, zeros2, bias2}});
  GemmProblem& problem = gemm.problem;
  EpilogueArgs& out = gemm.args.out;
  if (activation < 0 || activation > static_cast<int>(Activation::kGeluTanh)) {
    refuse(x.op(), "activation is ", activation, "; expected 0 (none), 1 (silu) or 2 (gelu_tanh)");
  }
  out.activation = static_cast<Activation>(activation);
  problem.gated = out.activation != Activation::kNone;
  if (problem.gated && (w2 || problem.part_rows[0] != problem.part_rows[1])) {
    refuse(x.op(), "got an activation; expected it with two weights of one shape, the gate and up");
  }
  if (norm_weight) {
    gemm.args.norm = checked_norm(Argument(x.op(), "norm_weight", *norm_weight), x, epsilon, weight_offset);
    problem.normed = true;
    if (!has_normed_kernel(gemm.queue.arch, problem)) {
      x.reject("has shape ", x.shape(), "; with a norm, expected up to ", kMaxNormedElements,
               " elements and a weight that loads 16 bytes at a time");
    }
  }
  const int64_t sizes[] = {problem.n, problem.gated ? problem.m / 2 : problem.m};
  if (const OptionalArgument residual = optional_argument(x.op(), "residual", residual_tensor)) {
    residual->require_device_of(x);
    residual->require_dtype_of(x);
    residual->require_shape({sizes[0], sizes[1]});
    residual->require_contiguous();
    out.residual = residual->data<uint16_t>();
  }
  Tensor y = x.new_empty(sizes, 2, x.dtype());
  out.y = static_cast<uint16_t*>(y.mutable_data_ptr());
  out.y_stride = sizes[1];
  out.dtype = x.dtype();
  launch_planned(gemm, x, choice);
  return y;
}

Tensor dense_gemm(const Tensor& x_tensor, const Tensor& w_tensor, const OptionalTensor& bias, int64_t op_number,
                  int64_t choice) {
  const GemmOpId id = checked_dense_op(op_number);
  const GemmOp& op = kGemmOps[id];
  const Argument x(op.name, op.x_name, x_tensor);
  const Argument w(op.name, op.w_name, w_tensor);
  CheckedGemm gemm = checked_dense(id, x, w);
  return launch_into_new_tensor(gemm, x, bias, choice);
}

void fp8_gemm(const Tensor& x_tensor, const Tensor& w_tensor, const OptionalTensor& bias, const Tensor& out_tensor,
              const Tensor& scale_a_tensor, const Tensor& scale_b_tensor, int64_t choice) {
  const GemmOp& op = kGemmOps[kWvSplitKQ];
  const Argument x(op.name, op.x_name, x_tensor);
  const Argument w(op.name, op.w_name, w_tensor);
  const Argument out(op.name, "out_c", out_tensor);
  const Argument scale_a(op.name, "scale_a", scale_a_tensor);
  const Argument scale_b(op.name, "scale_b", scale_b_tensor);
  CheckedGemm gemm = checked_dense(kWvSplitKQ, x, w);
  out.require_device_of(x);
  out.require_dtype({DType::kF16, DType::kBf16});
  out.require_shape({gemm.problem.n, gemm.problem.m});
  out.require_adjacent_elements();

  EpilogueArgs& epilogue = gemm.args.out;
  epilogue.scale_a = scale_a.device_scalar(x);
  epilogue.scale_b = scale_b.device_scalar(x);
  epilogue.bias = checked_bias(bias, out, gemm.problem);
  out.require_writable({x, w, scale_a, scale_b, optional_argument(op.name, op.bias_name, bias)});
  epilogue.y = out.mutable_data<uint16_t>();
  epilogue.y_stride = out.stride(0);
  epilogue.dtype = out.dtype();
  launch_planned(gemm, x, choice);
}

Tensor vllm_int4_gemm(const Tensor& x_tensor, const Tensor& w_tensor, const Tensor& scale_tensor,
                      const OptionalTensor& zero_tensor, const OptionalTensor& bias, int64_t group_size) {
  const GemmOp& op = kGemmOps[kWvSplitKInt4G];
  const Argument x(op.name, op.x_name, x_tensor);
  const Argument w(op.name, op.w_name, w_tensor);
  const Argument scales(op.name, "in_scale", scale_tensor);
  CheckedGemm gemm = checked_vllm_int4(kWvSplitKInt4G, x, w, scales,
                                       optional_argument(op.name, "in_zero_points", zero_tensor), group_size);
  scales.require_dtype_of(x);
  return launch_into_new_tensor(gemm, x, bias, kDefaultChoice);
}

void linear_by_head(const Tensor& out_tensor, const Tensor& x_tensor, const Tensor& w_tensor) {
  constexpr std::string_view kOp = "linear_by_head";
  const Argument out(kOp, "out", out_tensor);
  const Argument x(kOp, "x", x_tensor);
  const Argument w(kOp, "w", w_tensor);
  const Queue queue = queue_for(x);
  for (const Argument* tensor : {&x, &w, &out}) {
    tensor->require_rank(3, 3);
    tensor->require_device_of(x);
    tensor->require_dtype_of(x);
    tensor->require_row_alignment(tensor == &out ? 2 : 16);
  }
  const ByHeadProblem problem{x.dtype(), x.size(1), x.size(0), w.size(1), x.size(2)};
  w.require_shape({problem.heads, problem.m, problem.k});
  out.require_shape({problem.n, problem.heads, problem.m});
  refuse_if(kOp, by_head_unsupported(problem));
  out.require_writable({x, w});
  const ByHeadArgs args{.x = {x.data(), x.stride_bytes(0)},
                        .w = {w.data(), w.stride_bytes(1)},
                        .y = out.mutable_data<uint16_t>(),
                        .y_stride = out.stride(0),
                        .x_head_stride = x.stride_bytes(1),
                        .w_head_stride = w.stride_bytes(0),
                        .y_head_stride = out.stride(1),
                        .n = static_cast<int>(problem.n),
                        .m = static_cast<int>(problem.m),
                        .k = static_cast<int>(problem.k),
                        .token_tiles_log2 = 0};
  if (out.numel()) {
    launch_by_head(problem, args, queue);
  }
}

void int4_dequantize(const Tensor& out_tensor, const Tensor& w_tensor, const Tensor& scale_tensor,
                     const OptionalTensor& zero_tensor, int64_t group_size) {
  constexpr GemmOpId kId = op_of(kInt4, GemmKind::kDequantize);
  const GemmOp& op = kGemmOps[kId];
  const Argument out(op.name, op.x_name, out_tensor);
  const Argument w(op.name, op.w_name, w_tensor);
  const Argument scales(op.name, "scales", scale_tensor);
  const OptionalArgument zeros = optional_argument(op.name, "zeros", zero_tensor);
  const CheckedGemm gemm = checked_vllm_int4(kId, out, w, scales, zeros, group_size);
  out.require_shape({gemm.problem.m, gemm.problem.k});
  out.require_contiguous();
  out.require_writable({w, scales, zeros});
  dequantize_into(gemm, out.mutable_data());
}

Tensor quantized_gemm(const Tensor& x_tensor, int64_t format, const Tensor& w, const Tensor& scales,
                      const OptionalTensor& zeros, const OptionalTensor& bias, int64_t choice) {
  const Argument x("quantized_gemm", "x", x_tensor);
  CheckedGemm gemm = checked_quantized(checked_format(x.op(), format), GemmKind::kProduct, x, {x.op(), "w", w},
                                       {x.op(), "scales", scales}, optional_argument(x.op(), "zeros", zeros));
  return launch_into_new_tensor(gemm, x, bias, choice);
}

Tensor dequantize(const Tensor& x_tensor, int64_t format, const Tensor& w, const Tensor& scales,
                  const OptionalTensor& zeros) {
  const Argument x("dequantize", "x", x_tensor);
  const CheckedGemm gemm = checked_quantized(checked_format(x.op(), format), GemmKind::kDequantize, x, {x.op(), "w", w},
                                             {x.op(), "scales", scales}, optional_argument(x.op(), "zeros", zeros));
  const int64_t sizes[] = {gemm.problem.m, gemm.problem.k};
  Tensor dense = x.new_empty(sizes, 2, x.dtype());
  dequantize_into(gemm, static_cast<char*>(dense.mutable_data_ptr()));
  return dense;
}

}  // namespace vllm_rocm::ops
