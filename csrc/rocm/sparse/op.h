// The ops of sparse attention. Each checks its arguments, plans and launches. vllm_rocm/_ops/sparse/ describes them.
#pragma once

#include "torch/argument.h"

namespace vllm_rocm::ops {

// Returns the prepared q, and each token's sequence and position.
std::tuple<Tensor, Tensor, Tensor> index_tokens(const Tensor& q, const Tensor& k, const Tensor& angles,
                                                const Tensor& q_weight, const Tensor& k_weight, double epsilon,
                                                double weight_offset, const Tensor& index_rows,
                                                const Tensor& block_keys, const Tensor& block_table,
                                                const Tensor& slots, const Tensor& cu_seqlens_q, const Tensor& seq_lens,
                                                int64_t block_size);

// This and the next write `lists`, and return their lengths.
Tensor select_tokens(const Tensor& lists, const Tensor& q, const Tensor& keys, const OptionalTensor& page_table,
                     const Tensor& sequences, const Tensor& positions, const OptionalTensor& seq_lens,
                     const OptionalTensor& slot_table, int64_t block_size, int64_t max_tokens);

Tensor top_tokens(const Tensor& lists, const Tensor& scores, const Tensor& visible, int64_t block_size);

// Returns the block table, cu_seqlens_q and seq_lens of a call in which each query is a sequence. The token at `offset`
// of `page` becomes the block page * page_step + offset * token_step.
std::tuple<Tensor, Tensor, Tensor> list_slots(const Tensor& indices, const OptionalTensor& block_table,
                                              const OptionalTensor& sequences, int64_t pages, int64_t page_size,
                                              int64_t page_step, int64_t token_step);

}  // namespace vllm_rocm::ops
