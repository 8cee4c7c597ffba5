// The attention ops. Each checks its arguments, plans and launches.
#pragma once

#include "torch/argument.h"

namespace vllm_rocm::ops {

// A `window`, `softcap` or `lds_limit` of 0 is none.
void paged_flash_attention(const Tensor& out, const Tensor& q, const Tensor& k_cache, const Tensor& v_cache,
                           const Tensor& block_table, const Tensor& cu_seqlens_q, const Tensor& seq_lens,
                           int64_t max_seqlen_q, int64_t max_seqlen_k, double scale, bool causal, int64_t window,
                           double softcap, const OptionalTensor& sinks, const OptionalTensor& k_scale,
                           const OptionalTensor& v_scale, int64_t lds_limit);

// One token of each sequence, whose result is multiplied by sigmoid(gate).
void gated_attention(const Tensor& out, const Tensor& q, const Tensor& k_cache, const Tensor& v_cache,
                     const Tensor& block_table, const Tensor& cu_seqlens_q, const Tensor& seq_lens,
                     int64_t max_seqlen_k, double scale, const Tensor& gate);

void write_kv_cache(const Tensor& k, const Tensor& v, const Tensor& k_cache, const Tensor& v_cache,
                    const Tensor& slot_mapping, const OptionalTensor& k_scale, const OptionalTensor& v_scale);

// `qkv` is [tokens, heads of q, k and v, head size]. Normalises q and k if they have weights, rotates them, stores k
// and v in their slots, and returns q. `angles` is [tokens, rotated elements], with the cosines before the sines.
// If `gated`, each head of q is followed by one that is skipped.
Tensor rope_and_cache(const Tensor& qkv, const Tensor& angles, bool interleaved, const OptionalTensor& q_weight,
                      const OptionalTensor& k_weight, double epsilon, double weight_offset, const Tensor& k_cache,
                      const Tensor& v_cache, const Tensor& slots, bool gated);

// `q` is the part of each head that rotates, and `kv` is [tokens, 1, latent + that part]. Writes the rotated q to
// `q_out`, and stores the normalised latent and the rotated key in the slot.
void latent_rope_and_cache(const Tensor& q_out, const Tensor& q, const Tensor& kv, const Tensor& angles,
                           bool interleaved, const Tensor& weight, double epsilon, const Tensor& cache,
                           const Tensor& slots);

}  // namespace vllm_rocm::ops
