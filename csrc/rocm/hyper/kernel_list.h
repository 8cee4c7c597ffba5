// The sizes of the kernels of the hyper-connections and the n-gram layer, and their LDS.
#pragma once

#include "gemm/formats/list.h"

namespace vllm_rocm {

// A kernel that norms a stream holds it in registers, eight elements a thread.
inline constexpr int kMaxStreamThreads = 1024;
inline constexpr int kMaxStreamWidth = 8 * kMaxStreamThreads;

// Such a kernel takes so many sums over the stream, each with a float for every wave.
inline constexpr int kStreamSums = 4;
constexpr int stream_lds_bytes(int waves) { return 4 * kStreamSums * waves; }

inline constexpr int kSiluThreads = 128;

// A thread of the dilated convolution has one channel, of so many tokens or of a sequence's first ones.
inline constexpr int kDilatedConvThreads = 128;
inline constexpr int kDilatedConvTokens = 8;

// A workgroup of a connection's two products has so many tokens.
inline constexpr int kHyperTokens = 8;
inline constexpr int kMaxHyperTokens = 32;

inline constexpr int kMaxDownThreads = 640;
inline constexpr int kMaxUpWaves = 16;

// In LDS, a step of one token's X is followed by its factor, and by padding against bank conflicts.
inline constexpr int kHyperPitch = 2 * kStepColumns + 64;

// What a wave hands to the epilogue.
struct alignas(16) HyperSums {
  float products[kHyperTokens][kTileRows];
  float squares[kHyperTokens];
};

struct alignas(16) StagedStep {
  char tokens[kHyperTokens][kHyperPitch];
};

// A wave's LDS in the first product.
union DownLds {
  StagedStep staged;
  HyperSums sums;
};

// The second product's LDS has a StagedStep for each step, these for each stream, and then each wave's HyperSums.
struct alignas(16) NormedColumns {
  float at[kHyperTokens][kTileRows];
};

constexpr int up_lds_bytes(int streams, int steps) {
  return steps * sizeof(StagedStep) + streams * (sizeof(NormedColumns) + steps * sizeof(HyperSums));
}

// The products have kernels for the formats and spans that the tiled GEMM has. A `span` is the columns
// that must share a scale.
constexpr bool has_hyper_kernels(const WeightFormat& format, int span) {
  if (format == kDense || format == kTwoLevel) {
    return span == kStepColumns;
  }
  return std::ranges::any_of(Formats::kTiles, [&](const GemmTile& tile) {
    return tile.format == format && tile.is_tiled() && tile.span == span;
  });
}

inline constexpr int kHyperSpans[] = {kStepColumns, kChunkColumns};

}  // namespace vllm_rocm
