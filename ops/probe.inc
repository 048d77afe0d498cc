// A few exact query rows, split by the level from which each key block is kept.
//
// A row's bin for a level receives the weighted values of that level's blocks, and then the sum of the weights.
// Bin 0 starts with every summary, and a block takes its own out again. So the bins up to a level add up to its result.

struct ProbeTask : QueryTask {
  int64_t bin_size() const { return call.value_size + 1; }
  float* bins(int64_t query) const { return at<float>(call.out, packed.sample, head, queries.begin + query); }

  int64_t level(int64_t query, int64_t block) const {
    if (block < 0) return 0;
    const uint8_t* row = at<uint8_t>(call.block_mask, packed.sample, head, queries.begin + query);
    return std::min<int64_t>(row[block * call.block_mask.stride[3]], call.levels - 1);
  }

  // Adds the waiting rows, each as many times as its count says, to the bins for `block`.
  __attribute__((noinline)) void fold(int64_t block) {
    Row *scores = (Row*)scratch.scores, *outputs = (Row*)scratch.outputs, &maximum = *(Row*)scratch.maxima;
    Row peak = maximum, sum = {};
    // The next block follows this one in memory.
    const float* next[kChunkKeys];
    for (int64_t row = 0; row < waiting; ++row)
      next[row] = packed.row(std::min((block + 1) * call.kv_block + row, call.kv_len - 1));
    const int64_t register_tiles = ceil_div(waiting + call.value_size, kTileRows);
    Lookahead ahead = {next, 0, waiting, ceil_div(waiting, register_tiles), packed.stride * 4};
    multiply(RowList{scratch.rows}, waiting, (Row*)scratch.queries, call.head_size, scores, StoreScores{peak}, ahead);
    if (must_rescale(peak, maximum)) {
      exponentiate(&maximum, 1, peak);
      for (int64_t query = 0; query < count(); ++query) {
        const float decay = scratch.maxima[query];
        float* bin = bins(query);
        for (int64_t i = 0, end = decay == 1 ? 0 : call.levels * bin_size(); i < end; ++i) bin[i] *= decay;
      }
      maximum = peak;
    }
    exponentiate(scores, waiting, maximum);
    for (int64_t row = 0; row < waiting; ++row)
      MINDSD_EACH(i, kTileVectors) sum.part[i] += scores[row].part[i] *= scratch.counts[row];
    multiply(ColumnsOf{scratch.rows, call.head_size}, call.value_size, scores, waiting, outputs, StoreRows{}, ahead);
    outputs[call.value_size] = sum;
    for (int64_t query = 0, size = bin_size(); query < count(); ++query) {
      float* __restrict bin = bins(query) + level(query, block) * size;
      const float* __restrict source = scratch.outputs + query;
      for (int64_t d = 0; d < size; ++d) bin[d] += source[d * kTileQueries];
    }
    waiting = 0;
  }

  void enqueue(int64_t row, float times, int64_t block) {
    scratch.counts[waiting] = times;
    scratch.rows[waiting++] = packed.row(row);
    if (waiting == kChunkKeys) fold(block);
  }

  void enqueue_summaries(Range keys, float sign, int64_t block) {
    for (int64_t key = keys.begin; call.summary_size && key < keys.end; key += call.summary_size) {
      const int64_t group = key / call.summary_size, count = std::min(call.summary_size, keys.end - key);
      enqueue(call.kv_len + group, sign * count * std::exp(gain(group)), block);
    }
    if (waiting) fold(block);
  }

  template <class T>
  void run() {
    load_queries<T>();
    for (int64_t query = 0; query < count(); ++query) std::fill_n(bins(query), call.levels * bin_size(), 0.f);
    enqueue_summaries({0, packed.length}, 1, -1);
    for (int64_t block = 0, first = 0; first < packed.length; ++block, first += call.kv_block) {
      const int64_t end = std::min(first + call.kv_block, packed.length);
      for (int64_t key = first; key < end; ++key) enqueue(key, 1, block);
      enqueue_summaries({first, end}, -1, block);
    }
  }
};

static_assert(kTaskQueries * MINDSD_MAX_HEAD_SIZE >= kTileQueries * (MINDSD_MAX_HEAD_SIZE + 1));

void probe(const mindsd_attention& call, const PackedHead& packed, int64_t head, Range queries, Scratch& scratch) {
  for (int64_t first = queries.begin; first < queries.end; first += kTileQueries) {
    ProbeTask task = {{call, packed, head, {first, std::min(first + kTileQueries, queries.end)}, scratch}};
    if (call.dtype == MINDSD_FLOAT32) task.run<Float32>();
    if (call.dtype == MINDSD_FLOAT16) task.run<Float16>();
    if (call.dtype == MINDSD_BFLOAT16) task.run<BFloat16>();
  }
}
