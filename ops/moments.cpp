// Checks a call for group moments, and shares the work among threads.
#include <memory>

#include "entry.h"
#include "parallel.h"

namespace mindsd {
namespace {

constexpr int64_t kTaskTokens = 1024;

bool is_valid(const mindsd_moments& call) {
  return are_extents({call.heads, call.tokens, call.group, call.threads}) && call.x.data && call.means &&
         call.distances && within(call.size, 1, MINDSD_MAX_HEAD_SIZE) && is_dtype(call.dtype) &&
         within(call.count, 0, call.tokens) && entries_within(call.order, 1, call.heads, call.tokens, call.tokens - 1);
}

void run(const mindsd_moments& call, const Kernel& kernel) {
  const int64_t groups = ceil_div(call.tokens, call.group), per_task = ceil_div(kTaskTokens, call.group);
  const int64_t tasks = ceil_div(groups, per_task);
  const std::unique_ptr<MomentScratch[]> scratch(new MomentScratch[call.threads]);
  parallel_for(call.thread_pool, call.threads, call.heads * tasks, [&](int64_t task, int64_t worker) {
    const int64_t first = task % tasks * per_task;
    kernel.moments(call, task / tasks, {first, std::min(first + per_task, groups)}, scratch[worker]);
  });
}

}  // namespace
}  // namespace mindsd

int64_t mindsd_group_moments(const mindsd_moments* call, int64_t instruction_set) {
  return mindsd::enter(call, instruction_set, mindsd::is_valid, mindsd::run);
}
