#include "gemm/op_arguments.h"

#include <cmath>
#include <tuple>

#include "torch/queue.h"

namespace vllm_rocm::ops {
namespace {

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

MatrixView checked_table(const Argument& table, const Argument& x, int64_t rows, int64_t groups) {
  table.require_device_of(x);
  table.require_shape({rows, groups});
  table.require_adjacent_elements();
  return {table.data(), table.stride_bytes(0)};
}

// What the formats with groups share. W has k weights in each row.
CheckedGemm checked_groups(GemmOpId op, const Argument& x, const Argument& w, const Argument& scales,
                           const OptionalArgument& zeros, int64_t group_size, int rows_log2) {
  const Queue queue = queue_for(x);
  const Tokens tokens = checked_tokens(x);
  const int64_t m = w.size(0);
  const int64_t k = x.size(-1);
  w.require_adjacent_elements();
  CheckedGemm gemm{queue, {op, x.dtype(), tokens.n, m, k, w.row_alignment(), group_size, scales.dtype()}};
  require_supported(queue, gemm.problem);
  x.require_row_alignment(16);

  gemm.args.x = tokens.rows;
  gemm.args.w = {w.data(), w.stride_bytes(0)};
  GroupTables& tables = gemm.args.groups;
  tables.scales = checked_table(scales, x, ceil_div(m, 1 << rows_log2), ceil_div(k, group_size));
  tables.zeros = {w.data(), 0};
  tables.words_log2 = group_size == k ? 31 : floor_log2(group_size * kGemmOps[op].format.weight_bits / 32);
  tables.rows_log2 = rows_log2;
  tables.scale_dtype = scales.dtype();
  tables.has_zeros = zeros.has_value();
  if (zeros) {
    // vLLM's callers match this text.
    if (zeros->dtype() != DType::kInt32 && zeros->dtype() != DType::kUint32) {
      refuse(x.op(), "Zero points must be int32 or uint32; ", zeros->name(), " has dtype ",
             torch_name_of(zeros->dtype()));
    }
    tables.zeros = checked_table(*zeros, x, ceil_div(m, 8), scales.size(1));
  }
  return gemm;
}

void require_codes(const Argument& w, const Argument& x, const WeightFormat& format) {
  w.require_device_of(x);
  w.require_rank(2, 2);
  if (x.rank() == 0) {
    x.require_rank(2, 2);
  }
  // vLLM's callers match this text for int4.
  if (const int64_t row_bytes = w.size(1) * w.element_bytes(); 8 * row_bytes != x.size(-1) * format.weight_bits) {
    w.reject("must contain M*K", format.weight_bits == 4 ? "/2" : "", " bytes: K is ", x.size(-1),
             ", and its rows have ", row_bytes, " bytes");
  }
}

CheckedGemm checked_part(const Argument& x, const WeightFormat& format, const PartTensors& part) {
  const Argument w(x.op(), "w", *part.w);
  const OptionalArgument scales = optional_argument(x.op(), "scales", part.scales);
  const OptionalArgument zeros = optional_argument(x.op(), "zeros", part.zeros);
  require_tables(format, w, scales, zeros);
  CheckedGemm gemm =
      scales ? checked_quantized(format, GemmKind::kFused, x, w, *scales, zeros) : checked_dense(kFusedDense, x, w);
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
    return std::tuple(gemm.problem.group_size, gemm.problem.scale_dtype, gemm.args.w.stride, tables.scales.stride,
                      tables.zeros.stride, tables.rows_log2, tables.has_zeros);
  };
  return layout(a) == layout(b);
}

}  // namespace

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

WeightFormat checked_format(std::string_view op, int64_t id) {
  if (id < 0 || id >= Formats::kCount) {
    refuse(op, "format is ", id, "; expected 0 to ", Formats::kCount - 1);
  }
  return Formats::kTraits[id];
}

void require_tables(const WeightFormat& format, const Argument& w, const OptionalArgument& scales,
                    const OptionalArgument& zeros) {
  if (scales.has_value() != format.has_groups) {
    w.reject("is ", format.name, scales ? ", and came with scales; expected none" : ", and came without scales");
  }
  if (zeros && !limits_of(format).has_zero_points) {
    zeros->reject("came with a weight that is ", format.name, "; expected none");
  }
}

CheckedGemm checked_vllm_int4(GemmOpId op, const Argument& x, const Argument& w, const Argument& scales,
                              const OptionalArgument& zeros, int64_t group_size) {
  w.require_dtype({DType::kInt8, DType::kUint8, DType::kInt32});
  require_codes(w, x, kInt4);
  return checked_groups(op, x, w, scales, zeros, group_size, 0);
}

CheckedGemm checked_quantized(const WeightFormat& format, GemmKind kind, const Argument& x, const Argument& w,
                              const Argument& scales, const OptionalArgument& zeros) {
  require_tables(format, w, scales, zeros);
  const FormatLimits& limits = limits_of(format);
  w.require_dtype({limits.code_dtype});
  require_codes(w, x, format);
  scales.require_rank(2, 2);
  const bool has_blocks = limits.block_size && scales.size(0) != w.size(0);
  const int64_t group_size = group_size_of(format, x.size(-1), scales.size(1));
  return checked_groups(op_of(format, kind), x, w, scales, zeros, group_size,
                        has_blocks ? floor_log2(limits.block_size) : 0);
}

CheckedGemm checked_parts(const Argument& x, const WeightFormat& format, const PartTensors (&parts)[kMaxParts]) {
  if (!parts[0].w || (parts[2].w && !parts[1].w)) {
    refuse(x.op(), "a weight is missing before one that is present; expected one to three in order");
  }
  CheckedGemm whole = checked_part(x, format, parts[0]);
  whole.problem.part_rows[0] = whole.problem.m;
  for (int index = 1; index < kMaxParts && parts[index].w; ++index) {
    const CheckedGemm gemm = checked_part(x, format, parts[index]);
    if (!have_one_layout(gemm, whole)) {
      refuse(x.op(), "weight ", index, " differs from weight 0; expected the same groups and row strides");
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
  require_epsilon(x.op(), epsilon);
  return {weight.data(), static_cast<float>(weight_offset), static_cast<float>(epsilon), 1.0f / x.size(1), 0, 0};
}

}  // namespace vllm_rocm::ops
