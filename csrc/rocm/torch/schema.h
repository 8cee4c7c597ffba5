// An op as torch's dispatcher is told of it.
#pragma once

#include <torch/csrc/stable/library.h>

namespace vllm_rocm {

struct Op {
  const char* name;
  const char* signature;
  void (*kernel)(StableIValue*, uint64_t, uint64_t);
};

}  // namespace vllm_rocm
