// A dynamically scheduled parallel loop.
#pragma once

#include <algorithm>
#include <atomic>
#include <exception>
#include <thread>
#include <vector>

#include "mindsd_ops.h"

namespace mindsd {

// Calls body(task, worker) for every task, with worker < threads. `body` must not throw.
template <class Body>
void parallel_for(mindsd_thread_pool pool, int64_t threads, int64_t tasks, Body body) {
  std::atomic<int64_t> next_task{0}, next_worker{0};
  auto drain = [&] {
    const int64_t worker = next_worker++;
    for (int64_t task; worker < threads && (task = next_task++) < tasks;) body(task, worker);
  };
  if (threads == 1 || tasks <= 1) return drain();
  if (pool) return pool([](void* context) { (*static_cast<decltype(drain)*>(context))(); }, &drain, threads, 0);

  std::vector<std::thread> helpers;
  try {
    for (int64_t i = 1; i < std::min(threads, tasks); ++i) helpers.emplace_back(drain);
  } catch (const std::exception&) {
    // The threads that did start share all the tasks.
  }
  drain();
  for (std::thread& helper : helpers) helper.join();
}

}  // namespace mindsd
