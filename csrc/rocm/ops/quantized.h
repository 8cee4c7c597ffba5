// The int4 and fp8 ops: each checks its arguments, plans and launches.
#pragma once

#include "ops/argument.h"

namespace vllm_rocm::ops {

void wv_split_k_q(const Tensor& in_a, const Tensor& in_b, const OptionalTensor& in_bias, const Tensor& out_c,
                  const Tensor& scale_a, const Tensor& scale_b, int64_t cu_count);
Tensor wv_split_k_int4_g(const Tensor& in_a, const Tensor& in_b, const Tensor& in_scale,
                         const OptionalTensor& in_zero_points, const OptionalTensor& in_bias, int64_t cu_count,
                         int64_t group_size);

// The Python functions' ways into those. `choice` is as for dense(), x may have any rank, and int4 scales may be of
// either 16-bit type.
void fp8(const Tensor& x, const Tensor& w, const OptionalTensor& bias, const Tensor& out, const Tensor& scale_a,
         const Tensor& scale_b, int64_t choice);
Tensor int4(const Tensor& x, const Tensor& w, const Tensor& scales, const OptionalTensor& zeros,
            const OptionalTensor& bias, int64_t group_size, int64_t choice);
void int4_dequantize(const Tensor& out, const Tensor& w, const Tensor& scales, const OptionalTensor& zeros,
                     int64_t group_size);

}  // namespace vllm_rocm::ops
