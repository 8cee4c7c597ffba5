// The schemas of this folder's private ops.
#pragma once

#include "hyper/op.h"
#include "torch/schema.h"

namespace vllm_rocm {

inline const Op kHyperSchemas[] = {
    {"stream_norm",
     "(Tensor? x, Tensor? branch, Tensor? logits, Tensor? weight, int streams, float epsilon, float offset) -> "
     "(Tensor, Tensor)",
     TORCH_BOX(&ops::stream_norm)},
    {"stream_silu", "(Tensor x, int streams) -> Tensor", TORCH_BOX(&ops::stream_silu)},
    {"mix_streams", "(Tensor normed, Tensor gates, Tensor? inject, int streams) -> (Tensor, Tensor)",
     TORCH_BOX(&ops::mix_streams)},
    {"hyper_connection",
     "(Tensor? x, Tensor? branch, Tensor? logits, Tensor norm_weight, int streams, float epsilon, float offset, "
     "int down_packing, Tensor down, int down_rows, Tensor? inject, int up_packing, Tensor up, int up_rows) -> "
     "(Tensor, Tensor, Tensor)",
     TORCH_BOX(&ops::hyper_connection)},
    {"ngram_gate",
     "(Tensor key, Tensor value, Tensor x, Tensor key_weight, Tensor query_weight, Tensor conv_weight, "
     "float epsilon, float offset) -> (Tensor, Tensor)",
     TORCH_BOX(&ops::ngram_gate)},
    {"dilated_conv",
     "(Tensor inputs, Tensor gated, Tensor? x, Tensor weight, int dilation, Tensor! state, Tensor cu_seqlens, "
     "Tensor slots, bool is_trial) -> Tensor",
     TORCH_BOX(&ops::dilated_conv)},
    {"advance_conv", "(Tensor inputs, Tensor! state, Tensor cu_seqlens, Tensor slots) -> ()",
     TORCH_BOX(&ops::advance_conv)},
};

}  // namespace vllm_rocm
