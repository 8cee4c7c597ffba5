// The kernels that read int4 in vLLM's layout.
#include "gemm/format_kernels.h"

VLLM_ROCM_BLOCK_KERNELS(VllmInt4Format, vllm_int4_)
