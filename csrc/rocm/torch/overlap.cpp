#include "torch/overlap.h"

#include <algorithm>
#include <numeric>
#include <vector>

namespace vllm_rocm {
namespace {

struct Dim {
  int64_t stride;  // In bytes.
  int64_t size;
};

// A tensor's bytes, as contiguous segments of one length.
struct Segments {
  int64_t start;
  int64_t length;
  std::span<const Dim> dims;  // By rising stride.

  int64_t end() const {
    int64_t last = start;
    for (const Dim dim : dims) {
      last += dim.stride * (dim.size - 1);
    }
    return last + length;
  }
  int64_t outer_stride() const { return dims.empty() ? 0 : dims.back().stride; }

  // One index of the outermost dimension.
  Segments at(int64_t index) const { return {start + index * outer_stride(), length, dims.first(dims.size() - 1)}; }
};

bool is_empty(const TensorLayout& tensor) { return std::ranges::count(tensor.sizes, 0) > 0; }

int64_t end_of(const TensorLayout& tensor) {
  int64_t elements = 1;
  for (size_t dim = 0; dim < tensor.sizes.size(); ++dim) {
    elements += tensor.strides[dim] * (tensor.sizes[dim] - 1);
  }
  return tensor.address + elements * tensor.element_bytes;
}

// The result refers to `dims`. A broadcast dimension adds no bytes, so it is left out.
Segments segments_of(const TensorLayout& tensor, std::vector<Dim>& dims) {
  for (size_t dim = 0; dim < tensor.sizes.size(); ++dim) {
    if (tensor.sizes[dim] > 1 && tensor.strides[dim] > 0) {
      dims.push_back({tensor.strides[dim] * tensor.element_bytes, tensor.sizes[dim]});
    }
  }
  std::ranges::sort(dims, {}, &Dim::stride);
  Segments segments{tensor.address, tensor.element_bytes, dims};
  while (!segments.dims.empty() && segments.dims.front().stride == segments.length) {
    segments.length *= segments.dims.front().size;
    segments.dims = segments.dims.subspan(1);
  }
  return segments;
}

// Whether the two keep to different parts of every `period` bytes.
bool apart_within(int64_t period, const Segments& a, const Segments& b) {
  const auto span = [&](const Segments& segments) {
    int64_t bytes = segments.length;
    for (const Dim dim : segments.dims) {
      bytes += dim.stride % period * (dim.size - 1);
    }
    return bytes;
  };
  const int64_t gap = ((b.start - a.start) % period + period) % period;
  return gap >= span(a) && gap + span(b) <= period;
}

// Settles views that interleave regularly, however many rows they have.
bool interleave(const Segments& a, const Segments& b) {
  int64_t common_period = 0;
  for (const Segments* segments : {&a, &b}) {
    for (const Dim dim : segments->dims) {
      if (apart_within(dim.stride, a, b)) {
        return true;
      }
      common_period = std::gcd(common_period, dim.stride);
    }
  }
  return common_period && apart_within(common_period, a, b);
}

bool overlap(const Segments& a, const Segments& b) {
  if (a.outer_stride() < b.outer_stride()) {
    return overlap(b, a);
  }
  if (a.end() <= b.start || b.end() <= a.start || interleave(a, b)) {
    return false;
  }
  if (a.dims.empty()) {
    return true;
  }
  // Only the indices whose bytes lie within b's range need a look.
  const Dim outer = a.dims.back();
  const int64_t first = std::max<int64_t>(0, (b.start - a.at(0).end()) / outer.stride);
  const int64_t last = std::min(outer.size - 1, (b.end() - a.start) / outer.stride);
  for (int64_t index = first; index <= last; ++index) {
    if (overlap(a.at(index), b)) {
      return true;
    }
  }
  return false;
}

bool overlaps_itself(const Segments& segments) {
  if (segments.dims.empty()) {
    return false;
  }
  const Segments first = segments.at(0);
  for (int64_t index = 1; index < segments.dims.back().size && segments.at(index).start < first.end(); ++index) {
    if (overlap(first, segments.at(index))) {
      return true;
    }
  }
  return overlaps_itself(first);
}

}  // namespace

bool overlap(const TensorLayout& a, const TensorLayout& b) {
  if (end_of(a) <= b.address || end_of(b) <= a.address || is_empty(a) || is_empty(b)) {
    return false;
  }
  std::vector<Dim> a_dims;
  std::vector<Dim> b_dims;
  return overlap(segments_of(a, a_dims), segments_of(b, b_dims));
}

bool overlaps_itself(const TensorLayout& tensor) {
  if (is_empty(tensor)) {
    return false;
  }
  for (size_t dim = 0; dim < tensor.sizes.size(); ++dim) {
    if (tensor.sizes[dim] > 1 && tensor.strides[dim] == 0) {
      return true;
    }
  }
  std::vector<Dim> dims;
  return overlaps_itself(segments_of(tensor, dims));
}

bool same_elements(const TensorLayout& a, const TensorLayout& b) {
  if (a.address != b.address || a.element_bytes != b.element_bytes || !std::ranges::equal(a.sizes, b.sizes)) {
    return false;
  }
  for (size_t dim = 0; dim < a.sizes.size(); ++dim) {
    if (a.sizes[dim] > 1 && a.strides[dim] != b.strides[dim]) {
      return false;
    }
  }
  return true;
}

}  // namespace vllm_rocm
