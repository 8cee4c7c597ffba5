// The limits and the plans of the hyper-connections and the n-gram layer.
#pragma once

#include "gemm/support.h"
#include "hyper/kernel_list.h"

namespace vllm_rocm {

// A tensor of [tokens, streams * width].
struct StreamsProblem {
  DType dtype;
  int64_t tokens;
  int64_t streams;
  int64_t width;
};

struct ConnectionProblem {
  StreamsProblem streams;
  GemmProblem down;
  GemmProblem up;
  bool has_inject;
};

struct ConnectionPlan {
  PlannedLaunch down;
  PlannedLaunch up;
  int token_tiles;
  int row_tiles;  // Of the first product. The injection's rows are the last.
};

struct DilatedConvProblem {
  DType dtype;
  int64_t tokens;
  int64_t sequences;
  int64_t channels;
  int64_t history;
  bool has_result;  // Otherwise the state alone is advanced.
};

UnsupportedReason streams_unsupported(const StreamsProblem& problem);
UnsupportedReason mix_unsupported(const StreamsProblem& problem, bool has_inject);
UnsupportedReason connection_unsupported(const Arch& arch, const ConnectionProblem& problem);
UnsupportedReason dilated_conv_unsupported(const DilatedConvProblem& problem);

// For each of these the problem must be supported, and have tokens.
PlannedLaunch plan_stream_norm(const Arch& arch, const StreamsProblem& problem);
PlannedLaunch plan_ngram_gate(const Arch& arch, const StreamsProblem& problem);
PlannedLaunch plan_stream_silu(const StreamsProblem& problem);
PlannedLaunch plan_mix_streams(const Arch& arch, const StreamsProblem& problem);
PlannedLaunch plan_dilated_conv(const DilatedConvProblem& problem);
ConnectionPlan plan_connection(const Arch& arch, const ConnectionProblem& problem);

// The span of the kernel that reads this weight.
int hyper_span_of(const GemmProblem& product);

std::vector<KernelDemand> hyper_demands(const Arch& arch);

}  // namespace vllm_rocm
