// The mean of each group of ordered tokens, and each token's squared distance from it.

// The metric as the right side of a product: for each kTileQueries of its columns, one Row per row.
inline void pack_metric(const mindsd_moments& call, int64_t head, Row* panels) {
  const int64_t size = call.size;
  std::fill_n((float*)panels, ceil_div(size, kTileQueries) * size * kTileQueries, 0.f);
  for (int64_t row = 0; row < size; ++row)
    for (int64_t first = 0; first < size; first += kTileQueries)
      load_row(at<Float32>(call.metric, 0, head, row) + first * call.metric.stride[3], call.metric.stride[3],
               std::min<int64_t>(kTileQueries, size - first), (float*)(panels + first / kTileQueries * size + row));
}

// Rows are filled up with zeros to whole panels.
inline void square_lengths(const mindsd_moments& call, const float* const* rows, int64_t count, const Row* panels,
                           float* squares) {
  Vec sums[kMomentRows] = {};
  for (int64_t panel = 0; panel * kTileQueries < call.size; ++panel) {
    Row weighted[kMomentRows];
    if (panels) multiply(RowList{rows}, count, panels + panel * call.size, call.size, weighted, StoreRows{});
    for (int64_t row = 0; row < count; ++row) {
      const Row& own = ((const Row*)rows[row])[panel];
      MINDSD_EACH(i, kTileVectors) sums[row] += own.part[i] * (panels ? weighted[row] : own).part[i];
    }
  }
  for (int64_t row = 0; row < count; ++row) squares[row] = sum_lanes(sums[row]);
}

template <class T>
void moments_as(const mindsd_moments& call, int64_t head, Range groups, MomentScratch& scratch) {
  const int64_t size = call.size, width = ceil_div(size, kTileQueries) * kTileQueries, step = call.x.stride[3];
  const int64_t all_groups = ceil_div(call.tokens, call.group);
  Row* panels = call.metric.data ? (Row*)scratch.panels : nullptr;
  if (panels) pack_metric(call, head, panels);
  float* rows[kMomentRows];
  for (int64_t row = 0; row < kMomentRows; ++row) std::fill_n(rows[row] = scratch.rows + row * width, width, 0.f);
  auto token = [&](int64_t position) { return at<T>(call.x, 0, head, token_at(call.order, 0, head, position)); };

  for (int64_t group = groups.begin; group < groups.end; ++group) {
    const int64_t begin = group * call.group, end = std::min(begin + call.group, call.count);
    float* __restrict mean = call.means + (head * all_groups + group) * size;
    float* distances = call.distances + head * all_groups * call.group;
    std::fill_n(mean, size, 0.f);
    std::fill_n(distances + begin, call.group, 0.f);
    for (int64_t position = begin; position < end; ++position) {
      prefetch_row(token(std::min(position + kRowsAhead, call.count - 1)), step, size);
      float* row = rows[(position - begin) % kMomentRows];
      load_row(token(position), step, size, row);
      for (int64_t d = 0; d < size; ++d) mean[d] += row[d];
    }
    for (int64_t d = 0; begin < end && d < size; ++d) mean[d] /= end - begin;
    for (int64_t first = begin; first < end; first += kMomentRows) {
      const int64_t count = std::min(kMomentRows, end - first);
      for (int64_t row = 0; row < count; ++row) {
        if (end - begin > kMomentRows) load_row(token(first + row), step, size, rows[row]);
        for (int64_t d = 0; d < size; ++d) rows[row][d] -= mean[d];
      }
      square_lengths(call, rows, count, panels, distances + first);
    }
  }
}

void moments(const mindsd_moments& call, int64_t head, Range groups, MomentScratch& scratch) {
  if (call.dtype == MINDSD_FLOAT32) moments_as<Float32>(call, head, groups, scratch);
  if (call.dtype == MINDSD_FLOAT16) moments_as<Float16>(call, head, groups, scratch);
  if (call.dtype == MINDSD_BFLOAT16) moments_as<BFloat16>(call, head, groups, scratch);
}
