// Binds the weight formats and their layouts.
#pragma once

#include "gemm/plan.h"
#include "python/binding.h"

namespace vllm_rocm {

inline std::string_view op_name(const WeightFormat& format, GemmKind kind) {
  return kGemmOps[op_of(format, kind)].name;
}

inline void bind_two_level(py::module_& module) {
  py::enum_<GroupEntry>(module, "GroupEntry")
      .value("HALF", GroupEntry::kHalf)
      .value("HALF_AND_OFFSET", GroupEntry::kHalfAndOffset)
      .value("BYTE", GroupEntry::kByte)
      .value("TWO_BYTES", GroupEntry::kTwoBytes)
      .value("BYTE_AND_MIN", GroupEntry::kByteAndMin)
      .value("NIBBLES_AND_MINS", GroupEntry::kNibblesAndMins)
      .value("TWO_E4M3", GroupEntry::kTwoE4m3)
      .value("FLOAT_AND_ZERO", GroupEntry::kFloatAndZero);
  py::class_<TwoLevelType>(module, "TwoLevelType")
      .def_readonly("entry", &TwoLevelType::entry)
      .def_readonly("zero", &TwoLevelType::zero)
      .def_property_readonly("codebook", [](const TwoLevelType& type) { return type.codebook.values; })
      .def_property_readonly("unit", [](const TwoLevelType& type) { return type.codebook.unit; })
      .def_property_readonly("entry_bytes", &TwoLevelType::entry_bytes)
      .def_property_readonly("block_bytes", &TwoLevelType::block_bytes)
      .def_property_readonly("first_plane_words", [](const TwoLevelType& type) { return first_plane_words(type.bits); })
      .def("place_of_column",
           [](const TwoLevelType& type, int column) { return place_of_column(pairs_in_halves(type), column); })
      .def("pieces_of", [](const TwoLevelType& type, int quad) {
        std::vector<std::tuple<int, int, int, int>> pieces;
        for (const auto& [word, from, bits, to] : pieces_of(type.bits, quad & 7)) {
          if (bits) {
            pieces.emplace_back(word, from, bits, to);
          }
        }
        return pieces;
      });
  module.def("two_level_type", [](const WeightFormat& format) {
    return format.is_two_level ? std::optional(type_of(format)) : std::nullopt;
  });
  module.def("two_level_packing", [](const WeightFormat& format, int64_t group_size, int64_t block_size, int64_t k) {
    const int block_log2 = block_size >= k ? kWholeRowLog2 : floor_log2(block_size);
    return Packing{
        .format = format.id, .columns_log2 = columns_log2_of(format, group_size, k), .block_log2 = block_log2}
        .code();
  });
}

// As Python's Tiling. A two-level weight has its entries in the place of scales, and its blocks in that of zero points.
inline py::tuple described(int64_t code, int64_t k) {
  const Packing packing = Packing::from_code(code);
  if (packing.format < 1 || packing.format >= std::ssize(kWeightFormats) || packing.scale_dtype > DType::kOther) {
    throw py::value_error(concat(code, " is not the packing of a quantized weight"));
  }
  const WeightFormat& format = kWeightFormats[packing.format];
  RowTile tile = row_tile_of(format, packing, k);
  int64_t block_size = 0;
  if (format.is_two_level) {
    const auto vectors = static_cast<uint32_t>(std::max<int64_t>(k / kVectorColumns, 1));
    const auto own = TwoLevelTile::of(type_word_of(packing), vectors);
    const int64_t columns = TwoLevelTile::units_of(vectors) * kUnitColumns;
    const int64_t groups = (own.blocks_offset - own.entries_offset) / kTileRows / own.type.entry_bytes();
    tile = {columns, groups, kUnitChunks, own.entries_offset, own.blocks_offset, own.bytes()};
    block_size = std::min(int64_t{1} << packing.block_log2, k);
  }
  return py::make_tuple(packing.format, packing.group_size(k), torch_name_of(packing.scale_dtype), packing.has_zeros,
                        packing.rows_share_scales, tile.columns, tile.groups, tile.groups_together, tile.scales_offset,
                        tile.zeros_offset, tile.bytes, block_size);
}

inline void bind_formats(py::module_& module) {
  py::class_<WeightFormat>(module, "WeightFormat")
      .def_readonly("id", &WeightFormat::id)
      .def_readonly("name", &WeightFormat::name)
      .def_readonly("weight_bits", &WeightFormat::weight_bits)
      .def_readonly("group_size", &WeightFormat::group_size)
      .def_readonly("is_two_level", &WeightFormat::is_two_level)
      .def_property_readonly("block_size", [](const WeightFormat& format) { return limits_of(format).block_size; })
      .def_property_readonly("has_zero_points",
                             [](const WeightFormat& format) { return limits_of(format).has_zero_points; })
      .def_property_readonly("scale_dtype",
                             [](const WeightFormat& format) { return torch_name_of(limits_of(format).scale_dtype); })
      .def_property_readonly("product_op",
                             [](const WeightFormat& format) { return op_name(format, GemmKind::kProduct); })
      .def_property_readonly("fused_op", [](const WeightFormat& format) { return op_name(format, GemmKind::kFused); })
      .def_property_readonly("dequantize_op", [](const WeightFormat& format) {
        return format.is_quantized() ? op_name(format, GemmKind::kDequantize) : "";
      });
  module.def("formats", [] { return std::vector(kWeightFormats.begin(), kWeightFormats.end()); });

  module.def("packing", [](const WeightFormat& format, int64_t group_size, int64_t k, DType scale_dtype, bool has_zeros,
                           bool rows_share_scales) {
    return Packing{format.id, columns_log2_of(format, group_size, k), scale_dtype, has_zeros, rows_share_scales}.code();
  });
  module.def("describe_packing", described);
  bind_two_level(module);
  module.attr("TILE_ROWS") = kTileRows;
  module.attr("RUN_BYTES") = kRunBytes;
  module.def("row_stride", [](const Arch& arch, int64_t bytes) { return arch.row_stride(bytes); });
}

}  // namespace vllm_rocm
