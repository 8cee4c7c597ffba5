// A tensor argument, and checks whose messages name the op, the argument, what it got and what it takes.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <optional>

#include "plan/geometry.h"
#include "platform/dtype.h"

namespace vllm_rocm {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;

template <class... Parts>
[[noreturn]] void refuse(std::string_view op, const Parts&... parts) {
  throw std::runtime_error(text(op, ": ", parts...));
}

// Reads a tensor's metadata once. The tensor must outlive it.
class Argument {
 public:
  Argument(std::string_view op, const char* name, const Tensor& tensor);

  std::string_view op() const { return op_; }
  const char* name() const { return name_; }
  int rank() const { return rank_; }
  int64_t size(int dim) const { return sizes_[dim < 0 ? dim + rank_ : dim]; }
  int64_t stride(int dim) const { return strides_[dim < 0 ? dim + rank_ : dim]; }
  const int64_t* sizes() const { return sizes_; }
  int64_t numel() const { return numel_; }
  ScalarType scalar_type() const { return scalar_type_; }
  int element_bytes() const { return static_cast<int>(tensor_.element_size()); }
  bool on_gpu() const { return on_gpu_; }
  int device_index() const { return device_index_; }
  std::string shape() const;
  std::string device() const;

  template <class T = char>
  const T* data() const {
    return static_cast<const T*>(tensor_.const_data_ptr());
  }
  template <class T = char>
  T* mutable_data() const {
    return static_cast<T*>(tensor_.mutable_data_ptr());
  }

  template <class... Parts>
  [[noreturn]] void reject(const Parts&... parts) const {
    refuse(op_, name_, " ", parts...);
  }

  // The dtype, which must be one of these.
  DType dtype_among(std::initializer_list<DType> allowed) const;
  void require_dtype_of(const Argument& other) const;
  void require_device_of(const Argument& other) const;
  void require_shape_of(const Argument& other) const;
  void require_rank(int least, int most) const;
  void require_adjacent_elements() const;

  // The tensor must be one float on the device of `other`.
  const float* device_scalar(const Argument& other) const;

  // The largest power of two up to 16 that every row's address is a multiple of.
  int row_alignment() const;
  void require_row_alignment(int bytes) const;

  // A new contiguous tensor on this one's device.
  Tensor new_empty(const int64_t* sizes, int rank, DType dtype) const;
  Tensor new_floats(int64_t count) const { return new_empty(&count, 1, DType::kF32); }

 private:
  std::string_view op_;
  const char* name_;
  const Tensor& tensor_;
  int rank_;
  const int64_t* sizes_;
  const int64_t* strides_;
  int64_t numel_ = 1;
  ScalarType scalar_type_;
  bool on_gpu_;
  int device_index_;
};

std::string torch_name_of(ScalarType type);

}  // namespace vllm_rocm
