#include "bandwidth/op.h"

#include "bandwidth/launch.h"
#include "torch/queue.h"

namespace vllm_rocm::ops {

void read_only(const Tensor& data_tensor, const Tensor& witness_tensor, int64_t iterations) {
  constexpr std::string_view kOp = "read_only";
  const Argument data(kOp, "data", data_tensor);
  const Argument witness(kOp, "witness", witness_tensor);
  witness.require_device_of(data);
  const Queue queue = queue_for(data);
  data.require_rank(1, 1);
  data.require_row_alignment(16);
  witness.require_dtype({DType::kInt32});
  witness.require_shape({1});
  witness.require_writable({data});
  if (iterations < 1 || iterations > 1024) {
    refuse(kOp, "iterations is ", iterations, "; expected 1 to 1024");
  }
  const int64_t vectors = data.numel() * data.element_bytes() / 16;
  if (vectors) {
    launch_read({data.data(), vectors, static_cast<int>(iterations), witness.mutable_data<uint32_t>()}, queue);
  }
}

}  // namespace vllm_rocm::ops
