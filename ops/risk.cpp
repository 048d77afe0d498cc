// Checks a call for the rows' risks, and shares the work among threads.
#include <memory>

#include "entry.h"
#include "parallel.h"

namespace mindsd {
namespace {

bool is_valid(const mindsd_risk& call) {
  if (!are_extents({call.batch, call.heads, call.kv_heads, call.tokens, call.q_block, call.kv_block}) ||
      !are_extents({call.stretches, call.neighbours, call.threads}))
    return false;
  for (const mindsd_tensor* tensor :
       {&call.q, &call.k, &call.lse, &call.block_mask, &call.key_blocks, &call.keys, &call.skipped,
        &call.offsets, &call.out})
    if (!tensor->data) return false;
  return within(call.size, 1, MINDSD_MAX_HEAD_SIZE) && is_dtype(call.dtype) && call.heads % call.kv_heads == 0 &&
         (call.size == 1 || call.keys.stride[3] == 1) &&
         entries_within(call.q_order, call.batch, call.heads, call.tokens, call.tokens - 1) &&
         entries_within(call.offsets, 1, 1, call.neighbours, call.tokens - 1);
}

void run(const mindsd_risk& call, const Kernel& kernel) {
  const int64_t tiles_per_block = ceil_div(std::min(call.q_block, call.tokens), kernel.tile_queries);
  const int64_t tiles = ceil_div(call.tokens, call.q_block) * tiles_per_block;
  const std::unique_ptr<Scratch[]> scratch(new Scratch[call.threads]);
  parallel_for(call.thread_pool, call.threads, call.batch * call.heads * tiles, [&](int64_t task, int64_t worker) {
    const int64_t head = task / tiles, block = task % tiles / tiles_per_block;
    const int64_t begin = block * call.q_block + task % tiles_per_block * kernel.tile_queries;
    const int64_t end = std::min({begin + kernel.tile_queries, (block + 1) * call.q_block, call.tokens});
    if (begin < end) kernel.risk(call, head / call.heads, head % call.heads, {begin, end}, scratch[worker]);
  });
}

}  // namespace
}  // namespace mindsd

int64_t mindsd_row_risks(const mindsd_risk* call, int64_t instruction_set) {
  return mindsd::enter(call, instruction_set, mindsd::is_valid, mindsd::run);
}
