// Binds the look-up of a table in the host's memory. Python has checked the tensors, and passes their addresses.
#pragma once

#include "host/rows.h"
#include "python/binding.h"

namespace vllm_rocm {

inline void bind_host_rows(py::module_& module) {
  py::enum_<HostFormat>(module, "HostFormat")
      .value("BYTES", HostFormat::kBytes)
      .value("FLOATS", HostFormat::kFloats)
      .value("FP8", HostFormat::kFp8)
      .value("INT4", HostFormat::kInt4)
      .value("NVFP4", HostFormat::kNvfp4)
      .value("Q4_0", HostFormat::kQ4_0)
      .value("Q4_1", HostFormat::kQ4_1)
      .value("Q5_0", HostFormat::kQ5_0)
      .value("Q5_1", HostFormat::kQ5_1)
      .value("Q8_0", HostFormat::kQ8_0)
      .value("IQ4_NL", HostFormat::kIq4Nl);
  py::class_<HostRows>(module, "HostRows")
      .def(py::init([](HostFormat format, DType dtype, int64_t width, int64_t row_bytes, int64_t groups, float factor) {
        return HostRows{format, dtype, 0, width, row_bytes, groups, factor, {}};
      }))
      .def("add_shard",
           [](HostRows& table, int64_t rows, uintptr_t codes, uintptr_t scales, uintptr_t zeros) {
             const auto at = [](uintptr_t address) { return reinterpret_cast<const std::byte*>(address); };
             table.shards.push_back({table.rows, at(codes), at(scales), at(zeros)});
             table.rows += rows;
           })
      .def("gather",
           [](const HostRows& table, uintptr_t address, size_t count, uintptr_t out, DType dtype, int threads) {
             const std::span ids(reinterpret_cast<const int64_t*>(address), count);
             if (std::ranges::any_of(ids, [&](int64_t id) { return id < 0 || id >= table.rows; })) {
               throw py::index_error(concat("an id is out of range for the ", table.rows, " rows of the embedding"));
             }
             const py::gil_scoped_release others_may_run;
             gather_host_rows(table, ids, reinterpret_cast<std::byte*>(out), dtype, threads);
           });
}

}  // namespace vllm_rocm
