// The schemas of this folder's private ops.
#pragma once

#include "attention/op.h"
#include "torch/schema.h"

namespace vllm_rocm {

inline const Op kAttentionSchemas[] = {
    {"rope_attention",
     "(Tensor q, Tensor? k, Tensor? v, Tensor? gate, Tensor angles, bool interleaved, Tensor? q_weight, Tensor? "
     "k_weight, float epsilon, float offset, Tensor! k_cache, Tensor! v_cache, Tensor block_table, Tensor slots, "
     "Tensor seq_lens, float scale, int window, float softcap, Tensor? sinks, Tensor! counters, Tensor? cu_seqlens_q, "
     "bool causal, bool normalizes_v, Tensor? q_scales, Tensor? lists, Tensor? list_lengths) -> Tensor",
     TORCH_BOX(&ops::rope_attention)},
    {"latent_rope_and_cache",
     "(Tensor! q_out, Tensor q, Tensor kv, Tensor angles, bool interleaved, Tensor weight, float epsilon, Tensor! "
     "cache, Tensor slots) -> ()",
     TORCH_BOX(&ops::latent_rope_and_cache)},
    {"merging_attention",
     "(Tensor! out, Tensor q, Tensor k_cache, Tensor v_cache, Tensor block_table, Tensor cu_seqlens_q, Tensor "
     "seq_lens, int max_seqlen_q, int max_seqlen_k, float scale, bool causal, int window, float softcap, Tensor? "
     "sinks, Tensor? k_scale, Tensor? v_scale, Tensor! counters, Tensor? gate=None) -> ()",
     TORCH_BOX(&ops::merging_attention)},
};

}  // namespace vllm_rocm
