#include "attention/op.h"
#include "attention/op_arguments.h"
#include "torch/queue.h"

namespace vllm_rocm::ops {
namespace {

const uint16_t* checked_head_weight(const OptionalArgument& weight, const Argument& qkv) {
  if (!weight) {
    return nullptr;
  }
  weight->require_vector(qkv, qkv.size(2), {qkv.dtype()});
  return weight->data<uint16_t>();
}

void check_angles(const Argument& angles, const Argument& tokens, int64_t most) {
  angles.require_device_of(tokens);
  angles.require_dtype({DType::kF32});
  angles.require_rank(2, 2);
  angles.require_adjacent_elements();
  if (angles.size(0) != tokens.size(0) || angles.size(1) < 2 || angles.size(1) % 2 || angles.size(1) > most) {
    angles.reject("has shape ", angles.shape(), "; expected ", tokens.size(0), " rows of an even size from 2 to ",
                  most);
  }
}

}  // namespace

Tensor rope_and_cache(const Tensor& qkv_tensor, const Tensor& angles_tensor, bool interleaved,
                      const OptionalTensor& q_weight_tensor, const OptionalTensor& k_weight_tensor, double epsilon,
                      double weight_offset, const Tensor& k_cache_tensor, const Tensor& v_cache_tensor,
                      const Tensor& slot_tensor, bool gated) {
  constexpr std::string_view kOp = "rope_and_cache";
  const Argument qkv(kOp, "qkv", qkv_tensor);
  const Argument angles(kOp, "angles", angles_tensor);
  const OptionalArgument q_weight = optional_argument(kOp, "q_weight", q_weight_tensor);
  const OptionalArgument k_weight = optional_argument(kOp, "k_weight", k_weight_tensor);
  const Argument k_cache(kOp, "k_cache", k_cache_tensor);
  const Argument v_cache(kOp, "v_cache", v_cache_tensor);
  const Argument slots(kOp, "slots", slot_tensor);
  const Queue queue = queue_for(qkv);

  const CacheLayout cache = checked_caches(qkv, k_cache, v_cache);
  const RopeProblem problem{qkv.dtype(), cache, qkv.size(0), qkv.size(1)};
  const int q_step = gated ? 2 : 1;
  const int64_t q_heads = (problem.heads - 2 * cache.kv_heads) / q_step;
  if (q_heads < 1 || problem.heads % q_step) {
    qkv.reject("has ", problem.heads, " heads; expected ", gated ? "an even number, and " : "",
               "more than twice the caches' ", cache.kv_heads);
  }
  refuse_if(kOp, rope_unsupported(problem));
  qkv.require_adjacent_elements();
  v_cache.require_dtype_of(k_cache);
  slots.require_vector(qkv, problem.tokens, {DType::kInt32});
  v_cache.require_shape_of(k_cache);
  check_angles(angles, qkv, cache.head);
  require_epsilon(kOp, epsilon);
  k_cache.require_writable({v_cache, qkv, angles, slots, q_weight, k_weight});
  v_cache.require_writable({qkv, angles, slots, q_weight, k_weight});

  RopeArgs args{};
  args.qkv = heads_view(qkv, qkv.data());
  args.angles = angles.data<float>();
  args.angles_stride = angles.stride(0);
  args.slots = slots.data<int>();
  args.q_weight = checked_head_weight(q_weight, qkv);
  args.k_weight = checked_head_weight(k_weight, qkv);
  args.q_heads = static_cast<int>(q_heads);
  args.q_step = q_step;
  args.kv_heads = static_cast<int>(cache.kv_heads);
  args.head = static_cast<int>(cache.head);
  args.rotated_pairs = static_cast<int>(angles.size(1) / 2);
  args.interleaved = interleaved;
  args.dtype = problem.dtype;
  args.inverse_head = 1.0f / cache.head;
  args.epsilon = static_cast<float>(epsilon);
  args.weight_offset = static_cast<float>(weight_offset);
  args.cache_slots = static_cast<int>(cache.blocks * cache.block_size);
  args.block_size = Divisor::of(cache.block_size);
  args.k_cache = cache_view(k_cache, k_cache.mutable_data(), std::nullopt);
  args.v_cache = cache_view(v_cache, v_cache.mutable_data(), std::nullopt);
  const int64_t sizes[] = {problem.tokens, q_heads, cache.head};
  Tensor q = qkv.new_empty(sizes, 3, problem.dtype);
  args.q = static_cast<uint16_t*>(q.mutable_data_ptr());
  if (problem.tokens) {
    launch_rope(plan_rope(queue.arch, problem.tokens, q_heads + 2 * cache.kv_heads, false), args, queue);
  }
  return q;
}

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
    launch_latent_rope(plan_rope(queue.arch, problem.tokens, problem.heads, true), args, queue);
  }
}

}  // namespace vllm_rocm::ops
