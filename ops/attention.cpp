// Checks an attention call, and shares the work among threads.
#include <memory>

#include "buffer.h"
#include "entry.h"
#include "parallel.h"

namespace mindsd {
namespace {

constexpr int64_t kPackKeys = 256;       // keys per packing task
constexpr int64_t kTasksPerThread = 32;  // enough that threads finish a round of heads together

bool is_valid(const mindsd_attention& call) {
  if (!are_extents({call.batch, call.heads, call.kv_heads, call.q_len, call.kv_len}) ||
      !are_extents({call.q_block, call.kv_block, call.threads}))
    return false;
  for (const mindsd_tensor* tensor : {&call.q, &call.k, &call.v, &call.out, &call.block_mask})
    if (!tensor->data) return false;
  const bool is_probe = within(call.levels, 1, 255) && call.q_block == 1 && call.out.stride[3] == 1;
  if (call.levels ? !is_probe : !call.lse.data) return false;
  return within(call.head_size, 1, MINDSD_MAX_HEAD_SIZE) && within(call.value_size, 1, MINDSD_MAX_HEAD_SIZE) &&
         is_dtype(call.dtype) && call.heads % call.kv_heads == 0 &&
         (call.summary_size == 0 || (call.summary_size > 0 && call.kv_block % call.summary_size == 0)) &&
         entries_within(call.q_order, call.batch, call.heads, call.q_len, call.q_len - 1) &&
         entries_within(call.kv_order, call.batch, call.kv_heads, call.kv_len, call.kv_len - 1) &&
         entries_within(call.kv_lens, call.batch, 1, 1, call.kv_len);
}

// Packs only a few key/value heads at a time, so that the float32 copies stay small and in cache.
void run(const mindsd_attention& call, const Kernel& kernel) {
  const int64_t group = call.heads / call.kv_heads, all_heads = call.batch * call.kv_heads;
  const int64_t q_block = call.levels ? kernel.tile_queries : call.q_block;
  const int64_t slices_per_block = ceil_div(std::min(q_block, call.q_len), kTaskQueries);
  const int64_t slices = ceil_div(call.q_len, q_block) * slices_per_block;
  // The few rows of a probe or a check meet every key, so their tasks are about equally long.
  const bool is_even = call.levels || (q_block >= call.q_len && 8 * call.q_len <= call.kv_len);
  const int64_t tasks_wanted = (is_even ? 1 : kTasksPerThread) * call.threads;
  const int64_t round_heads = std::min(all_heads, ceil_div(tasks_wanted, group * slices));
  const auto work = call.levels ? kernel.probe : kernel.attend;
  const int64_t pack_keys = call.summary_size ? ceil_div(kPackKeys, call.summary_size) * call.summary_size : kPackKeys;
  const int64_t packs = ceil_div(call.kv_len, pack_keys);

  const int64_t rows = call.kv_len + (call.summary_size ? ceil_div(call.kv_len, call.summary_size) : 0);
  const int64_t stride = packed_stride(call.head_size + call.value_size), head_floats = rows * stride;
  if (round_heads > INT64_MAX / 8 / head_floats) throw std::bad_alloc();
  const Buffer storage = allocate(round_heads * head_floats);
  const std::unique_ptr<Scratch[]> scratch(new Scratch[call.threads]);

  for (int64_t first = 0; first < all_heads; first += round_heads) {
    const int64_t count = std::min(round_heads, all_heads - first);
    auto packed_head = [&](int64_t slot) {
      const int64_t sample = (first + slot) / call.kv_heads;
      const int64_t length = call.kv_lens.data ? *at<int64_t>(call.kv_lens, sample) : call.kv_len;
      float* data = storage.get() + slot * head_floats;
      return PackedHead{sample, (first + slot) % call.kv_heads, length, data, stride};
    };
    parallel_for(call.thread_pool, call.threads, count * packs, [&](int64_t task, int64_t) {
      const PackedHead packed = packed_head(task / packs);
      const int64_t begin = task % packs * pack_keys;
      kernel.pack(call, packed, {begin, std::min(begin + pack_keys, packed.length)});
    });
    parallel_for(call.thread_pool, call.threads, count * group * slices, [&](int64_t task, int64_t worker) {
      const PackedHead packed = packed_head(task / slices / group);
      // Protected queries come last and cost the most, so they start first.
      const int64_t slice = slices - 1 - task % slices, block = slice / slices_per_block;
      const int64_t begin = block * q_block + slice % slices_per_block * kTaskQueries;
      const int64_t end = std::min({begin + kTaskQueries, (block + 1) * q_block, call.q_len});
      if (begin < end) work(call, packed, packed.kv_head * group + task / slices % group, {begin, end}, scratch[worker]);
    });
  }
}

}  // namespace
}  // namespace mindsd

int64_t mindsd_block_sparse_attention(const mindsd_attention* call, int64_t instruction_set) {
  return mindsd::enter(call, instruction_set, mindsd::is_valid, mindsd::run);
}
