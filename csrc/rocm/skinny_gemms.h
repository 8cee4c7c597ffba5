// The GEMM launchers. They take checked arguments and never see torch.
#pragma once

#include "plan/gemm.h"
#include "plan/llmm1.h"
#include "platform/device.h"

namespace vllm_rocm {

// Rows of adjacent elements.
struct Rows {
  const char* data;
  int64_t stride;  // In bytes.
};

// Y[t, j] gets bias[t % rows, j % cols].
struct Bias {
  const uint16_t* data = nullptr;
  int rows = 1, cols = 1;
  int64_t row_stride = 0, col_stride = 0;
};

// Everything between a finished sum and Y.
struct GemmOutput {
  uint16_t* y;
  int64_t y_stride;
  DType dtype;  // Of Y and the bias.
  int n, m;
  Bias bias;
  float* partials;  // [slices, n, m], when k is sliced.
};

struct GemmArgs {
  Rows x, w;
  int k;
  GemmChoice choice;
  int token_tiles_log2;
  GemmOutput out;
};

void launch_gemm(const GemmPlan& plan, DType dtype, const GemmArgs& args, const Queue& queue);
void launch_llmm1(const Llmm1Plan& plan, const GemmArgs& args, const Queue& queue);

}  // namespace vllm_rocm
