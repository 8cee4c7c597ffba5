// A per-thread record of launches, by which tests and `vllm-rocm check` prove which kernel ran.
#pragma once

#include <string>
#include <typeinfo>

#include "platform/geometry.h"

namespace vllm_rocm {

enum class LogMode { kOff, kRecord, kRecordWithoutRunning };

struct LaunchLog {
  LogMode mode = LogMode::kOff;
  std::string lines;  // kernel;blocks;splits;threads;LDS bytes;LDS bytes written, or -1 outside the simulator

  void add(const std::type_info& kernel, const Geometry& geometry, int lds_written);
};

LaunchLog& launch_log();

// As planners spell it: dot_gemm<f16, 1, 2, 4>.
std::string kernel_name(const std::type_info& kernel);

}  // namespace vllm_rocm
