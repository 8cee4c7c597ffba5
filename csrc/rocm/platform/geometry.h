// The shape of one launch, which is what every planner produces.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>

#include "platform/dtype.h"

namespace vllm_rocm {

struct Geometry {
  int64_t blocks = 0;  // Up to kMaxBlocks: the launch layer folds them into the grid.
  int splits = 1;      // A second, small dimension, for split-K and split-KV.
  int threads = 0;
  int lds_bytes = 0;
};

// A workgroup's place in its Geometry.
struct Block {
  uint32_t index;
  int split;
};

// HIP counts a dimension in threads and in 32 bits, so this many blocks of 1024 are safe.
inline constexpr int64_t kMaxGridX = 1 << 21;
inline constexpr int64_t kMaxBlocks = int64_t{1} << 31;
inline constexpr int64_t kMaxGridYZ = 65535;
inline constexpr int kMaxBlockThreads = 1024;

// Sizes are held in an int, with room to round them up. Offsets are 64-bit.
inline constexpr int64_t kMaxExtent = int64_t{1} << 30;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int ceil_log2(int64_t a) { return a <= 1 ? 0 : std::bit_width(static_cast<uint64_t>(a - 1)); }
constexpr int floor_log2(int64_t a) { return a <= 1 ? 0 : std::bit_width(static_cast<uint64_t>(a)) - 1; }

struct Grid {
  uint32_t x;
  uint32_t y;
  uint32_t z;
};

constexpr Grid grid_of(const Geometry& geometry) {
  return {static_cast<uint32_t>(std::min(geometry.blocks, kMaxGridX)), static_cast<uint32_t>(geometry.splits),
          static_cast<uint32_t>(ceil_div(geometry.blocks, kMaxGridX))};
}

// Joins the parts of a message.
template <class... Values>
std::string concat(const Values&... values) {
  std::ostringstream out;
  (out << ... << values);
  return out.str();
}

}  // namespace vllm_rocm
