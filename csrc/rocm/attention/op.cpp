#include "attention/op.h"

#include <cmath>

#include "attention/op_arguments.h"
#include "torch/queue.h"

namespace vllm_rocm::ops {
namespace {

CacheRows rows_of(const Argument& cache) {
  const auto vectors = [](int64_t elements) { return static_cast<uint32_t>(elements / 8); };
  return {vectors(used_stride(cache, 0)), vectors(used_stride(cache, 1)), vectors(cache.size(3)) - 1};
}

bool is_view_of_start(const Argument& v, const Argument& k) {
  const auto steps_alike = [&](int dim) { return used_stride(v, dim) == used_stride(k, dim); };
  return v.data() == k.data() && steps_alike(0) && steps_alike(1) && steps_alike(2);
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
  args.value_width = value_width(width_of(p.cache.head));
  args.value_width_log2 = floor_log2(args.value_width);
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

void attend(std::string_view op, const OptionalTensor& gate_tensor, const Tensor& out_tensor, const Tensor& q_tensor,
            const Tensor& k_tensor, const Tensor& v_tensor, const Tensor& table_tensor, const Tensor& starts_tensor,
            const Tensor& lengths_tensor, int64_t max_seqlen_q, int64_t max_seqlen_k, double scale, bool causal,
            int64_t window, double softcap, const OptionalTensor& sinks_tensor, const OptionalTensor& k_scale_tensor,
            const OptionalTensor& v_scale_tensor, int64_t lds_limit) {
  const OptionalArgument gate = optional_argument(op, "gate", gate_tensor);
  const Argument out(op, "out", out_tensor);
  const Argument q(op, "q", q_tensor);
  const Argument k(op, "k_cache", k_tensor);
  const Argument v(op, "v_cache", v_tensor);
  const Argument table(op, "block_table", table_tensor);
  const Argument starts(op, "cu_seqlens_q", starts_tensor);
  const Argument lengths(op, "seq_lens", lengths_tensor);
  const OptionalArgument sinks = optional_argument(op, "sinks", sinks_tensor);
  const OptionalArgument k_scale = optional_argument(op, "k_scale", k_scale_tensor);
  const OptionalArgument v_scale = optional_argument(op, "v_scale", v_scale_tensor);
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
  const AttentionProblem problem{q.dtype(),    cache,         q_heads, table.size(0), q.size(0),       max_seqlen_q,
                                 max_seqlen_k, table.size(1), window,  softcap,       gate.has_value()};
  refuse_if(op, attention_unsupported(problem));
  check_scalars(op, problem, scale, lds_limit, queue.arch);
  v.require_dtype_of(k);
  q.require_row_alignment(16);
  starts.require_vector(q, problem.sequences + 1, {DType::kInt32});
  lengths.require_vector(q, problem.sequences, {DType::kInt32});
  if (sinks) {
    sinks->require_vector(q, q_heads, {DType::kF32, DType::kF16, DType::kBf16});
  }
  const CacheView k_view = cache_view(k, k.data(), k_scale);
  const CacheView v_view = cache_view(v, v.data(), v_scale);
  out.require_device_of(q);
  out.require_dtype_of(q);
  out.require_shape({problem.tokens, q_heads, cache.value_head});
  out.require_row_alignment(4);
  if (gate) {
    gate->require_device_of(q);
    gate->require_dtype_of(q);
    gate->require_shape_of(out);
    gate->require_row_alignment(16);
  }
  out.require_writable({q, k, v, table, starts, lengths, sinks, k_scale, v_scale, gate});
  if (problem.tokens == 0 || problem.sequences == 0) {
    return;
  }

  const AttentionPlan plan = plan_attention(queue.arch, problem, lds_limit ? lds_limit : queue.arch.lds_bytes);
  AttentionArgs args = planned_args(problem, plan);
  args.q = heads_view(q, q.data());
  args.out = heads_view(out, out.mutable_data());
  args.k = k_view;
  args.v = v_view;
  args.k_rows = rows_of(k);
  args.v_rows = rows_of(v);
  args.values_are_keys = is_view_of_start(v, k);
  args.gate = gate ? heads_view(*gate, gate->data()) : HeadsView{};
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

}  // namespace

void paged_flash_attention(const Tensor& out, const Tensor& q, const Tensor& k_cache, const Tensor& v_cache,
                           const Tensor& block_table, const Tensor& cu_seqlens_q, const Tensor& seq_lens,
                           int64_t max_seqlen_q, int64_t max_seqlen_k, double scale, bool causal, int64_t window,
                           double softcap, const OptionalTensor& sinks, const OptionalTensor& k_scale,
                           const OptionalTensor& v_scale, int64_t lds_limit) {
  attend("paged_flash_attention", std::nullopt, out, q, k_cache, v_cache, block_table, cu_seqlens_q, seq_lens,
         max_seqlen_q, max_seqlen_k, scale, causal, window, softcap, sinks, k_scale, v_scale, lds_limit);
}

void gated_attention(const Tensor& out, const Tensor& q, const Tensor& k_cache, const Tensor& v_cache,
                     const Tensor& block_table, const Tensor& cu_seqlens_q, const Tensor& seq_lens,
                     int64_t max_seqlen_k, double scale, const Tensor& gate) {
  attend("gated_attention", gate, out, q, k_cache, v_cache, block_table, cu_seqlens_q, seq_lens, 1, max_seqlen_k, scale,
         true, 0, 0.0, std::nullopt, std::nullopt, std::nullopt, 0);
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
  v.require_shape({k.size(0), k.size(1), cache.value_head});
  k.require_adjacent_elements();
  v.require_adjacent_elements();
  const WriteCacheProblem problem{k.dtype(), cache, k.size(0), std::min(k.row_alignment(), v.row_alignment()) == 16};
  refuse_if(kOp, write_cache_unsupported(problem));
  v.require_dtype_of(k);
  v_cache.require_dtype_of(k_cache);
  slots.require_vector(k, problem.tokens, {DType::kInt64, DType::kInt32});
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
  args.value_head = static_cast<uint32_t>(cache.value_head);
  args.cache_dtype = cache.dtype;
  if (k.numel()) {
    launch_write_cache(plan_write_cache(problem), args, queue);
  }
}

}  // namespace vllm_rocm::ops
