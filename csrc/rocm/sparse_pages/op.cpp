#include "sparse_pages/op.h"

#include "attention/op_arguments.h"
#include "sparse_pages/launch.h"
#include "torch/queue.h"

namespace vllm_rocm::ops {
namespace {

constexpr std::string_view kOp = "prepare_sparse";
constexpr int kPositionElements = 12;  // Three int64, as elements of a ring's row.

void require_like(const Argument& q, const Argument& values, std::initializer_list<int64_t> sizes) {
  values.require_device_of(q);
  values.require_dtype_of(q);
  values.require_shape(sizes);
  values.require_adjacent_elements();
}

PagedHeads checked_cache(const Argument& q, const Argument& cache, int64_t heads, int64_t width) {
  cache.require_rank(4, 4);
  require_like(q, cache, {cache.size(0), cache.size(1), heads, width});
  if (cache.size(1) < 1 || cache.size(0) * cache.size(1) > kMaxExtent) {
    cache.reject("has shape ", cache.shape(), "; expected pages that are not empty, and up to 2^30 rows");
  }
  return {cache.mutable_data(), cache.stride_bytes(0), cache.stride_bytes(1), cache.stride_bytes(2)};
}

PagedSlots checked_slots(const Argument& q, const Argument& slots, const Argument& cache) {
  slots.require_vector(q, q.size(0), {DType::kInt64});
  return {slots.data<int64_t>(), static_cast<uint32_t>(cache.size(0) * cache.size(1)), Divisor::of(cache.size(1))};
}

Rotation checked_rotation(const Argument& q, const Argument& angles, const Argument& positions, int64_t most,
                          int64_t second_axis_pairs, int64_t third_axis_pairs) {
  angles.require_rank(2, 2);
  const int64_t rows = angles.size(0);
  const int64_t width = angles.size(1);
  require_like(q, angles, {rows, width});
  if (rows < 1 || rows > kMaxExtent || width < 2 || width % 2 || width > most) {
    angles.reject("has shape ", angles.shape(), "; expected 1 to 2^30 rows of an even size from 2 to ", most);
  }
  positions.require_device_of(q);
  positions.require_dtype({DType::kInt64});
  positions.require_shape({3, q.size(0)});
  positions.require_adjacent_elements();
  if (std::min(second_axis_pairs, third_axis_pairs) < 0 || std::max(second_axis_pairs, third_axis_pairs) > width) {
    refuse(kOp, "the axes have ", second_axis_pairs, " and ", third_axis_pairs, " pairs; expected 0 to ", width);
  }
  return {.table = angles.data(),
          .row_stride = angles.stride_bytes(0),
          .positions = positions.data(),
          .axis_stride = positions.stride_bytes(0),
          .last_row = static_cast<int>(rows - 1),
          .second_axis_pairs = static_cast<int>(second_axis_pairs),
          .third_axis_pairs = static_cast<int>(third_axis_pairs)};
}

}  // namespace

std::tuple<Tensor, Tensor> prepare_sparse(
    const Tensor& q_tensor, const Tensor& k_tensor, const Tensor& v_tensor, const Tensor& index_q_tensor,
    const Tensor& index_k_tensor, const Tensor& q_weight_tensor, const Tensor& k_weight_tensor,
    const Tensor& index_q_weight_tensor, const Tensor& index_k_weight_tensor, double epsilon, double weight_offset,
    const Tensor& angles_tensor, const Tensor& positions_tensor, int64_t second_axis_pairs, int64_t third_axis_pairs,
    const Tensor& k_cache_tensor, const Tensor& v_cache_tensor, const Tensor& kv_slots_tensor,
    const Tensor& block_keys_tensor, const Tensor& block_slots_tensor, const Tensor& rings_tensor,
    const Tensor& ring_table_tensor, const Tensor& sequences_tensor, const Tensor& places_tensor,
    const Tensor& starts_tensor, int64_t block_size) {
  const Argument q(kOp, "q", q_tensor);
  const Argument k(kOp, "k", k_tensor);
  const Argument v(kOp, "v", v_tensor);
  const Argument index_q(kOp, "index_q", index_q_tensor);
  const Argument index_k(kOp, "index_k", index_k_tensor);
  const Argument q_weight(kOp, "q_weight", q_weight_tensor);
  const Argument k_weight(kOp, "k_weight", k_weight_tensor);
  const Argument index_q_weight(kOp, "index_q_weight", index_q_weight_tensor);
  const Argument index_k_weight(kOp, "index_k_weight", index_k_weight_tensor);
  const Argument angles(kOp, "angles", angles_tensor);
  const Argument positions(kOp, "positions", positions_tensor);
  const Argument k_cache(kOp, "k_cache", k_cache_tensor);
  const Argument v_cache(kOp, "v_cache", v_cache_tensor);
  const Argument kv_slots(kOp, "kv_slots", kv_slots_tensor);
  const Argument block_keys(kOp, "block_keys", block_keys_tensor);
  const Argument block_slots(kOp, "block_slots", block_slots_tensor);
  const Argument rings(kOp, "rings", rings_tensor);
  const Argument ring_table(kOp, "ring_table", ring_table_tensor);
  const Argument sequences(kOp, "sequences", sequences_tensor);
  const Argument places(kOp, "places", places_tensor);
  const Argument starts(kOp, "cu_seqlens_q", starts_tensor);
  const Queue queue = queue_for(q);

  for (const Argument* heads : {&q, &k, &index_q}) {
    heads->require_rank(3, 3);
  }
  const int64_t tokens = q.size(0);
  const IndexerProblem index{q.dtype(), tokens, index_q.size(1), index_q.size(2), block_size};
  const PrepareProblem p{index, q.size(1), k.size(1), q.size(2)};
  refuse_if(kOp, prepare_unsupported(p));
  require_epsilon(kOp, epsilon);
  q.require_adjacent_elements();
  require_like(q, k, {tokens, p.kv_heads, p.head});
  require_like(q, v, {tokens, p.kv_heads, p.head});
  require_like(q, index_q, {tokens, index.heads, index.head});
  require_like(q, index_k, {tokens, 1, index.head});
  require_like(q, q_weight, {p.head});
  require_like(q, k_weight, {p.head});
  require_like(q, index_q_weight, {index.head});
  require_like(q, index_k_weight, {index.head});

  PrepareArgs args{};
  args.rotation =
      checked_rotation(q, angles, positions, std::min(p.head, index.head), second_axis_pairs, third_axis_pairs);
  args.k_cache = checked_cache(q, k_cache, p.kv_heads, p.head);
  args.v_cache = checked_cache(q, v_cache, p.kv_heads, p.head);
  v_cache.require_shape_of(k_cache);
  args.kv_slots = checked_slots(q, kv_slots, k_cache);
  args.block_keys = checked_cache(q, block_keys, 1, index.head);
  args.block_slots = checked_slots(q, block_slots, block_keys);

  rings.require_rank(4, 4);
  args.rings_hold_positions = rings.size(3) != index.head;
  args.rings = checked_cache(q, rings, 1, index.head + (args.rings_hold_positions ? kPositionElements : 0));
  rings.require_row_alignment(sizeof(int64_t));
  if (rings.size(1) < block_size) {
    rings.reject("has ", rings.size(1), " rows each; expected at least a block of ", block_size);
  }
  ring_table.require_device_of(q);
  ring_table.require_dtype({DType::kInt32});
  ring_table.require_rank(1, 1);
  const int64_t sequence_count = ring_table.size(0);
  if (sequence_count >= kMaxExtent) {
    ring_table.reject("has shape ", ring_table.shape(), "; expected fewer than 2^30 sequences");
  }
  sequences.require_vector(q, tokens, {DType::kInt32});
  places.require_vector(q, tokens, {DType::kInt64});
  starts.require_vector(q, sequence_count + 1, {DType::kInt32});
  // vLLM's caches are views of one pool, in which only its tables keep them apart.
  for (const Argument* cache : {&k_cache, &v_cache, &block_keys, &rings}) {
    cache->require_writable({q, k, v, index_q, index_k, q_weight, k_weight, index_q_weight, index_k_weight, angles,
                             positions, kv_slots, block_slots, ring_table, sequences, places, starts});
  }

  const Tensor q_out = q.new_empty(q.sizes(), 3, q.dtype());
  const Tensor index_q_out = q.new_empty(index_q.sizes(), 3, q.dtype());
  const auto group_of = [&](const Argument& queries, const Tensor& result, const Argument& keys,
                            const Argument& of_queries, const Argument& of_keys) {
    const Argument out(kOp, "a result", result);
    return HeadGroup{.q = heads_view(queries, queries.data()),
                     .q_out = heads_view(out, out.mutable_data()),
                     .k = heads_view(keys, keys.data()),
                     .q_weight = of_queries.data(),
                     .k_weight = of_keys.data(),
                     .heads = static_cast<int>(queries.size(1)),
                     .layout = PairLayout::of(q.dtype(), queries.size(2), angles.size(1), epsilon, weight_offset)};
  };
  args.main = group_of(q, q_out, k, q_weight, k_weight);
  args.index = group_of(index_q, index_q_out, index_k, index_q_weight, index_k_weight);
  args.v = heads_view(v, v.data());
  args.kv_heads = static_cast<int>(p.kv_heads);
  args.ring_pages = {
      {ring_table.data<int>(), ring_table.stride(0)}, static_cast<uint32_t>(rings.size(0)), Divisor::of(rings.size(1))};
  args.sequences = sequences.data<int>();
  args.places = places.data<int64_t>();
  args.starts = starts.data<int>();
  args.tokens = static_cast<int>(tokens);
  args.sequence_count = static_cast<uint32_t>(sequence_count);
  args.block_size = Divisor::of(block_size);
  if (tokens) {
    launch_prepare(plan_prepare(queue.arch, p), args, queue);
  }
  return {q_out, index_q_out};
}

}  // namespace vllm_rocm::ops
