// A tensor argument, and checks whose messages name the op, the argument, what it got and what is expected.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <cmath>
#include <optional>
#include <span>

#include "platform/kernel_list.h"
#include "torch/overlap.h"

namespace vllm_rocm {

using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;

template <class... Values>
[[noreturn]] void refuse(std::string_view op, const Values&... message) {
  throw std::runtime_error(concat(op, ": ", message...));
}

inline void refuse_if(std::string_view op, const UnsupportedReason& reason) {
  if (reason) {
    refuse(op, *reason);
  }
}

inline void require_epsilon(std::string_view op, double epsilon) {
  if (!(epsilon >= 0.0 && std::isfinite(epsilon))) {
    refuse(op, "epsilon is ", epsilon, "; expected a finite number that is not negative");
  }
}

// A contiguous tensor at `address`, or in new memory if that is null.
Tensor new_tensor(std::string_view op, std::span<const int64_t> sizes, DType dtype, bool on_gpu, int device_index,
                  void* address);

// Reads a tensor's metadata once. The tensor must outlive it.
class Argument {
 public:
  Argument(std::string_view op, const char* name, const Tensor& tensor);

  std::string_view op() const { return op_; }
  const char* name() const { return name_; }
  int rank() const { return rank_; }
  int64_t size(int dim) const { return sizes_[dim < 0 ? dim + rank_ : dim]; }
  int64_t stride(int dim) const { return strides_[dim < 0 ? dim + rank_ : dim]; }
  int64_t stride_bytes(int dim) const { return stride(dim) * element_bytes(); }
  const int64_t* sizes() const { return sizes_; }
  int64_t numel() const { return numel_; }
  DType dtype() const { return dtype_; }
  int element_bytes() const { return static_cast<int>(tensor_.element_size()); }
  bool is_contiguous() const { return tensor_.is_contiguous(); }
  bool on_gpu() const { return on_gpu_; }
  int device_index() const { return device_index_; }
  std::string shape() const;
  std::string device() const;

  // The largest power of two up to 16 that every row's address is a multiple of.
  int row_alignment() const;

  template <class T = char>
  const T* data() const {
    return static_cast<const T*>(tensor_.const_data_ptr());
  }
  template <class T = char>
  T* mutable_data() const {
    return static_cast<T*>(tensor_.mutable_data_ptr());
  }

  template <class... Values>
  [[noreturn]] void reject(const Values&... message) const {
    refuse(op_, name_, " ", message...);
  }

  void require_dtype(std::initializer_list<DType> allowed) const;
  void require_dtype_of(const Argument& other) const;
  void require_device_of(const Argument& other) const;
  void require_shape_of(const Argument& other) const;
  void require_shape(std::initializer_list<int64_t> sizes) const;
  void require_rank(int min_rank, int max_rank) const;
  void require_adjacent_elements() const;
  void require_contiguous() const;
  void require_row_alignment(int bytes) const;
  void require_vector(const Argument& on_device_of, int64_t length, std::initializer_list<DType> dtypes) const;

  // For an output. Each element must have memory of its own, which none of `others` shares. Absent ones are skipped.
  void require_writable(std::initializer_list<std::optional<Argument>> others) const;

  // For the output of an elementwise op, which may be `input` itself.
  void require_disjoint_or_same(const Argument& input) const;

  // The tensor must be one float on the device of `other`.
  const float* device_scalar(const Argument& other) const;

  // A new contiguous tensor on this one's device.
  Tensor new_empty(const int64_t* sizes, int rank, DType dtype) const;
  Tensor new_floats(int64_t count) const { return new_empty(&count, 1, DType::kF32); }

 private:
  TensorLayout layout() const;

  std::string_view op_;
  const char* name_;
  const Tensor& tensor_;
  int rank_;
  const int64_t* sizes_;
  const int64_t* strides_;
  int64_t numel_ = 1;
  DType dtype_;
  bool on_gpu_;
  int device_index_;
};

using OptionalArgument = std::optional<Argument>;

inline OptionalArgument optional_argument(std::string_view op, const char* name, const OptionalTensor& tensor) {
  return tensor ? OptionalArgument(Argument(op, name, *tensor)) : std::nullopt;
}

inline void require_both_or_neither(const OptionalArgument& first, const OptionalArgument& second) {
  if (first.has_value() != second.has_value()) {
    (first ? first : second)->reject("came alone; expected both of its pair, or neither");
  }
}

}  // namespace vllm_rocm
