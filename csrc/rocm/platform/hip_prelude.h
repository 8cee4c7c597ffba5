// Comes first in every HIP compile. HIP's device headers and libraries stay out, because builtins don't drift with the
// ROCm version. This is what clang's wrappers of the standard headers expect in their place.
#pragma once

#define __host__ __attribute__((host))
#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))

#include <stdlib.h>

extern "C" __device__ void* malloc(size_t);
extern "C" __device__ void free(void*);

#include <hip/hip_runtime_api.h>
