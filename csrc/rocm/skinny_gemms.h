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
  float* partials = nullptr;  // [slices, n, m], when k is sliced.
  const float *scale_a = nullptr, *scale_b = nullptr;
  Bias bias;
};

// What turns an int4 weight's nibbles into values. [m, groups] scales, and [m / 8, groups] words of zero points.
struct Int4Groups {
  Rows scales, zeros;
  int words_log2;  // In a group. 31 when that is a whole row.
  DType scale_dtype;
  bool has_zeros;
};

struct GemmArgs {
  Rows x, w;
  int k;
  GemmChoice choice;
  int token_tiles_log2;
  GemmOutput out;
  Int4Groups groups;
};

struct DequantizeArgs {
  Rows w;
  Int4Groups groups;
  int m, words;  // Words in a row.
  uint32_t blocks_per_row;
  char* out;
};

void launch_gemm(const GemmPlan& plan, DType dtype, const GemmArgs& args, const Queue& queue);
void launch_int4_tile(const GemmPlan& plan, DType dtype, const GemmArgs& args, const Queue& queue);
void launch_dequantize(DequantizeArgs args, DType dtype, const Queue& queue);
void launch_llmm1(const Llmm1Plan& plan, const GemmArgs& args, const Queue& queue);

}  // namespace vllm_rocm
