#include "torch/argument.h"

#include <numeric>
#include <vector>

#include "torch/recording.h"

namespace vllm_rocm {
namespace {

using torch::headeronly::ScalarType;

std::string device_name(bool on_gpu, int index) { return on_gpu ? concat("cuda:", index) : "cpu"; }

DType dtype_of(ScalarType type) {
  // In the order of DType. A type that is not here gets the next index, which is kOther.
  constexpr ScalarType kTypes[] = {ScalarType::Half,
                                   ScalarType::BFloat16,
                                   ScalarType::Float,
                                   ScalarType::Float8_e4m3fn,
                                   ScalarType::Float8_e4m3fnuz,
                                   ScalarType::Double,
                                   ScalarType::Float8_e5m2,
                                   ScalarType::Char,
                                   ScalarType::Byte,
                                   ScalarType::Short,
                                   ScalarType::Int,
                                   ScalarType::UInt32,
                                   ScalarType::Long,
                                   ScalarType::Bool};
  static_assert(std::size(kTypes) == static_cast<size_t>(DType::kOther));
  return static_cast<DType>(index_of(kTypes, type));
}

std::string list(const int64_t* values, int count) {
  std::string out;
  for (int i = 0; i < count; ++i) {
    out += concat(i ? ", " : "", values[i]);
  }
  return "[" + out + "]";
}

}  // namespace

Argument::Argument(std::string_view op, const char* name, const Tensor& tensor)
    : op_(op), name_(name), tensor_(tensor) {
  if (!tensor.defined()) {
    reject("is None; expected a tensor");
  }
  const auto sizes = tensor.sizes();
  rank_ = static_cast<int>(sizes.size());
  sizes_ = sizes.data();
  strides_ = tensor.strides().data();
  for (const int64_t size : sizes) {
    numel_ *= size;
  }
  dtype_ = dtype_of(tensor.scalar_type());
  on_gpu_ = tensor.is_cuda();
  device_index_ = on_gpu_ ? tensor.get_device_index() : 0;
  if (!on_gpu_ && !tensor.is_cpu()) {
    reject("is on neither a GPU nor the CPU");
  }
}

std::string Argument::shape() const { return list(sizes_, rank_); }
std::string Argument::device() const { return device_name(on_gpu_, device_index_); }

void Argument::require_dtype(std::initializer_list<DType> allowed) const {
  refuse_if(op_, dtype_reason(name_, dtype_, allowed));
}

void Argument::require_dtype_of(const Argument& other) const {
  if (dtype_ == other.dtype_) {
    return;
  }
  reject("has dtype ", torch_name_of(dtype_), "; expected that of ", other.name_, ", ", torch_name_of(other.dtype_));
}

void Argument::require_device_of(const Argument& other) const {
  if (on_gpu_ == other.on_gpu_ && device_index_ == other.device_index_) {
    return;
  }
  reject("is on device ", device(), "; expected that of ", other.name_, ", ", other.device());
}

void Argument::require_shape_of(const Argument& other) const {
  if (std::equal(sizes_, sizes_ + rank_, other.sizes_, other.sizes_ + other.rank_)) {
    return;
  }
  reject("has shape ", shape(), "; expected that of ", other.name_, ", ", other.shape());
}

void Argument::require_shape(std::initializer_list<int64_t> sizes) const {
  if (std::equal(sizes_, sizes_ + rank_, sizes.begin(), sizes.end())) {
    return;
  }
  reject("has shape ", shape(), "; expected ", list(sizes.begin(), static_cast<int>(sizes.size())));
}

void Argument::require_rank(int min_rank, int max_rank) const {
  if (rank_ >= min_rank && rank_ <= max_rank) {
    return;
  }
  reject("has shape ", shape(), "; expected rank ", min_rank, min_rank == max_rank ? "" : concat(" to ", max_rank));
}

void Argument::require_adjacent_elements() const {
  if (numel_ == 0 || size(-1) == 1 || stride(-1) == 1) {
    return;
  }
  reject("has strides ", list(strides_, rank_), "; expected a last stride of 1");
}

void Argument::require_contiguous() const {
  if (!is_contiguous()) {
    reject("must be contiguous");
  }
}

const float* Argument::device_scalar(const Argument& other) const {
  require_device_of(other);
  require_dtype({DType::kF32});
  if (numel_ != 1) {
    reject("has shape ", shape(), "; expected one element");
  }
  return data<float>();
}

int Argument::row_alignment() const {
  if (numel_ == 0) {
    return 16;
  }
  uint64_t bits = reinterpret_cast<uintptr_t>(data()) | 16;
  for (int dim = 0; dim < rank_ - 1; ++dim) {
    if (sizes_[dim] > 1) {
      bits |= strides_[dim] * element_bytes();
    }
  }
  return 1 << std::countr_zero(bits);
}

void Argument::require_row_alignment(int bytes) const {
  require_adjacent_elements();
  if (row_alignment() >= bytes) {
    return;
  }
  reject("has rows aligned to ", row_alignment(), " bytes (storage offset ", tensor_.storage_offset(), ", strides ",
         list(strides_, rank_), "); expected rows aligned to ", bytes);
}

TensorLayout Argument::layout() const {
  const auto rank = static_cast<size_t>(rank_);
  return {reinterpret_cast<intptr_t>(data()), element_bytes(), {sizes_, rank}, {strides_, rank}};
}

void Argument::require_vector(const Argument& on_device_of, int64_t length, std::initializer_list<DType> dtypes) const {
  require_device_of(on_device_of);
  require_shape({length});
  require_adjacent_elements();
  require_dtype(dtypes);
}

void Argument::require_writable(std::initializer_list<OptionalArgument> others) const {
  const TensorLayout output = layout();
  if (overlaps_itself(output)) {
    reject("has rows that overlap each other; expected a tensor that can be written");
  }
  for (const OptionalArgument& other : others) {
    if (other && overlap(output, other->layout())) {
      reject("overlaps ", other->name_, "; expected memory of its own");
    }
  }
}

void Argument::require_disjoint_or_same(const Argument& input) const {
  if (same_elements(layout(), input.layout()) || !overlap(layout(), input.layout())) {
    return;
  }
  reject("partly overlaps ", input.name_, "; expected the same elements or none of them");
}

Tensor new_tensor(std::string_view op, std::span<const int64_t> sizes, DType dtype, bool on_gpu, int device_index,
                  void* address) {
  const int rank = static_cast<int>(sizes.size());
  std::vector<int64_t> strides(rank, 1);
  for (int dim = rank - 1; dim > 0; --dim) {
    strides[dim - 1] = strides[dim] * std::max<int64_t>(sizes[dim], 1);
  }
  const int32_t type = dtype == DType::kF32     ? aoti_torch_dtype_float32()
                       : dtype == DType::kInt32 ? aoti_torch_dtype_int32()
                       : dtype == DType::kF16   ? aoti_torch_dtype_float16()
                                                : aoti_torch_dtype_bfloat16();
  const int32_t place = on_gpu ? aoti_torch_device_type_cuda() : aoti_torch_device_type_cpu();
  AtenTensorHandle handle = nullptr;
  // The direct calls: through the dispatcher, an allocation costs about as much as the launch.
  const AOTITorchError error =
      address ? aoti_torch_create_tensor_from_blob(address, rank, sizes.data(), strides.data(), 0, type, place,
                                                   device_index, &handle)
              : aoti_torch_empty_strided(rank, sizes.data(), strides.data(), type, place, device_index, &handle);
  if (error != AOTI_TORCH_SUCCESS) {
    refuse(op, "out of memory on ", device_name(on_gpu, device_index), " for a tensor of shape ",
           list(sizes.data(), rank));
  }
  return Tensor(handle);
}

Tensor Argument::new_empty(const int64_t* sizes, int rank, DType dtype) const {
  const int64_t bytes = std::reduce(sizes, sizes + rank, int64_t{size_of(dtype)}, std::multiplies());
  void* const address = lent_address(bytes, on_gpu_, device_index_);
  Tensor tensor = new_tensor(op_, std::span(sizes, rank), dtype, on_gpu_, device_index_, address);
  note_allocation(tensor.const_data_ptr(), bytes);
  return tensor;
}

}  // namespace vllm_rocm
