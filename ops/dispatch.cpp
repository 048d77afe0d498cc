// Picks the kernel for this processor.
#include "entry.h"

namespace mindsd {

const Kernel* find_kernel(int64_t index) {
  const Kernel* usable[3];
  int64_t count = 0;
#if defined(__x86_64__) && defined(MINDSD_EMULATE_TARGETS)
  usable[count++] = &kAvx512Kernel;
  usable[count++] = &kAvx2Kernel;
#elif defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl"))
    usable[count++] = &kAvx512Kernel;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) usable[count++] = &kAvx2Kernel;
#endif
  usable[count++] = &kBaselineKernel;
  return index >= 0 && index < count ? usable[index] : nullptr;
}

}  // namespace mindsd

int64_t mindsd_abi_version(void) { return MINDSD_ABI_VERSION; }

const char* mindsd_instruction_set(int64_t index) {
  const mindsd::Kernel* kernel = mindsd::find_kernel(index);
  return kernel ? kernel->name : nullptr;
}
