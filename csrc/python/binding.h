// What the bindings of every subject share.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "platform/kernel_list.h"

namespace py = pybind11;
using namespace pybind11::literals;

// Python passes a torch.dtype, or its name.
template <>
struct pybind11::detail::type_caster<vllm_rocm::DType> {
  PYBIND11_TYPE_CASTER(vllm_rocm::DType, const_name("dtype"));

  bool load(handle source, bool) {
    const std::string name = py::str(source);
    const size_t index = vllm_rocm::index_of(vllm_rocm::kTorchNames, name.substr(name.rfind('.') + 1));
    value = std::min(static_cast<vllm_rocm::DType>(index), vllm_rocm::DType::kOther);
    return true;
  }
};

namespace vllm_rocm {

using Launches = std::vector<PlannedLaunch>;

// The planners trust their input, and would divide by a size of zero.
inline void require_plannable(const UnsupportedReason& reason, std::initializer_list<int64_t> sizes) {
  if (reason) {
    throw py::value_error(*reason);
  }
  if (std::min(sizes) < 1) {
    throw py::value_error("an empty problem has no plan");
  }
}

}  // namespace vllm_rocm
