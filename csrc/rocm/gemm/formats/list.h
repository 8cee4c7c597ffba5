// The one list of weight formats. It makes their kernels' names, their launchers, their tiles and their ops.
#pragma once

#include <array>

#include "gemm/formats/dense.h"
#include "gemm/formats/fp8.h"
#include "gemm/formats/int4.h"
#include "gemm/formats/mxfp4.h"

// Each line has a format's entry, its name, and the name of its product in a trace. The lines are in the order of the
// formats' ids, after the dense one. CMakeLists.txt reads them too, and compiles each format's kernels apart.
// clang-format off
#define VLLM_ROCM_QUANTIZED_FORMATS(FORMAT) \
  FORMAT(Int4Entry, int4, "int4_gemm") \
  FORMAT(Fp8Entry, fp8, "fp8_weight_gemm") \
  FORMAT(Mxfp4Entry, mxfp4, "mxfp4_gemm")
// clang-format on

namespace vllm_rocm {

template <class... Entries>
struct FormatList {
  static constexpr int kCount = sizeof...(Entries);
  static constexpr WeightFormat kTraits[] = {Entries::kTraits...};
  static constexpr FormatLimits kLimits[] = {Entries::kLimits...};

  static constexpr auto tiles() {
    std::array<GemmTile, (std::size(Entries::kTiles) + ...)> all{};
    size_t count = 0;
    const auto append = [&](const auto& rows) {
      for (const GemmTile& row : rows) {
        all[count++] = row;
      }
    };
    (append(Entries::kTiles), ...);
    return all;
  }

  static constexpr bool ids_are_in_order() {
    int place = 0;
    return ((Entries::kTraits.id == place++) && ...);
  }
};

#define VLLM_ROCM_NEXT_ENTRY(Entry, ...) , Entry
using Formats = FormatList<DenseEntry VLLM_ROCM_QUANTIZED_FORMATS(VLLM_ROCM_NEXT_ENTRY)>;
#undef VLLM_ROCM_NEXT_ENTRY
static_assert(Formats::ids_are_in_order());

constexpr const FormatLimits& limits_of(const WeightFormat& format) { return Formats::kLimits[format.id]; }

// Calls f with the entry of this format.
template <class F, class... Entries>
void with_entry(FormatList<Entries...>, const WeightFormat& format, const F& f) {
  ((format == Entries::kTraits ? f(Entries{}) : void()), ...);
}

}  // namespace vllm_rocm
