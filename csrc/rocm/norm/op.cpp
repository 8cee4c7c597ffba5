#include "norm/op.h"

#include "norm/launch.h"
#include "torch/queue.h"

namespace vllm_rocm::ops {
namespace {

constexpr std::string_view kOpNames[] = {"rms_norm", "fused_add_rms_norm", "gated_rms_norm"};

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

// Merges the outer dimensions that all three tensors step through evenly, so that most calls need no division.
void describe_rows(NormArgs& args, const Argument& x, const Argument& out, const Argument& other) {
  const std::pair<NormRows*, const Argument*> operands[] = {{&args.x, &x}, {&args.out, &out}, {&args.other, &other}};
  int64_t sizes[kNormOuterDims] = {1, 1, 1};
  int dims = 0;
  for (int dim = x.rank() - 2; dim >= 0; --dim) {
    if (x.size(dim) == 1) {
      continue;
    }
    const auto continues = [&](const auto& operand) {
      return operand.second->stride(dim) * x.element_bytes() == operand.first->stride[dims - 1] * sizes[dims - 1];
    };
    if (dims == 0 || !std::all_of(std::begin(operands), std::end(operands), continues)) {
      for (const auto& [rows, tensor] : operands) {
        rows->stride[dims] = tensor->stride(dim) * x.element_bytes();
      }
      ++dims;
    }
    sizes[dims - 1] *= x.size(dim);
  }
  args.inner_size = dims > 1 ? static_cast<uint32_t>(sizes[0]) : 0;
  args.middle_size = static_cast<uint32_t>(sizes[1]);
}

OptionalArgument checked_weight(const Call& call, const Argument& x) {
  if (!call.weight) {
    return std::nullopt;
  }
  const Argument weight(x.op(), "weight", *call.weight);
  weight.require_device_of(x);
  weight.require_shape({x.size(-1)});
  weight.require_adjacent_elements();
  return weight;
}

float* checked_rstd(const Call& call, const Argument& x, const OptionalArgument& weight, int64_t rows) {
  if (!call.rstd) {
    return nullptr;
  }
  const Argument rstd(x.op(), "rstd", *call.rstd);
  rstd.require_device_of(x);
  rstd.require_dtype({DType::kF32});
  if (rstd.numel() != rows || !rstd.is_contiguous()) {
    rstd.reject("must be contiguous, with one float for each row");
  }
  rstd.require_writable({x, weight, Argument(x.op(), "z", call.other ? *call.other : call.input)});
  return rstd.mutable_data<float>();
}

Tensor run(const Call& call) {
  const std::string_view op = kOpNames[static_cast<int>(call.mode)];
  const bool adds = call.mode == NormMode::kAdd;
  const Argument x(op, "input", call.input);
  const Queue queue = queue_for(x);
  x.require_rank(2, 4);
  x.require_adjacent_elements();
  const Gating last_gating = call.out ? Gating::kSigmoid : Gating::kAdd;  // Only the private op adds.
  if (call.activation < 0 || call.activation > static_cast<int>(last_gating)) {
    refuse(op, "activation is ", call.activation, "; expected 0 (silu) or 1 (sigmoid)");
  }
  const OptionalArgument weight = checked_weight(call, x);
  const int64_t width = x.size(-1);
  const int64_t rows = width ? x.numel() / width : 0;
  NormProblem problem{call.mode, x.dtype(), weight ? weight->dtype() : x.dtype(), rows, width, false, call.epsilon};
  refuse_if(op, norm_unsupported(problem));

  const Tensor out_tensor = call.out ? *call.out : x.new_empty(x.sizes(), x.rank(), x.dtype());
  const Argument out(op, adds ? "input" : "out", out_tensor);
  const Argument other(op, adds ? "residual" : "z", call.other ? *call.other : call.input);
  check_like(out, x);
  check_like(other, x);
  if (adds) {
    out.require_writable({weight});
    other.require_writable({x, weight});
  } else if (call.out) {
    out.require_writable({weight});
    out.require_disjoint_or_same(x);
    out.require_disjoint_or_same(other);
  }
  NormArgs args{};
  args.rstd = checked_rstd(call, x, weight, rows);
  if (rows == 0) {
    return out_tensor;
  }

  args.epsilon = static_cast<float>(call.epsilon);
  args.gating = static_cast<Gating>(call.activation);
  args.weight_offset = 1.0f;
  if (weight) {
    args.weight = weight->data();
    // Adding -0 leaves the sign of a zero weight alone.
    args.weight_offset = call.weight_offset == 0.0 ? -0.0f : static_cast<float>(call.weight_offset);
  }
  args.out.data = out.mutable_data();
  args.other.data = adds ? other.mutable_data() : const_cast<char*>(other.data());
  args.x.data = const_cast<char*>(x.data());
  describe_rows(args, x, out, other);
  const int weight_alignment = weight ? weight->row_alignment() : 16;
  problem.aligned = std::min({x.row_alignment(), out.row_alignment(), other.row_alignment(), weight_alignment}) == 16;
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
