// Conversion between float32, in which all arithmetic is done, and the stored element types.
#pragma once

#include <cstdint>
#include <cstring>

#include "mindsd_ops.h"

namespace mindsd {

template <class To, class From>
inline To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

struct Float32 {
  float value;
  float load() const { return value; }
  void store(float x) { value = x; }
};

struct BFloat16 {
  uint16_t bits;
  float load() const { return bit_cast<float>(uint32_t{bits} << 16); }
  void store(float x) {
    const uint32_t wide = bit_cast<uint32_t>(x);
    bits = x != x ? 0x7fc0 : (wide + 0x7fff + ((wide >> 16) & 1)) >> 16;
  }
};

// Integer arithmetic, because _Float16 needs a newer compiler than many servers have.
struct Float16 {
  uint16_t bits;
  static constexpr uint32_t kRebias = (127 - 15) << 23;

  float load() const {
    const uint32_t magnitude = bits & 0x7fff;
    const uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 2 * kRebias : kRebias);
    const uint32_t subnormal = bit_cast<uint32_t>(float(int32_t(magnitude)) * 0x1p-24f);
    const uint32_t is_subnormal = -uint32_t{magnitude < 0x400};  // a mask, so that loops vectorise
    return bit_cast<float>((subnormal & is_subnormal) | (normal & ~is_subnormal) | uint32_t(bits & 0x8000) << 16);
  }

  void store(float x) {
    const uint32_t wide = bit_cast<uint32_t>(x) & 0x7fffffff;
    const float magnitude = bit_cast<float>(wide);
    // Floats next to 0.5 are as far apart as subnormal halves, so the addition does the rounding.
    const uint32_t subnormal = bit_cast<uint32_t>(magnitude + 0.5f) - bit_cast<uint32_t>(0.5f);
    const uint32_t normal = (wide - kRebias + 0xfff + ((wide >> 13) & 1)) >> 13;
    const uint32_t rounded = x != x ? 0x7e00 : magnitude >= 65520.f ? 0x7c00 : magnitude < 0x1p-14f ? subnormal : normal;
    bits = rounded | (bit_cast<uint32_t>(x) >> 16 & 0x8000);
  }
};

template <class T>
inline T* at(const mindsd_tensor& tensor, int64_t sample, int64_t head = 0, int64_t row = 0) {
  return static_cast<T*>(tensor.data) + sample * tensor.stride[0] + head * tensor.stride[1] + row * tensor.stride[2];
}

}  // namespace mindsd
