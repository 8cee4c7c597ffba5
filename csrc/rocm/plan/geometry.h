// What every plan ends in: the shape of one launch.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <initializer_list>
#include <sstream>
#include <stdexcept>
#include <string>

#include "platform/dtype.h"

namespace vllm_rocm {

struct Geometry {
  int64_t blocks = 0;  // Up to kMaxBlocks: the launch layer folds them into the grid.
  int slices = 1;      // A second, small dimension, for splitting a sum.
  int threads = 0;
  int lds_bytes = 0;
};

// A workgroup's place in its Geometry.
struct Block {
  uint32_t index;
  int slice;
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
  uint32_t x, y, z;
};

constexpr Grid grid_of(const Geometry& geometry) {
  return {static_cast<uint32_t>(std::min(geometry.blocks, kMaxGridX)), static_cast<uint32_t>(geometry.slices),
          static_cast<uint32_t>(ceil_div(geometry.blocks, kMaxGridX))};
}

// A kernel that some plan can name, with the most that any plan asks of it. `make audit` checks these.
struct KernelDemand {
  std::string kernel;
  int threads;
  int lds_bytes;
};

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

template <class... Parameters>
std::string template_name(std::string_view kernel, DType dtype, const Parameters&... parameters) {
  return text(kernel, "<", name_of(dtype), text(", ", parameters)..., ">");
}

}  // namespace vllm_rocm
