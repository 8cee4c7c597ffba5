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

// The same, but decode may use `counters` to merge its own splits. The result is multiplied by sigmoid(gate).
void merging_attention(const Tensor& out, const Tensor& q, const Tensor& k_cache, const Tensor& v_cache,
                       const Tensor& block_table, const Tensor& cu_seqlens_q, const Tensor& seq_lens,
                       int64_t max_seqlen_q, int64_t max_seqlen_k, double scale, bool causal, int64_t window,
                       double softcap, const OptionalTensor& sinks, const OptionalTensor& k_scale,
                       const OptionalTensor& v_scale, const Tensor& counters, const OptionalTensor& gate);

// Normalises q and k if they have weights,
// rotates them, stores k and v in their slots, attends, and multiplies by sigmoid(gate). `angles` is [tokens, rotated
// elements], with the cosines before the sines. A slot in the cache must be where the table has that token.
// Without `cu_seqlens_q`, it is a step of decode, in which every sequence has the same number of tokens. Without
// `causal`, a token sees the later ones too, and a window only hides earlier ones. int8_rows.h describes an int8 cache.
// With `lists`, each token sees only the slots in its own row of them, unless the table is no wider than they are.
// A list holds some of the slots that its token could see, and both it and the table must ascend.
// Without k and v, nothing is stored: the cache has the tokens already.
Tensor rope_attention(const Tensor& q, const OptionalTensor& k, const OptionalTensor& v, const OptionalTensor& gate,
                      const Tensor& angles, bool interleaved, const OptionalTensor& q_weight,
                      const OptionalTensor& k_weight, double epsilon, double weight_offset, const Tensor& k_cache,
                      const Tensor& v_cache, const Tensor& block_table, const Tensor& slots, const Tensor& seq_lens,
                      double scale, int64_t window, double softcap, const OptionalTensor& sinks, const Tensor& counters,
                      const OptionalTensor& cu_seqlens_q, bool causal, bool normalizes_v,
                      const OptionalTensor& q_scales, const OptionalTensor& lists, const OptionalTensor& list_lengths);

void write_kv_cache(const Tensor& k, const Tensor& v, const Tensor& k_cache, const Tensor& v_cache,
                    const Tensor& slot_mapping, const OptionalTensor& k_scale, const OptionalTensor& v_scale);

// `q` is the part of each head that rotates, and `kv` is [tokens, 1, latent + that part]. Writes the rotated q to
// `q_out`, and stores the normalised latent and the rotated key in the slot.
void latent_rope_and_cache(const Tensor& q_out, const Tensor& q, const Tensor& kv, const Tensor& angles,
                           bool interleaved, const Tensor& weight, double epsilon, const Tensor& cache,
                           const Tensor& slots);

}  // namespace vllm_rocm::ops
