// The principal axis of a set of tokens, by power iteration on a sample of them.

constexpr int kPowerIterations = 3;

// A token's vector, filled up with zeros to whole cache lines.
struct alignas(64) Point {
  Vec part[MINDSD_MAX_HEAD_SIZE / kLanes];
};

inline float dot(const Vec* a, const Vec* b, int64_t parts) {
  Vec sum = {};
  for (int64_t i = 0; i < parts; ++i) sum += a[i] * b[i];
  return sum_lanes(sum);
}

// The sum of `count` rows, each times its weight. kWidth vectors at a time hide the multiply-add latency.
template <int kWidth = 4>
inline void combine(const Vec* rows, int64_t stride, const float* weights, int64_t count, int64_t parts, Vec* total) {
  for (; parts >= kWidth; parts -= kWidth, rows += kWidth, total += kWidth) {
    Vec even[kWidth] = {}, odd[kWidth] = {};
    for (int64_t row = 0; row < count; row += 2) {
      MINDSD_EACH(i, kWidth) even[i] += weights[row] * rows[row * stride + i];
      if (row + 1 < count) MINDSD_EACH(i, kWidth) odd[i] += weights[row + 1] * rows[(row + 1) * stride + i];
    }
    MINDSD_EACH(i, kWidth) total[i] = even[i] + odd[i];
  }
  if constexpr (kWidth > 1) combine<kWidth / 2>(rows, stride, weights, count, parts, total);
}

inline void normalise(Vec* point, int64_t parts) {
  const float length = std::sqrt(dot(point, point, parts));
  for (int64_t i = 0; length > 0 && i < parts; ++i) point[i] *= 1 / length;
}

// Centres the sample, and returns the direction whose dot product spreads the tokens most under the metric.
inline Point principal_axis(Vec* sample, int64_t count, int64_t size, int64_t parts, const float* metric) {
  Point mean, axis, pulled;
  float weights[kAxisSamples];
  std::fill_n(weights, count, 1.f / count);
  combine(sample, parts, weights, count, parts, mean.part);
  int64_t farthest = 0;
  for (int64_t row = 0; row < count; ++row) {
    Vec* point = sample + row * parts;
    for (int64_t i = 0; i < parts; ++i) point[i] -= mean.part[i];
    weights[row] = dot(point, point, parts);
    if (weights[row] > weights[farthest]) farthest = row;
  }
  for (int64_t i = 0; i < parts; ++i) pulled.part[i] = sample[farthest * parts + i];
  for (int iteration = 0;; ++iteration) {
    normalise(pulled.part, parts);
    combine((const Vec*)metric, packed_stride(size) / kLanes, (const float*)pulled.part, size, parts, axis.part);
    normalise(axis.part, parts);
    if (iteration == kPowerIterations) return axis;
    for (int64_t row = 0; row < count; ++row) weights[row] = dot(sample + row * parts, axis.part, parts);
    combine(sample, parts, weights, count, parts, pulled.part);
  }
}

template <class T>
void project_as(const mindsd_grouping& call, int64_t head, const float* metric, const int64_t* tokens, int64_t count,
                float* places, AxisScratch& scratch) {
  const int64_t width = ceil_div(call.size, 16) * 16, parts = width / kLanes, drawn = std::min(count, kAxisSamples);
  const int64_t step = call.x.stride[3];
  const T* draws[kAxisSamples];
  for (int64_t i = 0; i < drawn; ++i) {
    // An even stride would meet the same few columns of a grid, so the golden ratio shifts each draw.
    const int64_t position = count == drawn ? i : (i * count + (i * 40503 % 65536 * count >> 16)) / drawn;
    draws[i] = at<T>(call.x, 0, head, tokens[position]);
  }
  for (int64_t i = 0; i < drawn; ++i) {
    prefetch_row(draws[std::min(i + kRowsAhead, drawn - 1)], step, call.size);
    load_row(draws[i], step, call.size, scratch.sample + i * width);
    std::fill(scratch.sample + i * width + call.size, scratch.sample + (i + 1) * width, 0.f);
  }
  Vec* sample = (Vec*)scratch.sample;
  const Point axis = principal_axis(sample, drawn, call.size, parts, metric);
  Point point = {};
  for (int64_t i = 0; i < count; ++i) {
    if (count == drawn) {
      places[i] = dot(sample + i * parts, axis.part, parts);
      continue;
    }
    prefetch_row(at<T>(call.x, 0, head, tokens[std::min(i + kRowsAhead, count - 1)]), step, call.size);
    load_row(at<T>(call.x, 0, head, tokens[i]), step, call.size, (float*)point.part);
    places[i] = dot(point.part, axis.part, parts);
  }
}

void project(const mindsd_grouping& call, int64_t head, const float* metric, const int64_t* tokens, int64_t count,
             float* places, AxisScratch& scratch) {
  if (call.dtype == MINDSD_FLOAT32) project_as<Float32>(call, head, metric, tokens, count, places, scratch);
  if (call.dtype == MINDSD_FLOAT16) project_as<Float16>(call, head, metric, tokens, count, places, scratch);
  if (call.dtype == MINDSD_BFLOAT16) project_as<BFloat16>(call, head, metric, tokens, count, places, scratch);
}
