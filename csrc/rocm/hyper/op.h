// The ops of the hyper-connections and the n-gram layer. Each checks its arguments, plans and launches.
//
// Their residual is [tokens, streams * width]. A `branch` of [tokens, width] is added to each stream, times
// 2 sigmoid(logit / streams), or times one without `logits`. Without `x`, each stream is the branch.
#pragma once

#include <tuple>

#include "torch/argument.h"

namespace vllm_rocm::ops {

// Returns the streams, and their norms. The first is empty without a branch, and the second without a weight.
std::tuple<Tensor, Tensor> stream_norm(const OptionalTensor& x, const OptionalTensor& branch,
                                       const OptionalTensor& logits, const OptionalTensor& weight, int64_t streams,
                                       double epsilon, double offset);

// SiLU(x / streams).
Tensor stream_silu(const Tensor& x, int64_t streams);

// The mean over the streams of normed * sigmoid(gates), and normed times `inject`, which has no columns without that.
std::tuple<Tensor, Tensor> mix_streams(const Tensor& normed, const Tensor& gates, const OptionalTensor& inject,
                                       int64_t streams);

// Those three with the products between them. Returns the streams, the block's input and its injection's logits, which
// have no columns without `inject`.
std::tuple<Tensor, Tensor, Tensor> hyper_connection(const OptionalTensor& x, const OptionalTensor& branch,
                                                    const OptionalTensor& logits, const Tensor& norm_weight,
                                                    int64_t streams, double epsilon, double offset,
                                                    int64_t down_packing, const Tensor& down, int64_t down_rows,
                                                    const OptionalTensor& inject, int64_t up_packing, const Tensor& up,
                                                    int64_t up_rows);

// Returns each stream's part of the value, and its norm.
std::tuple<Tensor, Tensor> ngram_gate(const Tensor& key, const Tensor& value, const Tensor& x, const Tensor& key_weight,
                                      const Tensor& query_weight, const Tensor& conv_weight, double epsilon,
                                      double offset);

// x + gated + SiLU(the convolution of `inputs`). A trial leaves the state as it was.
Tensor dilated_conv(const Tensor& inputs, const Tensor& gated, const OptionalTensor& x, const Tensor& weight,
                    int64_t dilation, const Tensor& state, const Tensor& cu_seqlens, const Tensor& slots,
                    bool is_trial);

// What that does to the state, alone.
void advance_conv(const Tensor& inputs, const Tensor& state, const Tensor& cu_seqlens, const Tensor& slots);

}  // namespace vllm_rocm::ops
