#include "ops/attention.h"

#include <cmath>

#include "ops/overlap.h"
#include "ops/queue.h"
#include "paged_attention.h"

namespace vllm_rocm::ops {
namespace {

Heads heads_of(const Argument& tensor, const char* data) {
  return {const_cast<char*>(data), tensor.stride(0) * 2, tensor.stride(1) * 2};
}

Cache cache_of(const Argument& cache, const char* data, const char* scale_name, const OptionalTensor& scale) {
  const int bytes = cache.element_bytes();
  const float* checked = scale ? Argument(cache.op(), scale_name, *scale).device_scalar(cache) : nullptr;
  return {const_cast<char*>(data), cache.stride(0) * bytes, cache.stride(1) * bytes, cache.stride(2) * bytes,
          bytes == 1 ? checked : nullptr};
}

RunStrides run_strides_of(const Argument& cache) {
  cache.require_row_alignment(8 * cache.element_bytes());
  const auto in_runs = [&](int dim) {
    const int64_t runs = cache.size(dim) > 1 ? cache.stride(dim) / 8 : 0;
    if (runs > UINT32_MAX) cache.reject("has a stride of ", cache.stride(dim), "; it takes strides below 2^35");
    return static_cast<uint32_t>(runs);
  };
  return {in_runs(0), in_runs(1)};
}

// `tokens` is [tokens, heads, head size]. Returns the caches' dtype.
DType check_caches(const Argument& tokens, DType dtype, const Argument& k_cache, const Argument& v_cache) {
  for (const Argument* cache : {&k_cache, &v_cache}) {
    cache->require_device_of(tokens);
    cache->require_rank(4, 4);
    cache->require_adjacent_elements();
  }
  const DType cache_dtype = k_cache.dtype_among({dtype, DType::kE4m3fn, DType::kE4m3fnuz});
  v_cache.require_dtype_of(k_cache);
  v_cache.require_shape_of(k_cache);
  if (k_cache.size(3) != tokens.size(2) || k_cache.size(1) < 1 || k_cache.size(2) < 1 ||
      std::max(k_cache.size(0), k_cache.size(1)) > kMaxExtent) {
    k_cache.reject("has shape ", k_cache.shape(), "; it takes [blocks, block size, KV heads, ", tokens.size(2), "]");
  }
  return cache_dtype;
}

void require_vector(const Argument& vector, const Argument& like, int64_t length) {
  vector.require_device_of(like);
  if (vector.rank() != 1 || vector.size(0) != length)
    vector.reject("has shape ", vector.shape(), "; it takes [", length, "]");
  vector.require_adjacent_elements();
}

void require_int32(const Argument& tensor) {
  if (tensor.scalar_type() != ScalarType::Int)
    tensor.reject("has dtype ", torch_name_of(tensor.scalar_type()), "; it takes int32");
}

}  // namespace

void paged_flash_attention(const Tensor& out_tensor, const Tensor& q_tensor, const Tensor& k_tensor,
                           const Tensor& v_tensor, const Tensor& table_tensor, const Tensor& starts_tensor,
                           const Tensor& lengths_tensor, int64_t max_seqlen_q, int64_t max_seqlen_k, double scale,
                           bool causal, int64_t window, double softcap, const OptionalTensor& sinks,
                           const OptionalTensor& k_scale, const OptionalTensor& v_scale, int64_t lds_limit) {
  constexpr std::string_view kOp = "paged_flash_attention";
  const Argument out(kOp, "out", out_tensor), q(kOp, "q", q_tensor), k(kOp, "k_cache", k_tensor),
      v(kOp, "v_cache", v_tensor);
  const Argument table(kOp, "block_table", table_tensor), starts(kOp, "cu_seqlens_q", starts_tensor),
      lengths(kOp, "seq_lens", lengths_tensor);
  const Queue queue = queue_for(q);
  AttentionArgs args{};
  args.dtype = q.dtype_among({DType::kF16, DType::kBf16});
  q.require_rank(3, 3);
  const int64_t tokens = q.size(0), q_heads = q.size(1), head = q.size(2);
  if (std::find(std::begin(kHeadSizes), std::end(kHeadSizes), head) == std::end(kHeadSizes)) {
    q.reject("has a head size of ", head, "; it takes 64, 128 or 256");
  }
  q.require_row_alignment(16);
  args.cache_dtype = check_caches(q, args.dtype, k, v);
  args.k_strides = run_strides_of(k), args.v_strides = run_strides_of(v);
  const int64_t kv_heads = k.size(2), block_size = k.size(1);
  if (q_heads == 0 || q_heads % kv_heads)
    q.reject("has ", q_heads, " heads; it takes a multiple of the caches' ", kv_heads);
  out.require_device_of(q);
  out.require_dtype_of(q);
  out.require_shape_of(q);
  out.require_row_alignment(4);
  require_no_self_overlap(out);
  for (const Argument* input : {&q, &k, &v}) require_disjoint(out, *input);

  table.require_device_of(q);
  table.require_rank(2, 2);
  table.require_adjacent_elements();
  const int64_t sequences = table.size(0);
  require_vector(starts, q, sequences + 1);
  require_vector(lengths, q, sequences);
  for (const Argument* integers : {&table, &starts, &lengths}) require_int32(*integers);
  if (std::max(tokens, sequences * 64) * q_heads > kMaxExtent / 2)
    q.reject("has shape ", q.shape(), " in ", sequences, " sequences; it takes up to 2^29 rows");
  if (sinks) {
    const Argument logits(kOp, "sinks", *sinks);
    require_vector(logits, q, q_heads);
    args.sink_dtype = logits.dtype_among({DType::kF32, DType::kF16, DType::kBf16}), args.sinks = logits.data();
  }
  args.k = cache_of(k, k.data(), "k_scale", k_scale), args.v = cache_of(v, v.data(), "v_scale", v_scale);

  if (max_seqlen_q < 0 || (sequences && ceil_div(tokens, sequences) > 0 && max_seqlen_q == 0))
    refuse(kOp, "max_seqlen_q is ", max_seqlen_q, "; it takes the most queries in a sequence");
  if (max_seqlen_k < 0) refuse(kOp, "max_seqlen_k is ", max_seqlen_k, "; it takes the most keys in a sequence");
  if (!std::isfinite(scale)) refuse(kOp, "scale is ", scale, "; it takes a finite number");
  if (window < 0) refuse(kOp, "window is ", window, "; it takes a positive count, or 0 for none");
  // Far above the scores, the kernel's tanh would lose them to cancellation.
  if (!(softcap >= 0.0 && softcap <= 1000.0))
    refuse(kOp, "softcap is ", softcap, "; it takes up to 1000, or 0 for none");
  if (lds_limit < 0 || lds_limit > queue.arch.lds_bytes)
    refuse(kOp, "lds_limit is ", lds_limit, "; it takes up to ", queue.arch.lds_bytes);
  if (tokens == 0 || sequences == 0) return;

  // With room for the kernels to look a few tiles past the end.
  args.most_keys = k.size(0) ? static_cast<int>(std::min(table.size(1) * block_size, kMaxExtent / 2)) : 0;
  args.window = static_cast<int>(window ? std::min(window, kMaxExtent) : kMaxExtent), args.causal = causal || window;
  const AttentionProblem problem{static_cast<int>(head),
                                 static_cast<int>(q_heads),
                                 static_cast<int>(kv_heads),
                                 static_cast<int>(sequences),
                                 tokens,
                                 std::min(max_seqlen_q, tokens),
                                 std::min<int64_t>({max_seqlen_k, args.most_keys, args.window})};
  const AttentionPlan plan = plan_attention(queue.arch, problem, lds_limit ? lds_limit : queue.arch.lds_bytes);
  OptionalTensor partials;
  if (plan.partial_floats) {
    partials = q.new_floats(plan.partial_floats);
    args.partials = static_cast<float*>(partials->mutable_data_ptr());
  }
  args.query_starts = starts.data<int>(), args.lengths = lengths.data<int>();
  args.table = table.data<int>(), args.table_stride = table.stride(0);
  args.sequences = problem.sequences, args.tokens = static_cast<int>(tokens), args.head = problem.head;
  args.kv_heads = Divisor::of(problem.kv_heads), args.group = Divisor::of(problem.q_heads / problem.kv_heads);
  args.block_size = Divisor::of(static_cast<uint32_t>(block_size)),
  args.cache_blocks = static_cast<uint32_t>(k.size(0));
  args.short_queries = Divisor::of(plan.short_queries), args.q_heads = Divisor::of(problem.q_heads);
  args.short_rows = problem.sequences * plan.short_queries * problem.q_heads, args.head_log2 = floor_log2(head);
  args.q = heads_of(q, q.data()), args.out = heads_of(out, out.mutable_data());
  args.scale = static_cast<float>(scale), args.softcap = static_cast<float>(softcap);
  if (plan.prefill) launch_prefill(*plan.prefill, args, queue);
  if (plan.decode) launch_decode(plan, args, queue);
}

void write_kv_cache(const Tensor& k_tensor, const Tensor& v_tensor, const Tensor& k_cache_tensor,
                    const Tensor& v_cache_tensor, const Tensor& slot_tensor, const OptionalTensor& k_scale,
                    const OptionalTensor& v_scale) {
  constexpr std::string_view kOp = "write_kv_cache";
  const Argument k(kOp, "k", k_tensor), v(kOp, "v", v_tensor), slots(kOp, "slot_mapping", slot_tensor);
  const Argument k_cache(kOp, "k_cache", k_cache_tensor), v_cache(kOp, "v_cache", v_cache_tensor);
  const Queue queue = queue_for(k);
  const DType dtype = k.dtype_among({DType::kF16, DType::kBf16});
  k.require_rank(3, 3);
  v.require_device_of(k);
  v.require_dtype_of(k);
  v.require_shape_of(k);
  k.require_adjacent_elements();
  v.require_adjacent_elements();
  WriteCacheArgs args{};
  args.cache_dtype = check_caches(k, dtype, k_cache, v_cache);
  if (k.size(1) != k_cache.size(2) || k.size(1) * k.size(2) > kMaxExtent)
    k.reject("has shape ", k.shape(), "; it takes the caches' ", k_cache.size(2), " heads");
  require_vector(slots, k, k.size(0));
  args.slots_are_64_bit = slots.scalar_type() == ScalarType::Long;
  if (!args.slots_are_64_bit && slots.scalar_type() != ScalarType::Int)
    slots.reject("has dtype ", torch_name_of(slots.scalar_type()), "; it takes int64 or int32");
  require_no_self_overlap(k_cache);
  require_no_self_overlap(v_cache);
  require_disjoint(k_cache, v_cache);
  args.k_cache = cache_of(k_cache, k_cache.mutable_data(), "k_scale", k_scale);
  args.v_cache = cache_of(v_cache, v_cache.mutable_data(), "v_scale", v_scale);
  if (k.numel() == 0) return;

  args.k = heads_of(k, k.data()), args.v = heads_of(v, v.data());
  args.slots = slots.data(), args.cache_slots = k_cache.size(0) * k_cache.size(1);
  args.block_size = static_cast<uint32_t>(k_cache.size(1));
  args.kv_heads = static_cast<uint32_t>(k.size(1)), args.head = static_cast<uint32_t>(k.size(2));
  const bool in_runs = args.head % 8 == 0 && std::min(k.row_alignment(), v.row_alignment()) == 16 &&
                       std::min(k_cache.row_alignment(), v_cache.row_alignment()) >= 8 * k_cache.element_bytes();
  launch_write_cache(args, dtype, k.size(0), in_runs, queue);
}

}  // namespace vllm_rocm::ops
