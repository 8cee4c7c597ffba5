// The one list of weight formats. It makes their kernels' names, their launchers, their tiles and their ops.
#pragma once

#include "gemm/formats/dense.h"
#include "gemm/formats/fp8.h"
#include "gemm/formats/int4.h"
#include "gemm/formats/mxfp4.h"
#include "gemm/two_level/format.h"

// Each line has a format's struct, its name, and the name of its product in a trace. The lines are in the order of the
// formats' ids, after the dense one. CMakeLists.txt reads them too, and compiles each format's kernels apart.
// clang-format off
#define VLLM_ROCM_QUANTIZED_FORMATS(FORMAT) \
  FORMAT(Int4Format, int4, "int4_gemm") \
  FORMAT(Fp8Format, fp8, "fp8_weight_gemm") \
  FORMAT(Mxfp4Format, mxfp4, "mxfp4_gemm")
// clang-format on

namespace vllm_rocm {

template <class... Members>
struct FormatList {
  static constexpr int kCount = sizeof...(Members);
  static constexpr WeightFormat kTraits[] = {Members::kTraits...};
  static constexpr FormatLimits kLimits[] = {Members::kLimits...};
  static constexpr auto kTiles = joined(Members::kTiles...);

  static constexpr bool ids_are_in_order() {
    int place = 0;
    return ((Members::kTraits.id == place++) && ...);
  }
};

#define VLLM_ROCM_NEXT_FORMAT(Format, ...) , Format
using Formats = FormatList<DenseFormat VLLM_ROCM_QUANTIZED_FORMATS(VLLM_ROCM_NEXT_FORMAT)>;
#undef VLLM_ROCM_NEXT_FORMAT
static_assert(Formats::ids_are_in_order());

// By id. The two-level types follow the formats above.
inline constexpr auto kWeightFormats = [] {
  std::array<WeightFormat, Formats::kCount + kTwoLevelTypeCount> all{};
  for (int id = 0; id < std::ssize(all); ++id) {
    all[id] = id < Formats::kCount ? Formats::kTraits[id] : format_of(kTwoLevelTypes[id - Formats::kCount], id);
  }
  return all;
}();

constexpr const TwoLevelType& type_of(const WeightFormat& format) {
  return kTwoLevelTypes[format.id - Formats::kCount];
}

constexpr TypeWord type_word_of(const Packing& packing) {
  return TypeWord::of(packing.format - Formats::kCount, packing.columns_log2, packing.block_log2);
}

constexpr const FormatLimits& limits_of(const WeightFormat& format) {
  if (format.is_two_level) {
    return TwoLevelFormat::kLimits;
  }
  return Formats::kLimits[format == kVllmInt4 ? kInt4.id : format.id];
}

// Calls f with the struct that has this format's kernels.
template <class F, class... Members>
void with_format(FormatList<Members...>, const WeightFormat& format, const F& f) {
  ((format == Members::kTraits ? f(Members{}) : void()), ...);
  if (format.is_two_level) {
    f(TwoLevelFormat{});
  }
}

// The same for a quantized format, which may be vLLM's.
template <class F>
void with_quantized_format(const WeightFormat& format, const F& f) {
  if (format == kVllmInt4) {
    f(VllmInt4Format{});
  }
  with_format(Formats{}, format, [&]<class Format>(Format) {
    if constexpr (Format::kTraits.is_quantized()) {
      f(Format{});
    }
  });
}

}  // namespace vllm_rocm
