// The schemas of this folder's private ops.
#pragma once

#include "sparse/op.h"
#include "sparse_pages/op.h"
#include "torch/schema.h"

namespace vllm_rocm {

inline const Op kSparseSchemas[] = {
    {"index_tokens",
     "(Tensor q, Tensor k, Tensor angles, Tensor q_weight, Tensor k_weight, float epsilon, float offset, Tensor! "
     "index_rows, Tensor! block_keys, Tensor block_table, Tensor slots, Tensor cu_seqlens_q, Tensor seq_lens, int "
     "block_size) -> (Tensor, Tensor, Tensor)",
     TORCH_BOX(&ops::index_tokens)},
    {"prepare_sparse",
     "(Tensor q, Tensor k, Tensor v, Tensor index_q, Tensor index_k, Tensor q_weight, Tensor k_weight, Tensor "
     "index_q_weight, Tensor index_k_weight, float epsilon, float offset, Tensor angles, Tensor positions, int "
     "second_axis_pairs, int third_axis_pairs, Tensor! k_cache, Tensor! v_cache, Tensor kv_slots, Tensor! block_keys, "
     "Tensor block_slots, Tensor! rings, Tensor ring_table, Tensor sequences, Tensor places, Tensor cu_seqlens_q, int "
     "block_size) -> (Tensor, Tensor)",
     TORCH_BOX(&ops::prepare_sparse)},
    {"select_tokens",
     "(Tensor! lists, Tensor q, Tensor keys, Tensor? page_table, Tensor sequences, Tensor positions, Tensor? seq_lens, "
     "Tensor? slot_table, int block_size, int max_tokens) -> Tensor",
     TORCH_BOX(&ops::select_tokens)},
    {"top_tokens", "(Tensor! lists, Tensor scores, Tensor visible, int block_size) -> Tensor",
     TORCH_BOX(&ops::top_tokens)},
    {"list_slots",
     "(Tensor indices, Tensor? block_table, Tensor? sequences, int pages, int page_size, int page_step, int "
     "token_step) -> (Tensor, Tensor, Tensor)",
     TORCH_BOX(&ops::list_slots)},
};

}  // namespace vllm_rocm
