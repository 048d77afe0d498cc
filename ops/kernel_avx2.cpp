#include "kernel.h"

#ifdef __x86_64__
namespace mindsd {
MINDSD_BEGIN_TARGET("avx2,fma")
namespace {
constexpr int kLanes = 8, kTileRows = 6, kTileVectors = 2;
#include "kernel.inc"
}  // namespace
MINDSD_END_TARGET

const Kernel kAvx2Kernel = {"avx2", pack, attend, project, moments, spin};
}  // namespace mindsd
#endif
