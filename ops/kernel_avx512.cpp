#include "kernel.h"

#ifdef __x86_64__
namespace mindsd {
MINDSD_BEGIN_TARGET("avx512f,avx512dq,avx512bw,avx512vl,fma")
namespace {
constexpr int kLanes = 16, kTileRows = 6, kTileVectors = 4;
#include "kernel.inc"
}  // namespace
MINDSD_END_TARGET

const Kernel kAvx512Kernel = {"avx512", pack, attend, project, moments, spin};
}  // namespace mindsd
#endif
