// Groups tokens by content: halves them at the median of their principal axis, again and again.
#include <memory>

#include "buffer.h"
#include "entry.h"
#include "parallel.h"

namespace mindsd {
namespace {

constexpr int64_t kSubtreesPerThread = 4;

bool is_valid(const mindsd_grouping& call) {
  return are_extents({call.heads, call.tokens, call.group, call.threads}) && call.x.data && call.metric.data &&
         call.order && within(call.size, 1, MINDSD_MAX_HEAD_SIZE) && is_dtype(call.dtype) &&
         within(call.count, 0, call.tokens) &&
         std::all_of(call.order, call.order + call.heads * call.tokens,
                     [&](int64_t token) { return within(token, 0, call.tokens - 1); });
}

// Compares as the place does, and then as the position. Unlike floats, these have a strict order even with NaN.
uint64_t sort_key(float place, int64_t position) {
  const uint32_t bits = bit_cast<uint32_t>(place);
  return uint64_t{bits ^ (-(bits >> 31) | 0x80000000)} << 32 | uint64_t(position);
}

class Grouper {
 public:
  Grouper(const mindsd_grouping& call, const Kernel& kernel)
      : call_(call),
        kernel_(kernel),
        metrics_(allocate(call.heads * call.size * packed_stride(call.size))),
        places_(new float[call.heads * call.tokens]),
        keys_(new uint64_t[call.heads * call.tokens]),
        scratch_(new AxisScratch[call.threads]) {
    const int64_t stride = packed_stride(call.size), step = call.metric.stride[3];
    for (int64_t head = 0; head < call.heads; ++head)
      for (int64_t row = 0; row < call.size; ++row)
        for (int64_t d = 0; d < stride; ++d)
          metric(head)[row * stride + d] = d < call.size ? at<float>(call.metric, 0, head, row)[d * step] : 0;
  }

  // Level by level until every thread has work, and then depth first, which keeps a subtree in cache.
  void run() {
    std::vector<Range> nodes = {{0, call_.count}};
    for (bool last = false; !last;) {
      const int64_t count = nodes.size();
      last = call_.heads * count >= kSubtreesPerThread * call_.threads;
      parallel_for(call_.thread_pool, call_.threads, call_.heads * count, [&](int64_t task, int64_t worker) {
        halve(task / count, nodes[task % count], last, scratch_[worker]);
      });
      std::vector<Range> halves;
      for (Range node : nodes) halves.insert(halves.end(), {{node.begin, middle(node)}, {middle(node), node.end}});
      nodes.swap(halves);
    }
  }

 private:
  float* metric(int64_t head) { return metrics_.get() + head * call_.size * packed_stride(call_.size); }

  // The first half gets whole groups, so only the very last group can be short.
  int64_t middle(Range node) const {
    return std::min(node.end, node.begin + ceil_div(node.end - node.begin, 2 * call_.group) * call_.group);
  }

  void halve(int64_t head, Range node, bool recursively, AxisScratch& scratch) {
    const int64_t count = node.end - node.begin, lower = middle(node) - node.begin;
    if (lower == count) return;
    const int64_t offset = head * call_.tokens + node.begin;
    int64_t* tokens = call_.order + offset;
    float* places = places_.get() + offset;
    uint64_t* keys = keys_.get() + offset;
    kernel_.project(call_, head, metric(head), tokens, count, places, scratch);
    for (int64_t i = 0; i < count; ++i) keys[i] = sort_key(places[i], i);
    std::nth_element(keys, keys + lower, keys + count);
    // Each half keeps its order, so that rounding elsewhere cannot change which tokens are sampled next.
    const uint64_t median = keys[lower];
    for (int64_t i = 0, low = 0, high = lower; i < count; ++i) {
      const bool is_low = sort_key(places[i], i) < median;
      keys[is_low ? low : high] = tokens[i];
      low += is_low, high += !is_low;
    }
    std::copy_n(keys, count, tokens);
    if (!recursively) return;
    halve(head, {node.begin, middle(node)}, true, scratch);
    halve(head, {middle(node), node.end}, true, scratch);
  }

  const mindsd_grouping& call_;
  const Kernel& kernel_;
  Buffer metrics_;
  std::unique_ptr<float[]> places_;
  std::unique_ptr<uint64_t[]> keys_;
  std::unique_ptr<AxisScratch[]> scratch_;
};

void run(const mindsd_grouping& call, const Kernel& kernel) { Grouper(call, kernel).run(); }

}  // namespace
}  // namespace mindsd

int64_t mindsd_group_tokens(const mindsd_grouping* call, int64_t instruction_set) {
  return mindsd::enter(call, instruction_set, mindsd::is_valid, mindsd::run);
}
