#include "attention/op.h"
#include "attention/op_arguments.h"
#include "torch/queue.h"

namespace vllm_rocm::ops {

void latent_rope_and_cache(const Tensor& q_out_tensor, const Tensor& q_tensor, const Tensor& kv_tensor,
                           const Tensor& angles_tensor, bool interleaved, const Tensor& weight_tensor, double epsilon,
                           const Tensor& cache_tensor, const Tensor& slot_tensor) {
  constexpr std::string_view kOp = "latent_rope_and_cache";
  const Argument q_out(kOp, "q_out", q_out_tensor);
  const Argument q(kOp, "q", q_tensor);
  const Argument kv(kOp, "kv", kv_tensor);
  const Argument angles(kOp, "angles", angles_tensor);
  const Argument weight(kOp, "weight", weight_tensor);
  const Argument cache(kOp, "cache", cache_tensor);
  const Argument slots(kOp, "slots", slot_tensor);
  const Queue queue = queue_for(kv);

  RopeProblem problem{kv.dtype(), checked_caches(kv, cache, cache), kv.size(0), 0};
  check_angles(angles, kv, problem.cache.head);
  const int64_t rotated = angles.size(1);
  const int64_t latent = problem.cache.value_head = problem.cache.head - rotated;
  kv.require_shape({problem.tokens, 1, problem.cache.head});
  cache.require_shape({cache.size(0), cache.size(1), 1, problem.cache.head});
  q.require_rank(3, 3);
  for (const Argument* heads : {&q, &q_out}) {
    heads->require_device_of(kv);
    heads->require_dtype_of(kv);
    heads->require_shape({problem.tokens, q.size(1), rotated});
    heads->require_adjacent_elements();
  }
  problem.heads = q.size(1) + 1;
  refuse_if(kOp, latent_rope_unsupported(problem));
  kv.require_adjacent_elements();
  weight.require_vector(kv, latent, {problem.dtype});
  slots.require_vector(kv, problem.tokens, {DType::kInt32});
  require_epsilon(kOp, epsilon);
  q_out.require_writable({cache, q, kv, angles, weight, slots});
  cache.require_writable({q, kv, angles, weight, slots});

  const LatentRopeArgs args{.q = heads_view(q, q.data()),
                            .q_out = heads_view(q_out, q_out.mutable_data()),
                            .kv = kv.data(),
                            .kv_stride = kv.stride_bytes(0),
                            .angles = angles.data<float>(),
                            .angles_stride = angles.stride(0),
                            .slots = slots.data<int>(),
                            .weight = weight.data<uint16_t>(),
                            .heads = static_cast<int>(q.size(1)),
                            .latent = static_cast<int>(latent),
                            .rotated_pairs = static_cast<int>(rotated / 2),
                            .interleaved = interleaved,
                            .dtype = problem.dtype,
                            .inverse_latent = 1.0f / latent,
                            .epsilon = static_cast<float>(epsilon),
                            .cache_slots = static_cast<int>(cache.size(0) * cache.size(1)),
                            .block_size = Divisor::of(cache.size(1)),
                            .cache = cache_view(cache, cache.mutable_data(), std::nullopt)};
  if (problem.tokens) {
    launch_latent_rope(plan_latent_rope(queue.arch, problem.tokens, problem.heads), args, queue);
  }
}

}  // namespace vllm_rocm::ops
