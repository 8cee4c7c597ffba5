// The schemas of this folder's private ops.
#pragma once

#include "attention/op.h"
#include "torch/schema.h"

namespace vllm_rocm {

inline const Op kAttentionSchemas[] = {
    {"rope_and_cache",
     "(Tensor qkv, Tensor angles, bool interleaved, Tensor? q_weight, Tensor? k_weight, float epsilon, float offset, "
     "Tensor! k_cache, Tensor! v_cache, Tensor slots, bool gated) -> Tensor",
     TORCH_BOX(&ops::rope_and_cache)},
    {"latent_rope_and_cache",
     "(Tensor! q_out, Tensor q, Tensor kv, Tensor angles, bool interleaved, Tensor weight, float epsilon, Tensor! "
     "cache, Tensor slots) -> ()",
     TORCH_BOX(&ops::latent_rope_and_cache)},
    {"gated_attention",
     "(Tensor! out, Tensor q, Tensor k_cache, Tensor v_cache, Tensor block_table, Tensor cu_seqlens_q, Tensor "
     "seq_lens, int max_seqlen_k, float scale, Tensor gate) -> ()",
     TORCH_BOX(&ops::gated_attention)},
};

}  // namespace vllm_rocm
