// The sizes of Gated DeltaNet's kernels, and the layout of what they pass to each other.
#pragma once

#include "platform/kernel_list.h"

namespace vllm_rocm {

// A thread of the convolution has two channels of this many tokens.
inline constexpr int kConvThreads = 128;
inline constexpr int kConvTokens = 16;
inline constexpr int kMaxConvTaps = 4;

// Smaller keys are padded with zeros.
inline constexpr int kDeltaKeySize = 128;

// The recurrent kernel's workgroup has this many columns of one head's state, and stages this many tokens at a time.
inline constexpr int kRecurrentThreads = 256;
inline constexpr int kRecurrentColumns = 128;
inline constexpr int kRecurrentTokens = 16;
inline constexpr int kRecurrentLdsBytes = 4 * kRecurrentTokens * (2 * kDeltaKeySize + 2 * kRecurrentColumns + 2);

// The LDS of delta_rule_step and delta_rule_drafts, whose workgroup is like the recurrent kernel's.
struct alignas(16) StepLds {
  float heads[3][kDeltaKeySize];  // q, k and v after the convolution.
  float result[kRecurrentColumns];
  float squares[6];  // Of each half of those heads.
  float decay;
  float beta;
  int verdict;
};

// The chunked kernels multiply two and a half times as much, which pays only beside the vector ALU. They then take
// each sequence of more than one chunk.
constexpr bool has_chunked_kernels(const Simd& simd) { return simd.separate_matrix_unit; }
inline constexpr int kChunkTokens = 32;
inline constexpr int kChunkThreads = 256;

// Without staging registers, a workgroup needs fewer threads to copy a chunk, and more of them share the card.
constexpr int chunked_threads(const Simd& simd) { return simd.lds_path == LdsPath::kAsync ? 128 : kChunkThreads; }

// prepare_chunks writes these records, and chunked_delta_rule copies them to LDS as they are. An operand is 16 rows of
// 32 elements, in the order in which the lanes hold them.
struct alignas(16) StoredOperand {
  char bytes[1024];
};

inline constexpr int kTokenTiles = kChunkTokens / 16;
inline constexpr int kKeySteps = kDeltaKeySize / 32;

// An fp32 factor is the sum of three 16-bit terms. Two are enough for what is rounded to 16 bits at once.
inline constexpr int kExactTerms = 3;
inline constexpr int kOutputTerms = 2;

// For each chunk and key head. These are the inputs themselves, not yet normalised.
struct KeyRecord {
  StoredOperand k[kKeySteps][kTokenTiles];
  StoredOperand q[kKeySteps][kTokenTiles];
  StoredOperand k_transposed[kDeltaKeySize / 16];
};

// For each chunk and value head. chunked.h has the formulas.
struct ValueRecord {
  StoredOperand solve[kExactTerms][kTokenTiles];
  StoredOperand attend[kOutputTerms][kTokenTiles];
  float key_factors[kChunkTokens];
  float query_factors[kChunkTokens];
  float update_factors[kChunkTokens];
  float decay;
};

struct ChunkRecords {
  KeyRecord key;
  ValueRecord value;
};

constexpr int chunked_lds_bytes(const Simd& simd) {
  return (simd.lds_path == LdsPath::kAsync ? 2 : 1) * sizeof(ChunkRecords);
}

// The LDS of prepare_chunks. Rows are padded against bank conflicts.
struct alignas(16) PrepareLds {
  static constexpr int kHeads = 2;  // Value heads that are solved at once.
  using Inputs = uint16_t[kChunkTokens][kDeltaKeySize + 8];
  using Square = float[kChunkTokens][kChunkTokens + 4];

  union {
    Inputs inputs[2];           // k, then q.
    Square results[kHeads][2];  // `solve`, then `attend`.
  };
  Square products[2];  // Of the normalised k with k, then of q with k.
  float norms[2][kChunkTokens];
  float decays[kHeads][kChunkTokens];
  float betas[kHeads][kChunkTokens];
};

// Where a chunked sequence's records start. That leaves room for each one's last chunk, and takes no sum over
// sequences.
constexpr int first_chunk_of(int sequence, int first_token) {
  return first_token / kChunkTokens + std::min(sequence, first_token / kChunkTokens);
}

}  // namespace vllm_rocm
