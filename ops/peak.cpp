// Multiply-adds that touch no memory. Timed, they give the processor's peak.
#include "entry.h"
#include "parallel.h"

namespace mindsd {
namespace {

constexpr int64_t kTaskRounds = 1 << 16;

bool is_valid(const mindsd_peak& call) { return are_extents({call.tasks, call.threads}) && call.multiply_adds; }

void run(const mindsd_peak& call, const Kernel& kernel) {
  std::atomic<int64_t> done{0};
  parallel_for(call.thread_pool, call.threads, call.tasks, [&](int64_t, int64_t) { done += kernel.spin(kTaskRounds); });
  *call.multiply_adds = done;
}

}  // namespace
}  // namespace mindsd

int64_t mindsd_multiply_adds(const mindsd_peak* call, int64_t instruction_set) {
  return mindsd::enter(call, instruction_set, mindsd::is_valid, mindsd::run);
}
