// The op checks its arguments, plans and launches. vllm_rocm/_ops/sparse/prepare.py describes it.
#pragma once

#include "torch/argument.h"

namespace vllm_rocm::ops {

// Returns the prepared q and index q.
std::tuple<Tensor, Tensor> prepare_sparse(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& index_q,
                                          const Tensor& index_k, const Tensor& q_weight, const Tensor& k_weight,
                                          const Tensor& index_q_weight, const Tensor& index_k_weight, double epsilon,
                                          double weight_offset, const Tensor& angles, const Tensor& positions,
                                          int64_t second_axis_pairs, int64_t third_axis_pairs, const Tensor& k_cache,
                                          const Tensor& v_cache, const Tensor& kv_slots, const Tensor& block_keys,
                                          const Tensor& block_slots, const Tensor& rings, const Tensor& ring_table,
                                          const Tensor& sequences, const Tensor& places, const Tensor& cu_seqlens_q,
                                          int64_t block_size);

}  // namespace vllm_rocm::ops
