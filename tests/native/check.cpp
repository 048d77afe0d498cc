// Runs random calls through every instruction set, against double precision. It needs no Python, so it can be
// built for another processor.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>
#include <vector>

#include "mindsd_ops.h"

std::mt19937 generator(0);

int64_t pick(int64_t low, int64_t high) { return low + generator() % (high - low + 1); }

std::vector<float> normal(int64_t count) {
  std::vector<float> values(count);
  std::normal_distribution<float> distribution;
  for (float& value : values) value = distribution(generator);
  return values;
}

std::vector<int64_t> shuffled(int64_t count) {
  std::vector<int64_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), generator);
  return order;
}

// The largest absolute error of one random call, in which two query heads share one key head.
double random_call(int64_t instruction_set) {
  const int64_t heads = 2, q_len = pick(1, 200), kv_len = pick(1, 300), size = pick(1, 256), value_size = pick(1, 256);
  const int64_t q_block = pick(1, 200), summary = pick(1, 40), kv_block = summary * pick(1, 5);
  const int64_t q_blocks = (q_len - 1) / q_block + 1, kv_blocks = (kv_len - 1) / kv_block + 1;
  int64_t length = pick(0, kv_len);
  auto q = normal(heads * q_len * size), k = normal(kv_len * size), v = normal(kv_len * value_size);
  auto out = normal(heads * q_len * value_size), lse = normal(heads * q_len);
  auto q_order = shuffled(q_len), kv_order = shuffled(kv_len);
  std::vector<uint8_t> mask(heads * q_blocks * kv_blocks);
  for (uint8_t& kept : mask) kept = pick(0, 1);

  mindsd_attention call = {1, heads, 1, q_len, kv_len, size, value_size, q_block, kv_block, summary * pick(0, 1)};
  call.threads = pick(1, 3);
  call.scale = 0.1;
  call.q = {q.data(), {0, q_len * size, size, 1}};
  call.k = {k.data(), {0, 0, size, 1}};
  call.v = {v.data(), {0, 0, value_size, 1}};
  call.out = {out.data(), {0, q_len * value_size, value_size, 1}};
  call.lse = {lse.data(), {0, q_len, 1}};
  call.block_mask = {mask.data(), {0, q_blocks * kv_blocks, kv_blocks, 1}};
  call.q_order = {q_order.data(), {0, 0, 1}};
  call.kv_order = {kv_order.data(), {0, 0, 1}};
  call.kv_lens = {&length, {}};
  if (mindsd_block_sparse_attention(&call, instruction_set) != MINDSD_OK) return INFINITY;

  double worst = 0;
  for (int sampled = 0; sampled < 8; ++sampled) {
    const int64_t head = pick(0, 1), position = pick(0, q_len - 1), row = head * q_len + q_order[position];
    std::vector<double> total(value_size);
    double weights = 0;
    for (int64_t first = 0, count; first < length; first += count) {
      const bool kept = mask[(head * q_blocks + position / q_block) * kv_blocks + first / kv_block];
      count = kept ? 1 : std::min(summary, length - first);
      if (!kept && !call.summary_size) continue;
      double logit = 0;
      for (int64_t key = first; key < first + count; ++key)
        for (int64_t d = 0; d < size; ++d) logit += call.scale * q[row * size + d] * k[kv_order[key] * size + d] / count;
      weights += count * std::exp(logit);
      for (int64_t key = first; key < first + count; ++key)
        for (int64_t d = 0; d < value_size; ++d) total[d] += std::exp(logit) * v[kv_order[key] * value_size + d];
    }
    for (int64_t d = 0; d < value_size; ++d) {
      const double error = std::abs(out[row * value_size + d] - (weights ? total[d] / weights : 0));
      worst = std::isnan(error) ? INFINITY : std::max(worst, error);
    }
  }
  return worst;
}

// Groups points that lie on a line, and returns the largest error of the groups' ranks, means and distances.
double random_grouping(int64_t instruction_set) {
  const int64_t tokens = pick(1, 600), size = pick(1, 256), group = pick(1, 70), groups = (tokens - 1) / group + 1;
  const auto direction = normal(size);
  const auto rank = shuffled(tokens);
  std::vector<float> x(tokens * size), metric(size * size), means(groups * size), distances(groups * group);
  for (int64_t i = 0; i < tokens * size; ++i) x[i] = direction[i % size] * rank[i / size] / tokens;
  for (int64_t d = 0; d < size; ++d) metric[d * size + d] = 1.f / size;
  auto order = shuffled(tokens);
  const mindsd_tensor points = {x.data(), {0, 0, size, 1}}, weights = {metric.data(), {0, 0, size, 1}};
  const mindsd_grouping grouping = {1, tokens, size, tokens, group, 0, pick(1, 3), nullptr, points, weights, order.data()};
  const mindsd_moments moments = {
      1, tokens, size, tokens, group, 0, pick(1, 3), nullptr, points, weights, {order.data(), {0, 0, 1}},
      means.data(), distances.data()};
  if (mindsd_group_tokens(&grouping, instruction_set) || mindsd_group_moments(&moments, instruction_set)) return INFINITY;

  double worst = 0;
  auto note = [&](double error) { worst = std::isnan(error) ? INFINITY : std::max(worst, std::abs(error)); };
  const double length = std::inner_product(direction.begin(), direction.end(), direction.begin(), 0.0) / size;
  for (int64_t first = 0; first < tokens; first += group) {
    const int64_t count = std::min(group, tokens - first);
    int64_t low = tokens, high = 0;
    for (int64_t i = first; i < first + count; ++i) low = std::min(low, rank[order[i]]), high = std::max(high, rank[order[i]]);
    note(high - low + 1 - count);
    const double middle = (low + high) / 2.0;
    for (int64_t d = 0; d < size; ++d) note(means[first / group * size + d] - direction[d] * middle / tokens);
    for (int64_t i = first; i < first + count; ++i) note(distances[i] - length * std::pow((rank[order[i]] - middle) / tokens, 2));
  }
  return worst;
}

int main() {
  for (int64_t index = 0; mindsd_instruction_set(index); ++index) {
    double worst = 0;
    for (int round = 0; round < 40; ++round) worst = std::max({worst, random_call(index), random_grouping(index)});
    std::printf("%s %g\n", mindsd_instruction_set(index), worst);
  }
}
