#include "platform/launch_log.h"

#include <cxxabi.h>

#include <cstdlib>
#include <string_view>

namespace vllm_rocm {

LaunchLog& launch_log() {
  thread_local LaunchLog log;
  return log;
}

std::string kernel_name(const std::type_info& kernel) {
  char* demangled = abi::__cxa_demangle(kernel.name(), nullptr, nullptr, nullptr);
  std::string name = demangled ? demangled : kernel.name();
  std::free(demangled);
  constexpr std::string_view kNamespace = "vllm_rocm::";
  for (size_t at; (at = name.find(kNamespace)) != std::string::npos;) {
    name.erase(at, kNamespace.size());
  }
  return name;
}

void LaunchLog::add(const std::type_info& kernel, const Geometry& geometry, int lds_written) {
  lines += kernel_name(kernel);
  for (const int64_t field : {geometry.blocks, int64_t{geometry.splits}, int64_t{geometry.threads},
                              int64_t{geometry.lds_bytes}, int64_t{lds_written}}) {
    lines += ";" + std::to_string(field);
  }
  lines += "\n";
}

}  // namespace vllm_rocm
