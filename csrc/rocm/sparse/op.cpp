#include "sparse/op.h"

#include "attention/op_arguments.h"
#include "sparse/launch.h"
#include "torch/queue.h"

namespace vllm_rocm::ops {
namespace {

uint32_t capped(int64_t size) { return static_cast<uint32_t>(std::min(size, kMaxExtent)); }

Tensor new_integers(const Argument& like, std::initializer_list<int64_t> sizes) {
  return like.new_empty(sizes.begin(), static_cast<int>(sizes.size()), DType::kInt32);
}

int* integers_in(const Tensor& tensor) { return static_cast<int*>(tensor.mutable_data_ptr()); }

// A negative count of rows takes any.
IntegerRows checked_rows(const OptionalArgument& rows, const Argument& like, int64_t count = -1) {
  if (!rows) {
    return {};
  }
  rows->require_device_of(like);
  rows->require_rank(2, 2);
  rows->require_shape({count < 0 ? rows->size(0) : count, rows->size(1)});
  rows->require_adjacent_elements();
  rows->require_dtype({DType::kInt32});
  return {rows->data<int>(), rows->stride(0)};
}

Pages checked_pages(const OptionalArgument& table, const Argument& like, int64_t count, int64_t size) {
  if (std::min(count, size) < 0 || std::max(count, size) > kMaxExtent) {
    refuse(like.op(), "there are ", count, " pages of ", size, "; expected up to 2^30 of each");
  }
  return {checked_rows(table, like), static_cast<uint32_t>(count), Divisor::of(size)};
}

// The rows that one sequence's pages can hold.
int64_t capacity_of(const OptionalArgument& table, const Pages& pages) {
  return (table ? int64_t{capped(table->size(1))} : 1) * pages.size.value;
}

TopArgs top_args(const TopProblem& p, const Argument& lists, const Tensor& counts, const Visibility& visibility) {
  TopArgs args{};
  args.visibility = visibility;
  args.lists = lists.mutable_data<int>();
  args.list_stride = lists.stride(0);
  args.counts = integers_in(counts);
  args.list_width = static_cast<uint32_t>(p.list_width);
  args.chosen_blocks = static_cast<uint32_t>(p.chosen_blocks());
  args.block_size = Divisor::of(p.block_size);
  return args;
}

}  // namespace

std::tuple<Tensor, Tensor, Tensor> index_tokens(const Tensor& q_tensor, const Tensor& k_tensor,
                                                const Tensor& angles_tensor, const Tensor& q_weight_tensor,
                                                const Tensor& k_weight_tensor, double epsilon, double weight_offset,
                                                const Tensor& rows_tensor, const Tensor& block_keys_tensor,
                                                const Tensor& table_tensor, const Tensor& slot_tensor,
                                                const Tensor& starts_tensor, const Tensor& lengths_tensor,
                                                int64_t block_size) {
  constexpr std::string_view kOp = "index_tokens";
  const Argument q(kOp, "q", q_tensor);
  const Argument k(kOp, "k", k_tensor);
  const Argument angles(kOp, "angles", angles_tensor);
  const Argument q_weight(kOp, "q_weight", q_weight_tensor);
  const Argument k_weight(kOp, "k_weight", k_weight_tensor);
  const Argument rows(kOp, "index_rows", rows_tensor);
  const Argument block_keys(kOp, "block_keys", block_keys_tensor);
  const Argument table(kOp, "block_table", table_tensor);
  const Argument slots(kOp, "slots", slot_tensor);
  const Argument starts(kOp, "cu_seqlens_q", starts_tensor);
  const Argument lengths(kOp, "seq_lens", lengths_tensor);
  const Queue queue = queue_for(q);

  q.require_rank(3, 3);
  const IndexerProblem p{q.dtype(), q.size(0), q.size(1), q.size(2), block_size};
  refuse_if(kOp, indexer_unsupported(p));
  check_angles(angles, q, p.head);
  const IntegerRows table_rows = checked_rows(table, q);
  const int64_t sequences = table.size(0);
  if (p.tokens && (sequences == 0 || sequences > kMaxExtent / 2)) {
    table.reject("has shape ", table.shape(), "; expected 1 to 2^29 sequences");
  }
  rows.require_rank(4, 4);
  block_keys.require_rank(3, 3);
  k.require_shape({p.tokens, p.head});
  rows.require_shape({rows.size(0), 1, 1, p.head + angles.size(1)});
  block_keys.require_shape({sequences, block_keys.size(1), p.head});
  for (const Argument* heads : {&q, &k, &rows, &block_keys}) {
    heads->require_device_of(q);
    heads->require_dtype_of(q);
    heads->require_adjacent_elements();
  }
  q_weight.require_vector(q, p.head, {p.dtype});
  k_weight.require_vector(q, p.head, {p.dtype});
  slots.require_vector(q, p.tokens, {DType::kInt32});
  starts.require_vector(q, sequences + 1, {DType::kInt32});
  lengths.require_vector(q, sequences, {DType::kInt32});
  require_epsilon(kOp, epsilon);
  rows.require_writable({block_keys});
  for (const Argument* output : {&rows, &block_keys}) {
    output->require_writable({q, k, angles, q_weight, k_weight, table, slots, starts, lengths});
  }

  const Tensor q_out_tensor = q.new_empty(q.sizes(), 3, p.dtype);
  const Tensor sequences_out = new_integers(q, {p.tokens});
  const Tensor positions_out = new_integers(q, {p.tokens});
  const Argument q_out(kOp, "the prepared q", q_out_tensor);
  const IndexerArgs args{.q = heads_view(q, q.data()),
                         .q_out = heads_view(q_out, q_out.mutable_data()),
                         .k = k.data(),
                         .k_stride = k.stride_bytes(0),
                         .angles = angles.data<float>(),
                         .angles_stride = angles.stride(0),
                         .q_weight = q_weight.data(),
                         .k_weight = k_weight.data(),
                         .rows = rows.mutable_data(),
                         .row_stride = rows.stride_bytes(0),
                         .block_keys = block_keys.mutable_data(),
                         .sequence_stride = block_keys.stride_bytes(0),
                         .block_stride = block_keys.stride_bytes(1),
                         .table = table_rows,
                         .slots = slots.data<int>(),
                         .starts = starts.data<int>(),
                         .lengths = lengths.data<int>(),
                         .sequences_out = integers_in(sequences_out),
                         .positions_out = integers_in(positions_out),
                         .tokens = static_cast<int>(p.tokens),
                         .sequences = static_cast<int>(sequences),
                         .table_width = static_cast<int>(capped(table.size(1))),
                         .cache_slots = capped(rows.size(0)),
                         .blocks = capped(block_keys.size(1)),
                         .heads = static_cast<int>(p.heads),
                         .block_size = Divisor::of(block_size),
                         .layout = PairLayout::of(p.dtype, p.head, angles.size(1), epsilon, weight_offset)};
  if (p.tokens) {
    launch_indexer(plan_indexer(queue.arch, p), args, queue);
  }
  return {q_out_tensor, sequences_out, positions_out};
}

Tensor select_tokens(const Tensor& lists_tensor, const Tensor& q_tensor, const Tensor& keys_tensor,
                     const OptionalTensor& page_table_tensor, const Tensor& sequences_tensor,
                     const Tensor& positions_tensor, const OptionalTensor& lengths_tensor,
                     const OptionalTensor& slot_table_tensor, int64_t block_size, int64_t max_tokens) {
  constexpr std::string_view kOp = "select_tokens";
  const Argument lists(kOp, "lists", lists_tensor);
  const Argument q(kOp, "q", q_tensor);
  const Argument keys(kOp, "keys", keys_tensor);
  const OptionalArgument page_table = optional_argument(kOp, "page_table", page_table_tensor);
  const Argument sequences(kOp, "sequences", sequences_tensor);
  const Argument positions(kOp, "positions", positions_tensor);
  const OptionalArgument lengths = optional_argument(kOp, "seq_lens", lengths_tensor);
  const OptionalArgument slot_table = optional_argument(kOp, "slot_table", slot_table_tensor);
  const Queue queue = queue_for(q);

  q.require_rank(3, 3);
  const int64_t queries = q.size(0);
  checked_rows(lists, q, queries);
  keys.require_device_of(q);
  keys.require_rank(3, 3);
  keys.require_shape({keys.size(0), keys.size(1), q.size(2)});
  keys.require_adjacent_elements();
  const Pages pages = checked_pages(page_table, q, keys.size(0), keys.size(1));
  const int64_t sequence_count = page_table ? page_table->size(0) : keys.size(0);
  const IntegerRows slot_rows = checked_rows(slot_table, q, sequence_count);
  if (max_tokens < 0) {
    refuse(kOp, "max_tokens is ", max_tokens, "; expected the most tokens that a query sees, or 0");
  }
  const int64_t most_tokens =
      most_seen_tokens(capacity_of(page_table, pages), block_size,
                       slot_table ? std::optional(slot_table->size(1)) : std::nullopt, max_tokens);
  const SelectionProblem p{{queries, lists.size(1), block_size, most_tokens},
                           q.dtype(),
                           keys.dtype(),
                           q.size(1),
                           q.size(2),
                           keys.row_alignment()};
  refuse_if(kOp, selection_unsupported(p));
  q.require_row_alignment(16);
  sequences.require_vector(q, queries, {DType::kInt32});
  positions.require_vector(q, queries, {DType::kInt32, DType::kInt64});
  if (lengths) {
    lengths->require_vector(q, sequence_count, {DType::kInt32});
  }
  lists.require_writable({q, keys, page_table, sequences, positions, lengths, slot_table});

  Tensor counts = new_integers(q, {queries});
  const Visibility visibility{.sequences = sequences.data<int>(),
                              .positions = positions.data(),
                              .lengths = lengths ? lengths->data<int>() : nullptr,
                              .positions_are_64_bit = positions.dtype() == DType::kInt64,
                              .own_token = 1,
                              .sequence_count = capped(sequence_count),
                              .most_tokens = static_cast<int>(most_tokens)};
  TopArgs top = top_args(p.top, lists, counts, visibility);
  top.slot_table = slot_rows;
  top.score_stride = 4 * p.top.blocks();
  ScoreArgs score{};
  score.visibility = visibility;
  score.q = heads_view(q, q.data());
  score.keys = keys.data();
  score.page_stride = keys.stride_bytes(0);
  score.key_stride = keys.stride_bytes(1);
  score.pages = pages;
  score.score_stride = top.score_stride;
  score.heads = Divisor::of(p.heads);
  score.last_vector = static_cast<uint32_t>(p.head / 8 - 1);
  score.chosen_blocks = top.chosen_blocks;
  score.block_size = top.block_size;

  OptionalTensor scores;
  for (int first = 0; first < queries;) {
    const SelectionChunk chunk = plan_selection(queue.arch, p, sequence_count, first);
    if (chunk.scores) {
      if (!scores) {
        scores = q.new_floats(chunk.queries * p.top.blocks());
        top.scores = score.scores = static_cast<char*>(scores->mutable_data_ptr());
      }
      score.first_query = first;
      score.queries = chunk.queries;
      score.tile_queries = chunk.tile_queries;
      launch_scores(*chunk.scores, p.dtype, score, queue);
    }
    top.first_query = first;
    launch_top(chunk.top, top, queue);
    first += chunk.queries;
  }
  return counts;
}

Tensor top_tokens(const Tensor& lists_tensor, const Tensor& scores_tensor, const Tensor& visible_tensor,
                  int64_t block_size) {
  constexpr std::string_view kOp = "top_tokens";
  const Argument lists(kOp, "lists", lists_tensor);
  const Argument scores(kOp, "scores", scores_tensor);
  const Argument visible(kOp, "visible", visible_tensor);
  const Queue queue = queue_for(scores);

  scores.require_rank(2, 2);
  scores.require_dtype({DType::kF32});
  scores.require_adjacent_elements();
  checked_rows(lists, scores, scores.size(0));
  const TopProblem p{scores.size(0), lists.size(1), block_size, most_seen_tokens(scores.size(1), block_size)};
  refuse_if(kOp, top_unsupported(p));
  visible.require_vector(scores, p.queries, {DType::kInt32, DType::kInt64});
  lists.require_writable({scores, visible});

  Tensor counts = new_integers(scores, {p.queries});
  const Visibility visibility{.sequences = nullptr,
                              .positions = visible.data(),
                              .lengths = nullptr,
                              .positions_are_64_bit = visible.dtype() == DType::kInt64,
                              .own_token = 0,
                              .sequence_count = 1,
                              .most_tokens = static_cast<int>(p.most_tokens)};
  TopArgs args = top_args(p, lists, counts, visibility);
  args.scores = scores.data();
  args.score_stride = scores.stride_bytes(0);
  if (p.queries) {
    launch_top(plan_top(queue.arch, p), args, queue);
  }
  return counts;
}

std::tuple<Tensor, Tensor, Tensor> list_slots(const Tensor& indices_tensor, const OptionalTensor& table_tensor,
                                              const OptionalTensor& sequences_tensor, int64_t page_count,
                                              int64_t page_size, int64_t page_step, int64_t token_step) {
  constexpr std::string_view kOp = "list_slots";
  const Argument indices(kOp, "indices", indices_tensor);
  const OptionalArgument table = optional_argument(kOp, "block_table", table_tensor);
  const OptionalArgument sequences = optional_argument(kOp, "sequences", sequences_tensor);
  const Queue queue = queue_for(indices);

  const IntegerRows rows = checked_rows(indices, indices);
  const int64_t queries = indices.size(0);
  const int64_t width = indices.size(1);
  refuse_if(kOp, list_slots_unsupported(queries, width));
  const Pages pages = checked_pages(table, indices, page_count, page_size);
  const int64_t sequence_count = table ? table->size(0) : page_count;
  if (sequences) {
    sequences->require_vector(indices, queries, {DType::kInt32});
  } else if (sequence_count == 0 || queries % sequence_count) {
    indices.reject("has ", queries, " queries; expected the same number for each of ", sequence_count, " sequences");
  }
  if (std::min(page_step, token_step) < 0 || std::max(page_step, token_step) > kMaxExtent ||
      (page_count - 1) * page_step + (page_size - 1) * token_step >= kMaxExtent) {
    refuse(kOp, "the steps are ", page_step, " and ", token_step, "; expected every slot to be from 0 to 2^30");
  }

  const Tensor slots = new_integers(indices, {queries, width});
  const Tensor starts = new_integers(indices, {queries + 1});
  const Tensor counts = new_integers(indices, {queries});
  const ListSlotsArgs args{.indices = rows,
                           .sequences = sequences ? sequences->data<int>() : nullptr,
                           .pages = pages,
                           .slots = integers_in(slots),
                           .counts = integers_in(counts),
                           .starts = integers_in(starts),
                           .width = static_cast<uint32_t>(width),
                           .sequence_count = capped(sequence_count),
                           .capacity = capped(capacity_of(table, pages)),
                           .page_step = static_cast<uint32_t>(page_step),
                           .token_step = static_cast<uint32_t>(token_step),
                           .sequence_queries = Divisor::of(sequences ? 0 : queries / sequence_count),
                           .threads = {}};
  if (queries) {
    launch_list_slots(plan_list_slots(queries, width), args, queue);
  }
  return {slots, starts, counts};
}

}  // namespace vllm_rocm::ops
