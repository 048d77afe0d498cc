// Working memory, aligned to a cache line at least.
#pragma once

#include <cstdlib>
#include <memory>
#include <new>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace mindsd {

using Buffer = std::unique_ptr<float[], void (*)(void*)>;

// Large buffers ask for huge pages: those are quicker to map, and jumping among blocks then misses no TLB entry.
inline Buffer allocate(size_t floats) {
  constexpr size_t kHugePage = size_t{2} << 20;
  const size_t bytes = floats * sizeof(float), alignment = bytes >= kHugePage ? kHugePage : 64;
  void* data;
  if (posix_memalign(&data, alignment, bytes)) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  if (alignment == kHugePage) madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
  return Buffer(static_cast<float*>(data), std::free);
}

}  // namespace mindsd
