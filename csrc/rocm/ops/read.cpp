#include "ops/read.h"

#include "ops/queue.h"
#include "read_limit.h"

namespace vllm_rocm::ops {

void read_only(const Tensor& data_tensor, const Tensor& witness_tensor, int64_t rounds) {
  constexpr std::string_view kOp = "read_only";
  const Argument data(kOp, "data", data_tensor), witness(kOp, "witness", witness_tensor);
  witness.require_device_of(data);
  const Queue queue = queue_for(data);
  data.require_rank(1, 1);
  data.require_row_alignment(16);
  if (witness.scalar_type() != ScalarType::Int || witness.numel() != 1) witness.reject("is not one int32");
  if (rounds < 1 || rounds > 1024) refuse(kOp, "rounds is ", rounds, "; it takes 1 to 1024");
  const int64_t runs = data.numel() * data.element_bytes() / 16;
  if (runs) launch_read({data.data(), runs, static_cast<int>(rounds), witness.mutable_data<uint32_t>()}, queue);
}

}  // namespace vllm_rocm::ops
