#include "attention/op.h"

#include <cmath>

#include "attention/op_arguments.h"
#include "torch/counters.h"
#include "torch/queue.h"

namespace vllm_rocm::ops {
namespace {

CacheRows rows_of(const Argument& cache) {
  const auto vectors = [](int64_t elements) { return static_cast<uint32_t>(elements / 8); };
  return {vectors(used_stride(cache, 0)), vectors(used_stride(cache, 1)), vectors(head_size_of(cache)) - 1};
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
  args.decode_tiles = Divisor::of(plan.decode_tiles);
  return args;
}

// What every call attends to, as its op got it.
struct Context {
  Argument k;
  Argument v;
  Argument table;
  Argument lengths;
  OptionalArgument sinks;
  OptionalArgument counters;
};

// The caller fills in the options.
AttentionProblem checked_problem(const Argument& q, const Context& context, Preparer preparer) {
  const auto& [k, v, table, lengths, sinks, counters] = context;
  const CacheLayout cache = checked_caches(q, k, v, preparer != Preparer::kCaller);
  const int64_t q_heads = q.size(1);
  if (q_heads == 0 || q_heads % cache.kv_heads) {
    q.reject("has ", q_heads, " heads; expected a multiple of the caches' ", cache.kv_heads);
  }
  table.require_device_of(q);
  table.require_rank(2, 2);
  table.require_adjacent_elements();
  table.require_dtype({DType::kInt32});
  AttentionProblem problem{q.dtype(), cache, q_heads, table.size(0), q.size(0), 0, 0, table.size(1)};
  problem.counters = checked_counters(counters, q);
  problem.preparer = preparer;
  return problem;
}

void check_context(const Argument& q, const Context& context, const AttentionProblem& p) {
  context.v.require_dtype_of(context.k);
  context.lengths.require_vector(q, p.sequences, {DType::kInt32});
  if (context.sinks) {
    context.sinks->require_vector(q, p.q_heads, {DType::kF32, DType::kF16, DType::kBf16});
  }
}

// `args` has the queries, the output, the caches' views and the options.
void attend(const Argument& q, const Context& context, const AttentionPlan& plan, AttentionArgs args,
            const Queue& queue) {
  args.k_rows = rows_of(context.k);
  args.v_rows = rows_of(context.v);
  args.values_are_keys = is_view_of_start(context.v, context.k);
  args.lengths = context.lengths.data<int>();
  // Decode reads an entry of the table before it knows whether there are any keys.
  args.table = plan.key_capacity ? context.table.data<int>() : args.lengths;
  args.table_stride = plan.key_capacity ? context.table.stride(0) : 0;
  if (context.sinks) {
    args.sinks = context.sinks->data();
    args.sink_dtype = context.sinks->dtype();
  }
  args.counters = plan.last_merges ? context.counters->mutable_data<int>() : nullptr;
  OptionalTensor partials;
  if (plan.partial_floats) {
    partials = q.new_floats(plan.partial_floats);
    args.partials = static_cast<float*>(partials->mutable_data_ptr());
  }
  if (plan.prepare) {
    launch_prepare(*plan.prepare, static_cast<int>(q.size(2)), args, queue);
  }
  for (const auto& part : {plan.prefill, plan.decode}) {
    if (!part) {
      continue;
    }
    args.is_prefill = !part->kernel.decode;
    args.splits = part->geometry.splits;
    args.merge_lanes_log2 = part->merge_lanes_log2;
    args.split_rows = static_cast<uint32_t>(part->split_rows);
    if (plan.masks) {
      launch_masked_prefill(*plan.masks, *part, args, queue);
    } else if (args.is_prefill) {
      launch_prefill(*part, args, queue);
    } else {
      launch_decode(*part, args, queue);
    }
    if (part->merge) {
      launch_merge(*part->merge, args, queue);
    }
  }
}

void attend_to_cache(std::string_view op, const Tensor& out_tensor, const Tensor& q_tensor, const Tensor& k_tensor,
                     const Tensor& v_tensor, const Tensor& table_tensor, const Tensor& starts_tensor,
                     const Tensor& lengths_tensor, int64_t max_seqlen_q, int64_t max_seqlen_k, double scale,
                     bool causal, int64_t window, double softcap, const OptionalTensor& sinks_tensor,
                     const OptionalTensor& k_scale_tensor, const OptionalTensor& v_scale_tensor, int64_t lds_limit,
                     const OptionalTensor& counters_tensor, const OptionalTensor& gate_tensor) {
  const Argument out(op, "out", out_tensor);
  const Argument q(op, "q", q_tensor);
  const Context context{{op, "k_cache", k_tensor},
                        {op, "v_cache", v_tensor},
                        {op, "block_table", table_tensor},
                        {op, "seq_lens", lengths_tensor},
                        optional_argument(op, "sinks", sinks_tensor),
                        optional_argument(op, "counters", counters_tensor)};
  const auto& [k, v, table, lengths, sinks, counters] = context;
  const Argument starts(op, "cu_seqlens_q", starts_tensor);
  const OptionalArgument k_scale = optional_argument(op, "k_scale", k_scale_tensor);
  const OptionalArgument v_scale = optional_argument(op, "v_scale", v_scale_tensor);
  const OptionalArgument gate = optional_argument(op, "gate", gate_tensor);
  const Queue queue = queue_for(q);

  AttentionProblem problem = checked_problem(q, context, Preparer::kCaller);
  problem.max_queries = max_seqlen_q;
  problem.max_keys = max_seqlen_k;
  problem.window = window;
  problem.softcap = softcap;
  refuse_if(op, attention_unsupported(problem));
  check_scalars(op, problem, scale, lds_limit, queue.arch);
  check_context(q, context, problem);
  q.require_row_alignment(16);
  starts.require_vector(q, problem.sequences + 1, {DType::kInt32});
  const CacheView k_view = cache_view(k, k.data(), k_scale);
  const CacheView v_view = cache_view(v, v.data(), v_scale);
  out.require_device_of(q);
  out.require_dtype_of(q);
  out.require_shape({problem.tokens, problem.q_heads, problem.cache.value_head});
  out.require_row_alignment(4);
  if (gate) {
    gate->require_device_of(q);
    gate->require_dtype_of(q);
    gate->require_shape_of(out);
    gate->require_row_alignment(16);
  }
  out.require_writable({q, k, v, table, starts, lengths, sinks, k_scale, v_scale, counters, gate});
  if (counters) {
    counters->require_writable({q, k, v, table, starts, lengths, sinks, k_scale, v_scale, gate});
  }
  if (problem.tokens == 0 || problem.sequences == 0) {
    return;
  }

  const AttentionPlan plan = plan_attention(queue.arch, problem, lds_limit ? lds_limit : queue.arch.lds_bytes);
  AttentionArgs args = planned_args(problem, plan);
  args.q = heads_view(q, q.data());
  args.out = heads_view(out, out.mutable_data());
  args.gate = gate ? heads_view(*gate, gate->data()) : HeadsView{};
  args.k = k_view;
  args.v = v_view;
  args.query_starts = starts.data<int>();
  args.causal = causal || window;
  args.scale = static_cast<float>(scale);
  attend(q, context, plan, args, queue);
}

const char* checked_head_weight(const OptionalArgument& weight, const Argument& q) {
  if (!weight) {
    return nullptr;
  }
  weight->require_vector(q, q.size(2), {q.dtype()});
  return weight->data();
}

HeadsView checked_heads(const Argument& heads, const Argument& q, int64_t count) {
  heads.require_device_of(q);
  heads.require_dtype_of(q);
  heads.require_shape({q.size(0), count, q.size(2)});
  heads.require_adjacent_elements();
  return heads_view(heads, heads.data());
}

// The same context, in which each token is a sequence whose table is its list.
Context checked_lists(const Argument& q, const Context& context, const AttentionProblem& p, bool causal,
                      const Argument& lists, const Argument& lengths) {
  if (p.cache.block_size != 1 || p.window || !causal) {
    lists.reject("came with blocks of ", p.cache.block_size, " tokens, a window of ", p.window, " and causal ", causal,
                 "; expected 1, 0 and 1");
  }
  lists.require_device_of(q);
  lists.require_rank(2, 2);
  lists.require_shape({p.tokens, lists.size(1)});
  lists.require_adjacent_elements();
  lists.require_dtype({DType::kInt32});
  lengths.require_vector(q, p.tokens, {DType::kInt32});
  return {context.k, context.v, lists, lengths, context.sinks, context.counters};
}

}  // namespace

void paged_flash_attention(const Tensor& out, const Tensor& q, const Tensor& k_cache, const Tensor& v_cache,
                           const Tensor& block_table, const Tensor& cu_seqlens_q, const Tensor& seq_lens,
                           int64_t max_seqlen_q, int64_t max_seqlen_k, double scale, bool causal, int64_t window,
                           double softcap, const OptionalTensor& sinks, const OptionalTensor& k_scale,
                           const OptionalTensor& v_scale, int64_t lds_limit) {
  attend_to_cache("paged_flash_attention", out, q, k_cache, v_cache, block_table, cu_seqlens_q, seq_lens, max_seqlen_q,
                  max_seqlen_k, scale, causal, window, softcap, sinks, k_scale, v_scale, lds_limit, std::nullopt,
                  std::nullopt);
}

void merging_attention(const Tensor& out, const Tensor& q, const Tensor& k_cache, const Tensor& v_cache,
                       const Tensor& block_table, const Tensor& cu_seqlens_q, const Tensor& seq_lens,
                       int64_t max_seqlen_q, int64_t max_seqlen_k, double scale, bool causal, int64_t window,
                       double softcap, const OptionalTensor& sinks, const OptionalTensor& k_scale,
                       const OptionalTensor& v_scale, const Tensor& counters, const OptionalTensor& gate) {
  attend_to_cache("merging_attention", out, q, k_cache, v_cache, block_table, cu_seqlens_q, seq_lens, max_seqlen_q,
                  max_seqlen_k, scale, causal, window, softcap, sinks, k_scale, v_scale, 0, counters, gate);
}

Tensor rope_attention(const Tensor& q_tensor, const OptionalTensor& k_tensor, const OptionalTensor& v_tensor,
                      const OptionalTensor& gate_tensor, const Tensor& angles_tensor, bool interleaved,
                      const OptionalTensor& q_weight_tensor, const OptionalTensor& k_weight_tensor, double epsilon,
                      double weight_offset, const Tensor& k_cache_tensor, const Tensor& v_cache_tensor,
                      const Tensor& table_tensor, const Tensor& slot_tensor, const Tensor& lengths_tensor, double scale,
                      int64_t window, double softcap, const OptionalTensor& sinks_tensor, const Tensor& counters_tensor,
                      const OptionalTensor& starts_tensor, bool causal, bool normalizes_v,
                      const OptionalTensor& q_scales_tensor, const OptionalTensor& lists_tensor,
                      const OptionalTensor& list_lengths_tensor) {
  constexpr std::string_view kOp = "rope_attention";
  const Argument q(kOp, "q", q_tensor);
  const OptionalArgument k = optional_argument(kOp, "k", k_tensor);
  const OptionalArgument v = optional_argument(kOp, "v", v_tensor);
  const OptionalArgument q_scales = optional_argument(kOp, "q_scales", q_scales_tensor);
  const OptionalArgument gate = optional_argument(kOp, "gate", gate_tensor);
  const Argument angles(kOp, "angles", angles_tensor);
  const OptionalArgument q_weight = optional_argument(kOp, "q_weight", q_weight_tensor);
  const OptionalArgument k_weight = optional_argument(kOp, "k_weight", k_weight_tensor);
  const Argument slots(kOp, "slots", slot_tensor);
  const Context context{{kOp, "k_cache", k_cache_tensor},
                        {kOp, "v_cache", v_cache_tensor},
                        {kOp, "block_table", table_tensor},
                        {kOp, "seq_lens", lengths_tensor},
                        optional_argument(kOp, "sinks", sinks_tensor),
                        Argument(kOp, "counters", counters_tensor)};
  const auto& [k_cache, v_cache, table, lengths, sinks, counters] = context;
  const Queue queue = queue_for(q);

  const OptionalArgument starts = optional_argument(kOp, "cu_seqlens_q", starts_tensor);
  AttentionProblem p = checked_problem(q, context, starts ? Preparer::kOwnLaunch : Preparer::kDecode);
  p.max_queries = starts ? p.tokens : p.sequences ? p.tokens / p.sequences : 0;
  p.max_keys = kMaxExtent;
  p.window = window;
  p.softcap = softcap;
  refuse_if(kOp, rope_attention_unsupported(p));
  check_scalars(kOp, p, scale, 0, queue.arch);
  check_context(q, context, p);
  check_angles(angles, q, p.cache.head);
  slots.require_vector(q, p.tokens, {DType::kInt32});
  if (starts) {
    starts->require_vector(q, p.sequences + 1, {DType::kInt32});
  } else if (!causal) {
    refuse(kOp, "causal is false; expected that only with cu_seqlens_q");
  }
  const OptionalArgument lists = optional_argument(kOp, "lists", lists_tensor);
  const OptionalArgument list_lengths = optional_argument(kOp, "list_lengths", list_lengths_tensor);
  require_both_or_neither(lists, list_lengths);
  const Context listed = lists ? checked_lists(q, context, p, causal, *lists, *list_lengths) : context;

  p = with_lists(p, listed.table.size(1));
  refuse_if(kOp, rope_attention_unsupported(p));
  require_epsilon(kOp, epsilon);
  require_both_or_neither(k, v);
  if (q_scales) {
    q_scales->require_device_of(q);
    q_scales->require_dtype({DType::kF32});
    q_scales->require_shape({p.tokens, 1});
    q_scales->require_contiguous();
  }
  // The kernel reads k and v before it looks at their slot, so q stands in for absent ones.
  const HeadsView q_view = checked_heads(q, q, p.q_heads);
  const int64_t writable_slots = k ? p.cache.blocks * p.cache.block_size : 0;
  const NewTokens new_tokens{.q = q_view,
                             .k = k ? checked_heads(*k, q, p.cache.kv_heads) : q_view,
                             .v = v ? checked_heads(*v, q, p.cache.kv_heads) : q_view,
                             .angles = angles.data<float>(),
                             .angles_stride = angles.stride(0),
                             .slots = slots.data<int>(),
                             .q_weight = checked_head_weight(q_weight, q),
                             .k_weight = checked_head_weight(k_weight, q),
                             .q_scales = q_scales ? q_scales->data<float>() : nullptr,
                             .rotated_pairs = static_cast<int>(angles.size(1) / 2),
                             .interleaved = interleaved,
                             .normalises_v = normalizes_v,
                             .inverse_head = 1.0f / p.cache.head,
                             .epsilon = static_cast<float>(epsilon),
                             .weight_offset = static_cast<float>(weight_offset),
                             .cache_slots = static_cast<uint32_t>(writable_slots)};
  const HeadsView gate_view = gate ? checked_heads(*gate, q, p.q_heads) : HeadsView{};
  if (gate) {
    gate->require_row_alignment(16);
  }
  k_cache.require_writable({v_cache, counters});
  v_cache.require_writable({counters});
  for (const Argument* output : {&k_cache, &v_cache, &*counters}) {
    output->require_writable({q, k, v, gate, angles, q_weight, k_weight, table, slots, lengths, sinks, starts, q_scales,
                              lists, list_lengths});
  }

  Tensor out_tensor = q.new_empty(q.sizes(), 3, p.dtype);
  if (p.tokens == 0 || p.sequences == 0) {
    return out_tensor;
  }
  const AttentionPlan plan = plan_attention(queue.arch, p, queue.arch.lds_bytes);
  const int64_t copies[] = {plan.prepare ? 1 : plan.decode->geometry.splits, p.tokens, p.q_heads, p.cache.head};
  const Tensor rotated_tensor = q.new_empty(copies, 4, p.dtype);
  const Argument rotated(kOp, "the rotated q", rotated_tensor);
  const Argument out(kOp, "the result", out_tensor);
  AttentionArgs args = planned_args(p, plan);
  args.new_tokens = new_tokens;
  args.q = {rotated.mutable_data(), rotated.stride_bytes(1), rotated.stride_bytes(2)};
  args.q_split_stride = plan.prepare ? 0 : rotated.stride_bytes(0);
  args.query_starts = starts && !plan.lists_are_tables ? starts->data<int>() : nullptr;
  args.out = heads_view(out, out.mutable_data());
  args.gate = gate_view;
  args.k = cache_view(k_cache, k_cache.mutable_data(), std::nullopt);
  args.v = cache_view(v_cache, v_cache.mutable_data(), std::nullopt);
  args.causal = causal;
  args.scale = static_cast<float>(scale);
  OptionalTensor masks;
  if (plan.masks) {
    masks = q.new_floats(p.tokens * plan.mask_words);
    args.list_masks = {.lists = lists->data<int>(),
                       .list_stride = lists->stride(0),
                       .list_lengths = list_lengths->data<int>(),
                       .bits = static_cast<uint32_t*>(masks->mutable_data_ptr()),
                       .list_width = static_cast<int>(lists->size(1)),
                       .words = plan.mask_words};
  }
  attend(q, plan.lists_are_tables ? listed : context, plan, args, queue);
  return out_tensor;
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
