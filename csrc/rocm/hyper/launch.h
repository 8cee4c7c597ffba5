// The arguments of this folder's kernels, and their launchers. These take checked arguments and never see torch.
#pragma once

#include "deltanet/launch.h"
#include "hyper/plan.h"
#include "platform/divisor.h"

namespace vllm_rocm {

// The streams, with a branch that is still to be injected into them.
struct StreamSource {
  MatrixView x;
  MatrixView branch;      // May be null.
  MatrixView logits;      // Any memory where there are none, so that their load waits behind no branch.
  uint32_t has_logits;    // 0 or 1. Without them the branch has a weight of one.
  uint32_t stream_bytes;  // From one stream of x to the next. Zero where they all start as the same row.
  float inverse_streams;
};

struct StreamNormWeight {
  const char* data;
  uint32_t stream_bytes;  // Zero where the streams share it.
  float offset;
  float epsilon;
  float inverse_width;
};

struct StreamNormArgs {
  StreamSource source;
  StreamNormWeight norm;
  Divisor streams;
  uint32_t vectors;  // In a stream.
  uint32_t waves;
  char* injected;  // Either of these two may be null.
  char* normed;
};

struct SiluArgs {
  MatrixView sums;
  Divisor vectors;  // In a row.
  uint32_t tokens;
  float inverse_streams;
  char* out;
};

struct MixArgs {
  MatrixView gates;
  MatrixView normed;
  MatrixView inject;  // May be null.
  uint32_t streams;
  uint32_t vectors;  // In a stream.
  uint32_t waves;
  float inverse_streams;
  char* mixed;
  char* logits;
};

// A weight of any format. A quantized one's stride is that of its row tiles.
struct HyperWeight {
  MatrixView w;
  uint32_t rows;
  uint32_t vectors;  // In a row.
  TypeWord type;
  GroupTables groups;
};

// What the first product leaves for the second: each stream's share of every row's sum, and its rstd.
struct StreamShares {
  float* sums;   // [tokens, streams, columns]
  float* rstds;  // [tokens, streams]
  uint32_t columns;
  uint32_t streams;
  uint32_t tokens;
  Divisor token_tiles;
};

struct DownArgs {
  StreamSource source;
  StreamNormWeight norm;
  uint32_t vectors;  // In a stream.
  uint32_t waves;
  StreamShares shares;
  char* injected;
  HyperWeight down;
  MatrixView inject;
};

struct UpArgs {
  StreamShares shares;
  Divisor steps;
  uint32_t threads;
  uint32_t width;  // Of a stream.
  float inverse_streams;
  HyperWeight up;
  StreamNormWeight norm;
  const char* injected;
  char* mixed;
  char* logits;
};

struct NgramGateArgs {
  MatrixView key;
  MatrixView value;
  MatrixView x;
  StreamNormWeight key_norm;
  StreamNormWeight query_norm;
  StreamNormWeight conv_norm;
  Divisor streams;
  uint32_t vectors;  // In a stream.
  uint32_t waves;
  float score_scale;
  char* gated;
  char* conv_inputs;
};

struct DilatedConvArgs {
  PackedSequences sequences;
  Divisor channel_blocks;
  uint32_t channels;
  int taps;
  int dilation;
  int history;
  bool is_trial;  // The state is not written.
  MatrixView inputs;
  MatrixView gated;
  MatrixView x;    // May be null.
  Strided weight;  // [channels, taps]
  Strided state;   // [slots, channels, history]
  char* out;       // Null where the state alone is advanced.
};

void launch_stream_norm(const Geometry& geometry, DType dtype, const StreamNormArgs& args, const Queue& queue);
void launch_stream_silu(const Geometry& geometry, DType dtype, const SiluArgs& args, const Queue& queue);
void launch_mix_streams(const Geometry& geometry, DType dtype, const MixArgs& args, const Queue& queue);
void launch_hyper_down(const Geometry& geometry, const GemmProblem& product, const DownArgs& args, const Queue& queue);
void launch_hyper_up(const Geometry& geometry, const GemmProblem& product, const UpArgs& args, const Queue& queue);
void launch_ngram_gate(const Geometry& geometry, DType dtype, const NgramGateArgs& args, const Queue& queue);
void launch_dilated_conv(const Geometry& geometry, DType dtype, const DilatedConvArgs& args, const Queue& queue);

}  // namespace vllm_rocm
