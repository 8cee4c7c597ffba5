// What the subjects' kernel lists have in common.
//
// A subject, such as attention, lists its kernels once, as constexpr rows. Its planner picks a row, its launcher
// instantiates every row, and the audit and the tests read the rows as KernelDemands.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "platform/arch.h"
#include "platform/dtype.h"
#include "platform/geometry.h"

namespace vllm_rocm {

// A kernel, with the largest block and the most LDS that any plan asks of it on one arch.
struct KernelDemand {
  std::string kernel;
  int threads;
  int lds_bytes;
};

// One launch of a plan, as `vllm-rocm explain` prints it.
struct PlannedLaunch : Geometry {
  std::string kernel;
  std::string detail = "";

  KernelDemand demand() const { return {kernel, threads, lds_bytes}; }
};

// Why no kernel takes a problem. Empty when one does.
using UnsupportedReason = std::optional<std::string>;

// The position of `row` in `list`, or the list's size when it is absent.
template <class List, class Row>
constexpr size_t index_of(const List& list, const Row& row) {
  return std::find(std::begin(list), std::end(list), row) - std::begin(list);
}

template <class List, class Row>
constexpr bool contains(const List& list, const Row& row) {
  return index_of(list, row) < std::size(list);
}

// A kernel's name as the launch log and the disassembly spell it, such as dot_gemm<f16, 1, 2, 4>.
template <class... Parameters>
std::string template_name(std::string_view kernel, DType dtype, const Parameters&... parameters) {
  return concat(kernel, "<", name_of(dtype), concat(", ", parameters)..., ">");
}

// Says that an argument's dtype is not one of `expected`, if it is not.
inline UnsupportedReason dtype_reason(std::string_view argument, DType dtype, std::initializer_list<DType> expected) {
  if (contains(expected, dtype)) {
    return std::nullopt;
  }
  std::string names;
  for (const DType one : expected) {
    names += concat(names.empty() ? "" : " or ", torch_name_of(one));
  }
  return concat(argument, " has dtype ", torch_name_of(dtype), "; expected ", names);
}

// Says that an argument's rows are not aligned to `expected` bytes, if they are not. An `alignment` of 0 means that a
// row's elements are not adjacent.
inline UnsupportedReason alignment_reason(std::string_view argument, int alignment, int expected) {
  if (alignment == 0) {
    return concat(argument, "'s rows are not adjacent elements; expected a last stride of 1");
  }
  if (alignment < expected) {
    return concat(argument, " has rows aligned to ", alignment, " bytes; expected each to start on a ", expected,
                  "-byte boundary");
  }
  return std::nullopt;
}

}  // namespace vllm_rocm
