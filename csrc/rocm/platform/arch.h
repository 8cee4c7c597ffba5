// The one table of architectures. Kernels, planners, Python and the build all read it.
#pragma once

#include <string_view>

namespace vllm_rocm {

// The instruction behind the 16x16 matrix tile. Each has its own fragment layout.
enum class Matrix { kNone, kMfma16, kMfma32, kWmmaMirrored, kWmma16, kWmma32, kMmaSync };

enum class Fp8 { kNone, kE4m3fn, kE4m3fnuz };

struct Family {
  std::string_view name;
  int wave;
  int lds_bytes;
  bool dot2_f16;
  bool dot2_bf16;
  Matrix matrix;
  Fp8 fp8;  // The encoding that the hardware converts.
};

inline constexpr int kKiB = 1024;

// gfx908 has a matrix unit, but not the full-K bf16 instruction, so it runs the vector kernels.
inline constexpr Family kGcn5{"gcn5", 64, 64 * kKiB, true, false, Matrix::kNone, Fp8::kNone};
inline constexpr Family kCdna2{"cdna2", 64, 64 * kKiB, true, false, Matrix::kMfma16, Fp8::kNone};
inline constexpr Family kCdna3{"cdna3", 64, 64 * kKiB, true, false, Matrix::kMfma16, Fp8::kE4m3fnuz};
inline constexpr Family kCdna4{"cdna4", 64, 160 * kKiB, true, true, Matrix::kMfma32, Fp8::kE4m3fn};
inline constexpr Family kCdna5{"cdna5", 32, 320 * kKiB, false, false, Matrix::kWmma32, Fp8::kE4m3fn};
inline constexpr Family kRdna2{"rdna2", 32, 64 * kKiB, true, false, Matrix::kNone, Fp8::kNone};
inline constexpr Family kRdna3{"rdna3", 32, 64 * kKiB, true, true, Matrix::kWmmaMirrored, Fp8::kNone};
inline constexpr Family kRdna4{"rdna4", 32, 64 * kKiB, true, true, Matrix::kWmma16, Fp8::kE4m3fn};
inline constexpr Family kHopper{"hopper", 32, 227 * kKiB, false, false, Matrix::kMmaSync, Fp8::kE4m3fn};
inline constexpr Family kAmpere{"ampere", 32, 99 * kKiB, false, false, Matrix::kMmaSync, Fp8::kNone};

struct Arch : Family {
  std::string_view id;
  int compute_units;  // Of a typical card. A real device reports its own.
};

// tools/build/archs.py reads the ids from these rows, before there is a compiler to ask.
inline constexpr Arch kArchs[] = {
    {kGcn5, "gfx906", 60},   {kGcn5, "gfx908", 120},  {kCdna2, "gfx90a", 104},  {kCdna3, "gfx942", 304},
    {kCdna4, "gfx950", 256}, {kRdna2, "gfx1030", 72}, {kRdna2, "gfx1031", 40},  {kRdna2, "gfx1032", 32},
    {kRdna2, "gfx1033", 8},  {kRdna2, "gfx1034", 16}, {kRdna2, "gfx1035", 12},  {kRdna2, "gfx1036", 2},
    {kRdna3, "gfx1100", 96}, {kRdna3, "gfx1101", 60}, {kRdna3, "gfx1102", 32},  {kRdna3, "gfx1103", 12},
    {kRdna3, "gfx1150", 16}, {kRdna3, "gfx1151", 40}, {kRdna3, "gfx1152", 8},   {kRdna3, "gfx1153", 4},
    {kRdna4, "gfx1200", 32}, {kRdna4, "gfx1201", 64}, {kCdna5, "gfx1250", 256}, {kAmpere, "sm_80", 108},
    {kAmpere, "sm_86", 82},  {kAmpere, "sm_89", 128}, {kHopper, "sm_90", 132},
};

// Takes a name as drivers report it, such as gfx942:sramecc+:xnack-. Null when it is not in the table.
constexpr const Arch* find_arch(std::string_view name) {
  name = name.substr(0, name.find(':'));
  for (const Arch& arch : kArchs) {
    if (arch.id == name) return &arch;
  }
  return nullptr;
}

constexpr bool is_nvidia(const Family& family) { return family.matrix == Matrix::kMmaSync; }
constexpr bool has_matrix(const Family& family) { return family.matrix != Matrix::kNone; }

// How many sets of lanes share out the k of one matrix instruction.
constexpr int k_groups(Matrix matrix) {
  if (matrix == Matrix::kWmmaMirrored) return 1;
  return matrix == Matrix::kWmma16 || matrix == Matrix::kWmma32 ? 2 : 4;
}

}  // namespace vllm_rocm
