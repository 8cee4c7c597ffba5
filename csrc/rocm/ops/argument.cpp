#include "ops/argument.h"

#include <cctype>
#include <vector>

namespace vllm_rocm {
namespace {

ScalarType scalar_type_of(DType dtype) {
  constexpr ScalarType kTypes[] = {ScalarType::Half, ScalarType::BFloat16, ScalarType::Float, ScalarType::Float8_e4m3fn,
                                   ScalarType::Float8_e4m3fnuz};
  return kTypes[static_cast<int>(dtype)];
}

std::string list(const int64_t* values, int count) {
  std::string out;
  for (int i = 0; i < count; ++i) out += text(i ? ", " : "", values[i]);
  return "[" + out + "]";
}

}  // namespace

std::string torch_name_of(ScalarType type) {
  constexpr std::pair<ScalarType, const char*> kBySize[] = {
      {ScalarType::Half, "float16"}, {ScalarType::Float, "float32"}, {ScalarType::Double, "float64"},
      {ScalarType::Byte, "uint8"},   {ScalarType::Char, "int8"},     {ScalarType::Short, "int16"},
      {ScalarType::Int, "int32"},    {ScalarType::Long, "int64"}};
  for (const auto& [known, name] : kBySize) {
    if (known == type) return name;
  }
  std::string name = torch::headeronly::toString(type);
  for (char& letter : name) letter = static_cast<char>(std::tolower(letter));
  return name;
}

Argument::Argument(std::string_view op, const char* name, const Tensor& tensor)
    : op_(op), name_(name), tensor_(tensor) {
  if (!tensor.defined()) reject("is None; it takes a tensor");
  const auto sizes = tensor.sizes();
  rank_ = static_cast<int>(sizes.size());
  sizes_ = sizes.data();
  strides_ = tensor.strides().data();
  for (const int64_t size : sizes) numel_ *= size;
  scalar_type_ = tensor.scalar_type();
  on_gpu_ = tensor.is_cuda();
  device_index_ = on_gpu_ ? tensor.get_device_index() : 0;
  if (!on_gpu_ && !tensor.is_cpu()) reject("is on neither a GPU nor the CPU");
}

std::string Argument::shape() const { return list(sizes_, rank_); }
std::string Argument::device() const { return on_gpu_ ? text("cuda:", device_index_) : "cpu"; }

DType Argument::dtype_among(std::initializer_list<DType> allowed) const {
  for (const DType dtype : allowed) {
    if (scalar_type_of(dtype) == scalar_type_) return dtype;
  }
  std::string names;
  for (const DType dtype : allowed) names += text(names.empty() ? "" : " or ", torch_name_of(dtype));
  reject("has dtype ", torch_name_of(scalar_type_), "; it takes ", names);
}

void Argument::require_dtype_of(const Argument& other) const {
  if (scalar_type_ == other.scalar_type_) return;
  reject("has dtype ", torch_name_of(scalar_type_), "; it takes that of ", other.name_, ", ",
         torch_name_of(other.scalar_type_));
}

void Argument::require_device_of(const Argument& other) const {
  if (on_gpu_ == other.on_gpu_ && device_index_ == other.device_index_) return;
  reject("is on device ", device(), "; it takes that of ", other.name_, ", ", other.device());
}

void Argument::require_shape_of(const Argument& other) const {
  if (std::equal(sizes_, sizes_ + rank_, other.sizes_, other.sizes_ + other.rank_)) return;
  reject("has shape ", shape(), "; it takes that of ", other.name_, ", ", other.shape());
}

void Argument::require_rank(int least, int most) const {
  if (rank_ >= least && rank_ <= most) return;
  reject("has shape ", shape(), "; it takes rank ", least, least == most ? "" : text(" to ", most));
}

void Argument::require_adjacent_elements() const {
  if (numel_ == 0 || size(-1) == 1 || stride(-1) == 1) return;
  reject("has strides ", list(strides_, rank_), "; it takes a last stride of 1");
}

const float* Argument::device_scalar(const Argument& other) const {
  require_device_of(other);
  dtype_among({DType::kF32});
  if (numel_ != 1) reject("has shape ", shape(), "; it takes one element");
  return data<float>();
}

int Argument::row_alignment() const {
  if (numel_ == 0) return 16;
  uint64_t bits = reinterpret_cast<uintptr_t>(data()) | 16;
  for (int dim = 0; dim < rank_ - 1; ++dim) {
    if (sizes_[dim] > 1) bits |= strides_[dim] * element_bytes();
  }
  return 1 << std::countr_zero(bits);
}

void Argument::require_row_alignment(int bytes) const {
  require_adjacent_elements();
  if (row_alignment() >= bytes) return;
  reject("has rows aligned to ", row_alignment(), " bytes (storage offset ", tensor_.storage_offset(), ", strides ",
         list(strides_, rank_), "); it takes rows aligned to ", bytes);
}

Tensor Argument::new_empty(const int64_t* sizes, int rank, DType dtype) const {
  std::vector<int64_t> strides(rank, 1);
  for (int dim = rank - 1; dim > 0; --dim) strides[dim - 1] = strides[dim] * std::max<int64_t>(sizes[dim], 1);
  const int32_t type = dtype == DType::kF32   ? aoti_torch_dtype_float32()
                       : dtype == DType::kF16 ? aoti_torch_dtype_float16()
                                              : aoti_torch_dtype_bfloat16();
  AtenTensorHandle handle = nullptr;
  // The direct call: through the dispatcher, an allocation costs about as much as the launch.
  if (aoti_torch_empty_strided(rank, sizes, strides.data(), type,
                               on_gpu_ ? aoti_torch_device_type_cuda() : aoti_torch_device_type_cpu(), device_index_,
                               &handle) != AOTI_TORCH_SUCCESS) {
    refuse(op_, "out of memory on ", device(), " for a tensor of shape ", list(sizes, rank));
  }
  return Tensor(handle);
}

}  // namespace vllm_rocm
