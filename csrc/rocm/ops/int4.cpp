#include "ops/gemm_call.h"
#include "ops/overlap.h"
#include "ops/quantized.h"

namespace vllm_rocm::ops {
namespace {

constexpr std::string_view kOp = "wvSplitK_int4_g";

struct Weight {
  Rows rows;
  int m;
  int alignment;
  Int4Groups groups;
};

void require_table(const Argument& table, const Argument& x, int64_t rows, int64_t groups) {
  table.require_device_of(x);
  if (table.rank() != 2 || table.size(0) != rows || table.size(1) != groups) {
    table.reject("has shape ", table.shape(), "; it takes [", rows, ", ", groups, "]");
  }
  table.require_adjacent_elements();
}

// `x` gives the device and k.
Weight checked_weight(const Argument& x, const Tensor& w_tensor, const Tensor& scale_tensor,
                      const OptionalTensor& zero_tensor, int64_t group) {
  const Argument w(kOp, "in_a", w_tensor), scales(kOp, "in_scale", scale_tensor);
  w.require_device_of(x);
  w.require_rank(2, 2);
  const ScalarType type = w.scalar_type();
  if (type != ScalarType::Char && type != ScalarType::Byte && type != ScalarType::Int) {
    w.reject("has dtype ", torch_name_of(type), "; it takes int8, uint8 or int32");
  }
  const int64_t m = w.size(0), k = x.size(-1);
  if (2 * w.size(1) * w.element_bytes() != k) {
    w.reject("must contain M*K/2 bytes: K is ", k, ", and its rows have ", w.size(1) * w.element_bytes(), " bytes");
  }
  if (k == 0 || k % 8 || std::max(k, m) > kMaxExtent) {
    w.reject("has m = ", m, " and k = ", k, "; it takes a k that is a positive multiple of 8, and sizes up to 2^30");
  }
  if (!is_int4_group(group, k)) {
    refuse(kOp, "group_size is ", group, "; it takes k = ", k, " or a power of two from 8 up that divides it");
  }
  w.require_row_alignment(4);
  require_table(scales, x, m, k / group);

  const Rows rows{w.data(), w.stride(0) * w.element_bytes()};
  Int4Groups groups{{scales.data(), scales.stride(0) * 2},
                    {rows.data, 0},
                    group == k ? 31 : floor_log2(group / 8),
                    scales.dtype_among({DType::kF16, DType::kBf16}),
                    zero_tensor.has_value()};
  if (zero_tensor) {
    const Argument zeros(kOp, "in_zero_points", *zero_tensor);
    if (zeros.scalar_type() != ScalarType::Int && zeros.scalar_type() != ScalarType::UInt32) {
      refuse(kOp, "Zero points must be int32 or uint32; in_zero_points has dtype ", torch_name_of(zeros.scalar_type()));
    }
    require_table(zeros, x, ceil_div(m, 8), k / group);
    groups.zeros = {zeros.data(), zeros.stride(0) * 4};
  }
  return {rows, static_cast<int>(m), w.row_alignment(), groups};
}

}  // namespace

Tensor int4(const Tensor& x_tensor, const Tensor& w, const Tensor& scales, const OptionalTensor& zeros,
            const OptionalTensor& bias, int64_t group_size, int64_t choice) {
  const Argument x(kOp, "in_b", x_tensor);
  const Queue queue = queue_for(x);
  if (x.rank() == 0) x.require_rank(2, 2);
  const DType dtype = x.dtype_among({DType::kF16, DType::kBf16});
  const Tokens tokens = tokens_of(x);
  if (tokens.n > kInt4MaxTokens) x.reject("has n = ", tokens.n, " tokens; it takes at most ", kInt4MaxTokens);
  const Weight weight = checked_weight(x, w, scales, zeros, group_size);
  x.require_row_alignment(16);

  GemmArgs args{};
  args.x = tokens.rows, args.w = weight.rows, args.groups = weight.groups;
  args.out.bias = checked_bias(bias, "in_bias", x, tokens.n, weight.m, true);
  const GemmProblem problem{dtype, static_cast<int>(tokens.n),   weight.m,        static_cast<int>(x.size(-1)),
                            false, static_cast<int>(group_size), weight.alignment};
  Tensor y = attach_output(args.out, x, weight.m, dtype);
  run_gemm(x, problem, args, choice, queue);
  return y;
}

Tensor wv_split_k_int4_g(const Tensor& in_a, const Tensor& in_b, const Tensor& in_scale,
                         const OptionalTensor& in_zero_points, const OptionalTensor& in_bias, int64_t cu_count,
                         int64_t group_size) {
  check_cu_count(kOp, cu_count);
  const Argument x(kOp, "in_b", in_b);
  x.require_rank(2, 2);
  x.dtype_among({DType::kF16, DType::kBf16});
  Argument(kOp, "in_scale", in_scale).require_dtype_of(x);
  return int4(in_b, in_a, in_scale, in_zero_points, in_bias, group_size, kDefaultChoice);
}

void int4_dequantize(const Tensor& out_tensor, const Tensor& w, const Tensor& scales, const OptionalTensor& zeros,
                     int64_t group_size) {
  const Argument out("int4_dequantize", "out", out_tensor);
  const Queue queue = queue_for(out);
  out.require_rank(2, 2);
  const DType dtype = out.dtype_among({DType::kF16, DType::kBf16});
  const Weight weight = checked_weight(out, w, scales, zeros, group_size);
  if (out.size(0) != weight.m || !out_tensor.is_contiguous()) out.reject("is not a contiguous [m, k]");
  out.require_row_alignment(16);
  if (weight.m == 0) return;
  launch_dequantize({weight.rows, weight.groups, weight.m, static_cast<int>(out.size(1) / 8), 0, out.mutable_data()},
                    dtype, queue);
}

}  // namespace vllm_rocm::ops
