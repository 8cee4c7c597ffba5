// Looks up rows of a table that stays in the host's memory, in the form in which its file holds it.
//
// The card waits while a step's rows are gathered, and decoding them with torch's ops would take several times as long.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "platform/dtype.h"

namespace vllm_rocm {

enum class HostFormat {
  kBytes,  // Rows are copied as they are.
  kFloats,
  kFp8,
  kInt4,   // As compressed-tensors packs it. A group is a multiple of 32 columns.
  kNvfp4,  // As ModelOpt packs it.
  kQ4_0,
  kQ4_1,
  kQ5_0,
  kQ5_1,
  kQ8_0,
  kIq4Nl,
};

// A run of the table's rows. Nothing need be aligned.
struct HostShard {
  int64_t first_row;
  const std::byte* codes;
  const std::byte* scales;  // Null if the codes hold their own.
  const std::byte* zeros;   // Null for the midpoint.
};

struct HostRows {
  HostFormat format;
  DType dtype;  // Of the floats, or of int4's scales.
  int64_t rows;
  int64_t width;
  int64_t row_bytes;  // Of the codes.
  int64_t groups;     // The scales that a row has apart from its codes.
  float factor;       // It multiplies fp8 and NVFP4.
  std::vector<HostShard> shards;
};

// Rounds each value once. The ids must be within the table, and `out` has a row for each.
void gather_host_rows(const HostRows& table, std::span<const int64_t> ids, std::byte* out, DType dtype, int threads);

}  // namespace vllm_rocm
