// What the entry points share: checks of their arguments, and the way errors leave.
#pragma once

#include <initializer_list>
#include <new>

#include "kernel.h"

namespace mindsd {

inline bool within(int64_t value, int64_t low, int64_t high) { return low <= value && value <= high; }

inline bool is_dtype(int64_t dtype) { return within(dtype, MINDSD_FLOAT32, MINDSD_BFLOAT16); }

// The limit keeps every product of two extents within 64 bits.
inline bool are_extents(std::initializer_list<int64_t> values) {
  return std::all_of(values.begin(), values.end(), [](int64_t value) { return within(value, 1, int64_t{1} << 31); });
}

inline bool entries_within(const mindsd_tensor& tensor, int64_t batch, int64_t heads, int64_t length, int64_t high) {
  if (!tensor.data) return true;
  for (int64_t sample = 0; sample < (tensor.stride[0] ? batch : 1); ++sample)
    for (int64_t head = 0; head < (tensor.stride[1] ? heads : 1); ++head)
      for (int64_t i = 0; i < length; ++i)
        if (!within(*at<int64_t>(tensor, sample, head, i), 0, high)) return false;
  return true;
}

// The index-th kernel that this processor runs, fastest first; null past the last.
const Kernel* find_kernel(int64_t index);

template <class Call>
int64_t enter(const Call* call, int64_t instruction_set, bool (*is_valid)(const Call&),
              void (*run)(const Call&, const Kernel&)) {
  const Kernel* kernel = find_kernel(instruction_set);
  if (!call || !kernel || !is_valid(*call)) return MINDSD_BAD_ARGUMENT;
  try {
    run(*call, *kernel);
  } catch (const std::bad_alloc&) {
    return MINDSD_OUT_OF_MEMORY;
  }
  return MINDSD_OK;
}

}  // namespace mindsd
