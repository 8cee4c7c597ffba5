#include "ops/norm.h"

#include <cmath>

#include "ops/overlap.h"
#include "ops/queue.h"
#include "rms_norm.h"

namespace vllm_rocm::ops {
namespace {

constexpr std::string_view kOpNames[] = {"rms_norm", "fused_add_rms_norm", "gated_rms_norm"};
constexpr int64_t kMaxRows = int64_t{1} << 31;

struct Call {
  NormMode mode;
  const Tensor& input;
  const Tensor* out;    // Null to allocate it.
  const Tensor* other;  // The residual or the gate.
  const Tensor* weight;
  double epsilon;
  double weight_offset = 0.0;
  int64_t activation = 0;
  const Tensor* rstd = nullptr;
};

const Tensor* pointer_to(const OptionalTensor& tensor) { return tensor ? &*tensor : nullptr; }

void check_like(const Argument& tensor, const Argument& input) {
  tensor.require_device_of(input);
  tensor.require_dtype_of(input);
  tensor.require_shape_of(input);
  tensor.require_adjacent_elements();
}

void check_scalars(std::string_view op, const Call& call) {
  if (!(call.epsilon >= 0.0) || !std::isfinite(static_cast<float>(call.epsilon))) {
    refuse(op, "epsilon is ", call.epsilon, "; it takes a finite number that is not negative");
  }
  if (call.activation != 0 && call.activation != 1) {
    refuse(op, "activation is ", call.activation, "; it takes 0 (silu) or 1 (sigmoid)");
  }
}

// Merges the outer dimensions that all three tensors step through evenly, so that most calls need no division.
void describe_rows(NormArgs& args, const Argument& x, const Argument& out, const Argument& other) {
  const std::pair<NormRows*, const Argument*> operands[] = {{&args.x, &x}, {&args.out, &out}, {&args.other, &other}};
  int64_t sizes[kNormOuterDims] = {1, 1, 1};
  int dims = 0;
  for (int dim = x.rank() - 2; dim >= 0; --dim) {
    if (x.size(dim) == 1) continue;
    const auto continues = [&](const auto& operand) {
      return operand.second->stride(dim) * x.element_bytes() == operand.first->stride[dims - 1] * sizes[dims - 1];
    };
    if (dims == 0 || !std::all_of(std::begin(operands), std::end(operands), continues)) {
      for (const auto& [rows, tensor] : operands) rows->stride[dims] = tensor->stride(dim) * x.element_bytes();
      ++dims;
    }
    sizes[dims - 1] *= x.size(dim);
  }
  args.inner_size = dims > 1 ? static_cast<uint32_t>(sizes[0]) : 0;
  args.middle_size = static_cast<uint32_t>(sizes[1]);
}

Tensor run(const Call& call) {
  const std::string_view op = kOpNames[static_cast<int>(call.mode)];
  const bool adds = call.mode == NormMode::kAdd;
  const Argument x(op, "input", call.input);
  const Queue queue = queue_for(x);
  const DType dtype = x.dtype_among({DType::kF16, DType::kBf16, DType::kF32});
  x.require_rank(2, 4);
  x.require_adjacent_elements();
  check_scalars(op, call);
  const int64_t width = x.size(-1), rows = width ? x.numel() / width : 0;
  if (width > kMaxExtent || rows > kMaxRows)
    x.reject("has shape ", x.shape(), "; it takes up to 2^31 rows of up to 2^30");

  const Tensor out_tensor = call.out ? *call.out : x.new_empty(x.sizes(), x.rank(), dtype);
  const Argument out(op, adds ? "input" : "out", out_tensor);
  const Argument other(op, adds ? "residual" : "z", call.other ? *call.other : call.input);
  check_like(out, x);
  check_like(other, x);
  if (call.out) require_no_self_overlap(out);
  if (adds) {
    require_no_self_overlap(other);
    require_disjoint(other, x);
  } else if (call.out) {
    require_disjoint_or_same(out, x);
    if (call.other) require_disjoint_or_same(out, other);
  }

  NormProblem problem{call.mode,
                      dtype,
                      dtype,
                      rows,
                      static_cast<int>(width),
                      std::min({x.row_alignment(), out.row_alignment(), other.row_alignment()}) == 16};
  NormArgs args{};
  args.epsilon = static_cast<float>(call.epsilon), args.sigmoid = call.activation == 1, args.weight_offset = 1.0f;
  if (call.weight) {
    const Argument weight(op, "weight", *call.weight);
    weight.require_device_of(x);
    problem.weight_dtype =
        dtype == DType::kF32 ? weight.dtype_among({dtype}) : weight.dtype_among({dtype, DType::kF32});
    if (weight.rank() != 1 || weight.size(0) != width)
      weight.reject("has shape ", weight.shape(), "; it takes [", width, "]");
    weight.require_adjacent_elements();
    if (call.out) require_disjoint(out, weight);
    if (adds) require_disjoint(other, weight);
    problem.aligned &= weight.row_alignment() == 16;
    args.weight = weight.data();
    // Adding -0 leaves the sign of a zero weight alone.
    args.weight_offset = call.weight_offset == 0.0 ? -0.0f : static_cast<float>(call.weight_offset);
  }
  if (call.rstd) {
    const Argument rstd(op, "rstd", *call.rstd);
    rstd.require_device_of(x);
    rstd.dtype_among({DType::kF32});
    if (rstd.numel() != rows || !call.rstd->is_contiguous()) rstd.reject("is not one adjacent float for each row");
    args.rstd = rstd.mutable_data<float>();
  }
  if (rows == 0) return out_tensor;

  args.out.data = out.mutable_data();
  args.other.data = adds ? other.mutable_data() : const_cast<char*>(other.data());
  args.x.data = const_cast<char*>(x.data());
  describe_rows(args, x, out, other);
  launch_norm(problem, args, queue);
  return out_tensor;
}

}  // namespace

void rms_norm(const Tensor& out, const Tensor& input, const Tensor& weight, double epsilon) {
  run({NormMode::kPlain, input, &out, nullptr, &weight, epsilon});
}

void fused_add_rms_norm(const Tensor& input, const Tensor& residual, const Tensor& weight, double epsilon) {
  run({NormMode::kAdd, input, &input, &residual, &weight, epsilon});
}

void gated_rms_norm(const Tensor& out, const Tensor& input, const Tensor& z, const Tensor& weight, double epsilon,
                    int64_t activation) {
  run({NormMode::kGated, input, &out, &z, &weight, epsilon, 0.0, activation});
}

Tensor norm(const Tensor& input, const OptionalTensor& z, const OptionalTensor& weight, const OptionalTensor& rstd,
            double epsilon, double weight_offset, int64_t activation) {
  return run({z ? NormMode::kGated : NormMode::kPlain, input, nullptr, pointer_to(z), pointer_to(weight), epsilon,
              weight_offset, activation, pointer_to(rstd)});
}

void add_norm(const Tensor& input, const Tensor& residual, const OptionalTensor& weight, double epsilon,
              double weight_offset) {
  run({NormMode::kAdd, input, &input, &residual, pointer_to(weight), epsilon, weight_offset});
}

}  // namespace vllm_rocm::ops
