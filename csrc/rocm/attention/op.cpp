#include "attention/op.h"

#include <cmath>

#include "attention/launch.h"
#include "torch/queue.h"

namespace vllm_rocm::ops {
namespace {

HeadsView heads_view(const Argument& tensor, const char* data) {
  return {const_cast<char*>(data), tensor.stride_bytes(0), tensor.stride_bytes(1)};
}

// A 16-bit cache ignores its scale.
CacheView cache_view(const Argument& cache, const char* data, const OptionalArgument& scale) {
  const float* checked_scale = scale ? scale->device_scalar(cache) : nullptr;
  return {const_cast<char*>(data), cache.stride_bytes(0), cache.stride_bytes(1), cache.stride_bytes(2),
          is_fp8(cache.dtype()) ? checked_scale : nullptr};
}

int64_t used_stride(const Argument& cache, int dim) { return cache.size(dim) > 1 ? cache.stride(dim) : 0; }

VectorStrides vector_strides(const Argument& cache) {
  return {static_cast<uint32_t>(used_stride(cache, 0) / 8), static_cast<uint32_t>(used_stride(cache, 1) / 8)};
}

// `tokens` must be [tokens, heads, head size].
CacheLayout checked_caches(const Argument& tokens, const Argument& k, const Argument& v) {
  tokens.require_rank(3, 3);
  for (const Argument* cache : {&k, &v}) {
    cache->require_device_of(tokens);
    cache->require_rank(4, 4);
    cache->require_adjacent_elements();
  }
  v.require_shape_of(k);
  if (k.size(3) != tokens.size(2) || k.size(1) < 1 || k.size(2) < 1) {
    k.reject("has shape ", k.shape(), "; expected [blocks, block size, KV heads, ", tokens.size(2), "]");
  }
  const int alignment = std::min(k.row_alignment(), v.row_alignment());
  const int64_t max_stride = std::max({used_stride(k, 0), used_stride(k, 1), used_stride(v, 0), used_stride(v, 1)});
  return {k.dtype(), k.size(0), k.size(1), k.size(2), k.size(3), alignment, max_stride};
}

void require_vector(const Argument& vector, const Argument& like, int64_t length, std::initializer_list<DType> dtypes) {
  vector.require_device_of(like);
  vector.require_shape({length});
  vector.require_adjacent_elements();
  vector.require_dtype(dtypes);
}

void check_scalars(std::string_view op, const AttentionProblem& p, double scale, int64_t lds_limit, const Arch& arch) {
  if (p.max_queries < 0 || (p.max_queries == 0 && p.sequences && p.tokens)) {
    refuse(op, "max_seqlen_q is ", p.max_queries, "; expected the most queries in a sequence");
  }
  if (p.max_keys < 0) {
    refuse(op, "max_seqlen_k is ", p.max_keys, "; expected the most keys in a sequence");
  }
  if (!std::isfinite(scale)) {
    refuse(op, "scale is ", scale, "; expected a finite number");
  }
  if (p.window < 0) {
    refuse(op, "window is ", p.window, "; expected a positive count, or 0 for none");
  }
  if (lds_limit < 0 || lds_limit > arch.lds_bytes) {
    refuse(op, "lds_limit is ", lds_limit, "; expected up to ", arch.lds_bytes);
  }
}

// The arguments that follow from the sizes and the plan alone.
AttentionArgs planned_args(const AttentionProblem& p, const AttentionPlan& plan) {
  AttentionArgs args{};
  args.dtype = p.dtype;
  args.cache_dtype = p.cache.dtype;
  args.sequences = static_cast<int>(p.sequences);
  args.tokens = static_cast<int>(p.tokens);
  args.head = static_cast<int>(p.cache.head);
  args.head_log2 = floor_log2(p.cache.head);
  args.q_heads = Divisor::of(p.q_heads);
  args.kv_heads = Divisor::of(p.cache.kv_heads);
  args.group = Divisor::of(p.q_heads / p.cache.kv_heads);
  args.block_size = Divisor::of(p.cache.block_size);
  args.cache_blocks = static_cast<uint32_t>(p.cache.blocks);
  args.key_capacity = plan.key_capacity;
  args.window = plan.window;
  args.softcap = static_cast<float>(p.softcap);
  args.decode_queries = Divisor::of(plan.decode_queries);
  args.decode_rows = static_cast<uint32_t>(p.sequences * plan.decode_queries * p.q_heads);
  return args;
}

const uint16_t* checked_head_weight(const OptionalArgument& weight, const Argument& qkv) {
  if (!weight) {
    return nullptr;
  }
  require_vector(*weight, qkv, qkv.size(2), {qkv.dtype()});
  return weight->data<uint16_t>();
}

}  // namespace

void paged_flash_attention(const Tensor& out_tensor, const Tensor& q_tensor, const Tensor& k_tensor,
                           const Tensor& v_tensor, const Tensor& table_tensor, const Tensor& starts_tensor,
                           const Tensor& lengths_tensor, int64_t max_seqlen_q, int64_t max_seqlen_k, double scale,
                           bool causal, int64_t window, double softcap, const OptionalTensor& sinks_tensor,
                           const OptionalTensor& k_scale_tensor, const OptionalTensor& v_scale_tensor,
                           int64_t lds_limit) {
  constexpr std::string_view kOp = "paged_flash_attention";
  const Argument out(kOp, "out", out_tensor);
  const Argument q(kOp, "q", q_tensor);
  const Argument k(kOp, "k_cache", k_tensor);
  const Argument v(kOp, "v_cache", v_tensor);
  const Argument table(kOp, "block_table", table_tensor);
  const Argument starts(kOp, "cu_seqlens_q", starts_tensor);
  const Argument lengths(kOp, "seq_lens", lengths_tensor);
  const OptionalArgument sinks = optional_argument(kOp, "sinks", sinks_tensor);
  const OptionalArgument k_scale = optional_argument(kOp, "k_scale", k_scale_tensor);
  const OptionalArgument v_scale = optional_argument(kOp, "v_scale", v_scale_tensor);
  const Queue queue = queue_for(q);

  const CacheLayout cache = checked_caches(q, k, v);
  const int64_t q_heads = q.size(1);
  if (q_heads == 0 || q_heads % cache.kv_heads) {
    q.reject("has ", q_heads, " heads; expected a multiple of the caches' ", cache.kv_heads);
  }
  table.require_device_of(q);
  table.require_rank(2, 2);
  table.require_adjacent_elements();
  table.require_dtype({DType::kInt32});
  const AttentionProblem problem{q.dtype(),    cache,        q_heads,       table.size(0), q.size(0),
                                 max_seqlen_q, max_seqlen_k, table.size(1), window,        softcap};
  refuse_if(kOp, attention_unsupported(problem));
  check_scalars(kOp, problem, scale, lds_limit, queue.arch);
  v.require_dtype_of(k);
  q.require_row_alignment(16);
  require_vector(starts, q, problem.sequences + 1, {DType::kInt32});
  require_vector(lengths, q, problem.sequences, {DType::kInt32});
  if (sinks) {
    require_vector(*sinks, q, q_heads, {DType::kF32, DType::kF16, DType::kBf16});
  }
  const CacheView k_view = cache_view(k, k.data(), k_scale);
  const CacheView v_view = cache_view(v, v.data(), v_scale);
  out.require_device_of(q);
  out.require_dtype_of(q);
  out.require_shape_of(q);
  out.require_row_alignment(4);
  out.require_writable({q, k, v, table, starts, lengths, sinks, k_scale, v_scale});
  if (problem.tokens == 0 || problem.sequences == 0) {
    return;
  }

  const AttentionPlan plan = plan_attention(queue.arch, problem, lds_limit ? lds_limit : queue.arch.lds_bytes);
  AttentionArgs args = planned_args(problem, plan);
  args.q = heads_view(q, q.data());
  args.out = heads_view(out, out.mutable_data());
  args.k = k_view;
  args.v = v_view;
  args.k_strides = vector_strides(k);
  args.v_strides = vector_strides(v);
  args.query_starts = starts.data<int>();
  args.lengths = lengths.data<int>();
  // Decode reads an entry of the table before it knows whether there are any keys.
  args.table = plan.key_capacity ? table.data<int>() : args.lengths;
  args.table_stride = plan.key_capacity ? table.stride(0) : 0;
  args.causal = causal || window;
  args.scale = static_cast<float>(scale);
  if (sinks) {
    args.sinks = sinks->data();
    args.sink_dtype = sinks->dtype();
  }
  OptionalTensor partials;
  if (plan.partial_floats) {
    partials = q.new_floats(plan.partial_floats);
    args.partials = static_cast<float*>(partials->mutable_data_ptr());
  }
  if (plan.prefill) {
    launch_prefill(*plan.prefill, args, queue);
  }
  if (plan.decode) {
    launch_decode(plan, args, queue);
  }
}

void write_kv_cache(const Tensor& k_tensor, const Tensor& v_tensor, const Tensor& k_cache_tensor,
                    const Tensor& v_cache_tensor, const Tensor& slot_tensor, const OptionalTensor& k_scale_tensor,
                    const OptionalTensor& v_scale_tensor) {
  constexpr std::string_view kOp = "write_kv_cache";
  const Argument k(kOp, "k", k_tensor);
  const Argument v(kOp, "v", v_tensor);
  const Argument k_cache(kOp, "k_cache", k_cache_tensor);
  const Argument v_cache(kOp, "v_cache", v_cache_tensor);
  const Argument slots(kOp, "slot_mapping", slot_tensor);
  const OptionalArgument k_scale = optional_argument(kOp, "k_scale", k_scale_tensor);
  const OptionalArgument v_scale = optional_argument(kOp, "v_scale", v_scale_tensor);
  const Queue queue = queue_for(k);

  const CacheLayout cache = checked_caches(k, k_cache, v_cache);
  if (k.size(1) != cache.kv_heads) {
    k.reject("has shape ", k.shape(), "; expected the caches' ", cache.kv_heads, " heads");
  }
  v.require_device_of(k);
  v.require_shape_of(k);
  k.require_adjacent_elements();
  v.require_adjacent_elements();
  const WriteCacheProblem problem{k.dtype(), cache, k.size(0), std::min(k.row_alignment(), v.row_alignment()) == 16};
  refuse_if(kOp, write_cache_unsupported(problem));
  v.require_dtype_of(k);
  v_cache.require_dtype_of(k_cache);
  require_vector(slots, k, problem.tokens, {DType::kInt64, DType::kInt32});
  k_cache.require_writable({v_cache, k, v, slots, k_scale, v_scale});
  v_cache.require_writable({k, v, slots, k_scale, v_scale});

  WriteCacheArgs args{};
  args.k = heads_view(k, k.data());
  args.v = heads_view(v, v.data());
  args.k_cache = cache_view(k_cache, k_cache.mutable_data(), k_scale);
  args.v_cache = cache_view(v_cache, v_cache.mutable_data(), v_scale);
  args.slots = slots.data();
  args.slots_are_64_bit = slots.dtype() == DType::kInt64;
  args.cache_slots = cache.blocks * cache.block_size;
  args.block_size = static_cast<uint32_t>(cache.block_size);
  args.kv_heads = static_cast<uint32_t>(cache.kv_heads);
  args.head = static_cast<uint32_t>(cache.head);
  args.cache_dtype = cache.dtype;
  if (k.numel()) {
    launch_write_cache(plan_write_cache(problem), args, queue);
  }
}

Tensor rope_and_cache(const Tensor& qkv_tensor, const Tensor& angles_tensor, bool interleaved,
                      const OptionalTensor& q_weight_tensor, const OptionalTensor& k_weight_tensor, double epsilon,
                      double weight_offset, const Tensor& k_cache_tensor, const Tensor& v_cache_tensor,
                      const Tensor& slot_tensor) {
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
  const int64_t q_heads = problem.heads - 2 * cache.kv_heads;
  if (q_heads < 1) {
    qkv.reject("has ", problem.heads, " heads; expected more than twice the caches' ", cache.kv_heads);
  }
  refuse_if(kOp, rope_unsupported(problem));
  qkv.require_adjacent_elements();
  v_cache.require_dtype_of(k_cache);
  require_vector(slots, qkv, problem.tokens, {DType::kInt32});
  angles.require_device_of(qkv);
  angles.require_dtype({DType::kF32});
  angles.require_rank(2, 2);
  angles.require_adjacent_elements();
  if (angles.size(0) != problem.tokens || angles.size(1) < 2 || angles.size(1) % 2 || angles.size(1) > cache.head) {
    angles.reject("has shape ", angles.shape(), "; expected ", problem.tokens, " rows of an even size from 2 to ",
                  cache.head);
  }
  if (!(epsilon >= 0.0 && std::isfinite(epsilon))) {
    refuse(kOp, "epsilon is ", epsilon, "; expected a finite number that is not negative");
  }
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
    launch_rope(plan_rope(queue.arch, problem.tokens, problem.heads), args, queue);
  }
  return q;
}

}  // namespace vllm_rocm::ops
