// Checks a GEMM's tensors, and turns them into a problem and the kernels' arguments.
#pragma once

#include "gemm/launch.h"
#include "torch/argument.h"

namespace vllm_rocm::ops {

// A problem whose arguments have passed their checks.
struct CheckedGemm {
  Queue queue;
  GemmProblem problem;
  GemmArgs args{};
};

// The tensors of one part of a fused call.
struct PartTensors {
  const OptionalTensor& w;
  const OptionalTensor& scales;
  const OptionalTensor& zeros;
  const OptionalTensor& bias;
};

// For W in the dtype of X.
CheckedGemm checked_dense(GemmOpId op, const Argument& x, const Argument& w);

WeightFormat checked_format(std::string_view op, int64_t id);

// A dense weight has no scales and no zero points, and a quantized one must have scales.
void require_tables(const WeightFormat& format, const Argument& w, const OptionalArgument& scales,
                    const OptionalArgument& zeros);

// For vLLM's int4 ops, which name the group size and take the codes as bytes or as words.
CheckedGemm checked_vllm_int4(GemmOpId op, const Argument& x, const Argument& w, const Argument& scales,
                              const OptionalArgument& zeros, int64_t group_size);

// The scales' shape gives the groups.
CheckedGemm checked_quantized(const WeightFormat& format, GemmKind kind, const Argument& x, const Argument& w,
                              const Argument& scales, const OptionalArgument& zeros);

CheckedGemm checked_parts(const Argument& x, const WeightFormat& format, const PartTensors (&parts)[kMaxParts]);

// `like` has the bias's device and dtype. Where the bias wraps, an empty one is no bias.
Bias checked_bias(const OptionalTensor& tensor, const Argument& like, const GemmProblem& problem);

NormPrologueArgs checked_norm(const Argument& weight, const Argument& x, double epsilon, double weight_offset);

}  // namespace vllm_rocm::ops
