#include "gemm/op.h"

#include <cmath>
#include <tuple>

#include "gemm/launch.h"
#include "torch/queue.h"

namespace vllm_rocm::ops {
namespace {

GemmOpId checked_op(int64_t op, const WeightFormat& format) {
  const bool is_listed = op >= 0 && op < std::ssize(kGemmOps) && kGemmOps[op].format == format;
  if (!is_listed || op == kWvSplitKQ || op >= kInt4Dequantize) {
    refuse("gemm", "op is ", op, "; expected the number of an op for this weight format");
  }
  return static_cast<GemmOpId>(op);
}

void require_supported(const Queue& queue, const GemmProblem& problem) {
  if (const auto reason = gemm_unsupported(queue.arch, problem)) {
    throw std::runtime_error(*reason);
  }
}

// X as n rows. It is a matrix with any row stride, or a tensor of another rank whose rows are evenly spaced.
struct Tokens {
  int64_t n;
  MatrixView rows;
};

Tokens checked_tokens(const Argument& x) {
  if (x.rank() == 0) {
    x.require_rank(2, 2);
  }
  int64_t n = 1;
  int64_t stride = 0;
  for (int dim = x.rank() - 2; dim >= 0; --dim) {
    if (x.size(dim) == 1) {
      continue;
    }
    if (n == 1) {
      stride = x.stride_bytes(dim);
    }
    if (x.numel() && x.stride_bytes(dim) != n * stride) {
      x.reject("has unevenly spaced rows; expected one row stride");
    }
    n *= x.size(dim);
  }
  return {n, {x.data(), stride}};
}

// `like` has the bias's device and dtype. Where the bias wraps, an empty one is no bias.
Bias checked_bias(const OptionalTensor& tensor, const Argument& like, const GemmProblem& p) {
  if (!tensor) {
    return {};
  }
  const GemmOp& op = p.op();
  if (!op.bias_name) {
    refuse(op.name, "got a bias; expected none");
  }
  const Argument bias(op.name, op.bias_name, *tensor);
  if (bias.numel() == 0 && (op.bias_wraps || p.m == 0)) {
    return {};
  }
  bias.require_device_of(like);
  bias.require_dtype_of(like);
  bias.require_rank(1, 2);
  const int64_t rows = bias.rank() == 2 ? bias.size(0) : 1;
  const int64_t cols = bias.size(-1);
  if (!op.bias_wraps && (rows != 1 || cols != p.m)) {
    bias.reject("has shape ", bias.shape(), "; expected m = ", p.m, " elements");
  }
  if (p.m % cols || p.n % rows) {
    bias.reject("has shape ", bias.shape(), "; expected [Bx] or [By, Bx], where Bx divides m = ", p.m,
                " and By divides n = ", p.n);
  }
  const int64_t row_stride = bias.rank() == 2 ? bias.stride(0) : 0;
  return {bias.data<uint16_t>(), static_cast<int>(rows), static_cast<int>(cols), row_stride, bias.stride(-1)};
}

// A problem whose arguments have passed their checks.
struct CheckedGemm {
  Queue queue;
  GemmProblem problem;
  GemmArgs args{};
};

// For W in the dtype of X.
CheckedGemm checked_dense(GemmOpId op, const Argument& x, const Argument& w) {
  w.require_device_of(x);
  const Queue queue = queue_for(x);
  const Tokens tokens = checked_tokens(x);
  w.require_rank(2, 2);
  if (x.size(-1) != w.size(1)) {
    x.reject("has shape ", x.shape(), "; expected k = ", w.size(1), " columns, as ", w.name(), " has");
  }
  w.require_adjacent_elements();
  CheckedGemm gemm{queue, {op, x.dtype(), tokens.n, w.size(0), w.size(1), w.row_alignment()}};
  require_supported(queue, gemm.problem);
  w.require_dtype_of(x);
  x.require_row_alignment(16);
  gemm.args.x = tokens.rows;
  gemm.args.w = {w.data(), w.stride_bytes(0)};
  return gemm;
}

MatrixView checked_table(const Argument& table, const Argument& x, int64_t rows, int64_t groups) {
  table.require_device_of(x);
  table.require_shape({rows, groups});
  table.require_adjacent_elements();
  return {table.data(), table.stride_bytes(0)};
}

CheckedGemm checked_int4(GemmOpId op, const Argument& x, const Argument& w, const Argument& scales,
                         const OptionalArgument& zeros, int64_t group_size) {
  w.require_device_of(x);
  const Queue queue = queue_for(x);
  const Tokens tokens = checked_tokens(x);
  w.require_rank(2, 2);
  w.require_dtype({DType::kInt8, DType::kUint8, DType::kInt32});
  const int64_t m = w.size(0);
  const int64_t k = x.size(-1);
  const int64_t row_bytes = w.size(1) * w.element_bytes();
  // vLLM's callers match this text, and the one about zero points.
  if (2 * row_bytes != k) {
    w.reject("must contain M*K/2 bytes: K is ", k, ", and its rows have ", row_bytes, " bytes");
  }
  w.require_adjacent_elements();
  CheckedGemm gemm{queue, {op, x.dtype(), tokens.n, m, k, w.row_alignment(), group_size, scales.dtype()}};
  require_supported(queue, gemm.problem);
  x.require_row_alignment(16);

  gemm.args.x = tokens.rows;
  gemm.args.w = {w.data(), w.stride_bytes(0)};
  GroupTables& tables = gemm.args.groups;
  tables.scales = checked_table(scales, x, m, k / group_size);
  tables.zeros = {w.data(), 0};
  tables.words_log2 = group_size == k ? 31 : floor_log2(group_size / 8);
  tables.scale_dtype = scales.dtype();
  tables.has_zeros = zeros.has_value();
  if (zeros) {
    if (zeros->dtype() != DType::kInt32 && zeros->dtype() != DType::kUint32) {
      refuse(x.op(), "Zero points must be int32 or uint32; ", zeros->name(), " has dtype ",
             torch_name_of(zeros->dtype()));
    }
    tables.zeros = checked_table(*zeros, x, ceil_div(m, 8), k / group_size);
  }
  return gemm;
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
  if (problem.normed) {
    launch_normed_gemm(*plan, problem.dtype, args, queue);
  } else if (problem.op().format == kDense) {
    launch_dense_gemm(*plan, problem.dtype, args, queue);
  } else if (problem.op().format == kInt4) {
    launch_int4_gemm(*plan, problem.dtype, args, queue);
  } else {
    throw std::logic_error("a weight format has no launcher");
  }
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

// The tensors of one part of a fused call.
struct PartTensors {
  const OptionalTensor& w;
  const OptionalTensor& scales;
  const OptionalTensor& zeros;
  const OptionalTensor& bias;
};

CheckedGemm checked_part(const Argument& x, const PartTensors& part) {
  const Argument w(x.op(), "w", *part.w);
  const OptionalArgument scales = optional_argument(x.op(), "scales", part.scales);
  const OptionalArgument zeros = optional_argument(x.op(), "zeros", part.zeros);
  if (scales) {
    scales->require_rank(2, 2);
  } else if (zeros) {
    zeros->reject("came without scales; expected both or neither");
  }
  CheckedGemm gemm =
      scales ? checked_int4(kFusedInt4, x, w, *scales, zeros, x.size(1) / std::max<int64_t>(scales->size(1), 1))
             : checked_dense(kFusedDense, x, w);
  if (gemm.problem.m == 0) {
    w.reject("has no rows; expected at least one");
  }
  gemm.args.out.bias = checked_bias(part.bias, x, gemm.problem);
  if (part.bias) {
    Argument(x.op(), "bias", *part.bias).require_adjacent_elements();
  }
  return gemm;
}

bool have_one_layout(const CheckedGemm& a, const CheckedGemm& b) {
  const auto layout = [](const CheckedGemm& gemm) {
    const GroupTables& tables = gemm.args.groups;
    return std::tuple(gemm.problem.op_id, gemm.problem.group_size, gemm.problem.scale_dtype, gemm.args.w.stride,
                      tables.scales.stride, tables.zeros.stride, tables.has_zeros);
  };
  return layout(a) == layout(b);
}

CheckedGemm checked_parts(const Argument& x, const PartTensors (&parts)[kMaxParts]) {
  if (!parts[0].w || (parts[2].w && !parts[1].w)) {
    refuse(x.op(), "a weight is missing before one that is present; expected one to three in order");
  }
  CheckedGemm whole = checked_part(x, parts[0]);
  whole.problem.part_rows[0] = whole.problem.m;
  for (int index = 1; index < kMaxParts && parts[index].w; ++index) {
    const CheckedGemm gemm = checked_part(x, parts[index]);
    if (!have_one_layout(gemm, whole)) {
      refuse(x.op(), "weight ", index, " differs from weight 0; expected the same format, groups and row strides");
    }
    const GemmArgs& own = gemm.args;
    const int rows = static_cast<int>(gemm.problem.m);
    whole.args.later_parts[index - 1] = {
        own.w.data, own.groups.scales.data, own.groups.zeros.data, own.out.bias.data, rows, 0};
    whole.problem.part_rows[index] = gemm.problem.m;
    whole.problem.m += gemm.problem.m;
    whole.problem.w_alignment = std::min(whole.problem.w_alignment, gemm.problem.w_alignment);
  }
  require_supported(whole.queue, whole.problem);
  whole.args.out.bias = {.data = whole.args.out.bias.data, .cols = INT32_MAX, .col_stride = 1};
  return whole;
}

NormPrologueArgs checked_norm(const Argument& weight, const Argument& x, double epsilon, double weight_offset) {
  weight.require_device_of(x);
  weight.require_dtype_of(x);
  weight.require_shape({x.size(1)});
  weight.require_row_alignment(16);
  if (!(epsilon >= 0.0 && std::isfinite(epsilon))) {
    refuse(x.op(), "epsilon is ", epsilon, "; expected a finite number that is not negative");
  }
  return {weight.data(), static_cast<float>(weight_offset), static_cast<float>(epsilon), 1.0f / x.size(1), 0, 0};
}

}  // namespace

Tensor fused_linear(const Tensor& x_tensor, const OptionalTensor& norm_weight, double epsilon, double weight_offset,
                    int64_t activation, const OptionalTensor& residual_tensor, const OptionalTensor& w0,
                    const OptionalTensor& scales0, const OptionalTensor& zeros0, const OptionalTensor& bias0,
                    const OptionalTensor& w1, const OptionalTensor& scales1, const OptionalTensor& zeros1,
                    const OptionalTensor& bias1, const OptionalTensor& w2, const OptionalTensor& scales2,
                    const OptionalTensor& zeros2, const OptionalTensor& bias2, int64_t choice) {
  const Argument x("fused_linear", "x", x_tensor);
  x.require_rank(2, 2);
  CheckedGemm gemm =
      checked_parts(x, {{w0, scales0, zeros0, bias0}, {w1, scales1, zeros1, bias1}, {w2, scales2, zeros2, bias2}});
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
    if (!residual->is_contiguous()) {
      residual->reject("must be contiguous");
    }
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
  const GemmOpId id = checked_op(op_number, kDense);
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

Tensor int4_gemm(const Tensor& x_tensor, const Tensor& w_tensor, const Tensor& scale_tensor,
                 const OptionalTensor& zero_tensor, const OptionalTensor& bias, int64_t group_size, int64_t op_number,
                 int64_t choice) {
  const GemmOpId id = checked_op(op_number, kInt4);
  const GemmOp& op = kGemmOps[id];
  const Argument x(op.name, op.x_name, x_tensor);
  const Argument w(op.name, op.w_name, w_tensor);
  const Argument scales(op.name, "in_scale", scale_tensor);
  CheckedGemm gemm =
      checked_int4(id, x, w, scales, optional_argument(op.name, "in_zero_points", zero_tensor), group_size);
  if (id == kWvSplitKInt4G) {
    scales.require_dtype_of(x);
  }
  return launch_into_new_tensor(gemm, x, bias, choice);
}

void int4_dequantize(const Tensor& out_tensor, const Tensor& w_tensor, const Tensor& scale_tensor,
                     const OptionalTensor& zero_tensor, int64_t group_size) {
  const GemmOp& op = kGemmOps[kInt4Dequantize];
  const Argument out(op.name, op.x_name, out_tensor);
  const Argument w(op.name, op.w_name, w_tensor);
  const Argument scales(op.name, "scales", scale_tensor);
  const OptionalArgument zeros = optional_argument(op.name, "zeros", zero_tensor);
  const auto [queue, problem, args] = checked_int4(kInt4Dequantize, out, w, scales, zeros, group_size);
  out.require_shape({problem.m, problem.k});
  if (!out.is_contiguous()) {
    out.reject("must be contiguous");
  }
  out.require_writable({w, scales, zeros});
  if (problem.m == 0) {
    return;
  }
  const Geometry geometry = plan_dequantize(problem.m, problem.k);
  const DequantizeArgs dequantize{args.w, args.groups, static_cast<int>(problem.k / 8),
                                  static_cast<uint32_t>(geometry.blocks / problem.m), out.mutable_data()};
  launch_int4_dequantize(geometry, problem.dtype, dequantize, queue);
}

}  // namespace vllm_rocm::ops
