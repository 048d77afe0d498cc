// Flash-style block-sparse attention.
//
// Scores and outputs are held transposed, with queries across the vector lanes. So the softmax needs no
// horizontal reduction, and any head size or key count works without masking. Logits are in base 2.

static_assert(kTileQueries <= kMaxTileQueries && kTaskQueries % kTileQueries == 0);

template <class T>
void pack_rows(const mindsd_attention& call, const PackedHead& packed, Range keys, const mindsd_tensor& source,
               int64_t size, float* target) {
  const int64_t stride = packed_stride(size), step = source.stride[3];
  for (int64_t key = keys.begin; key < keys.end; ++key) {
    const int64_t token = token_at(call.kv_order, packed.sample, packed.kv_head, key);
    const T* row = at<T>(source, packed.sample, packed.kv_head, token);
    for (int64_t d = 0; d < size; ++d) target[key * stride + d] = row[d * step].load();
  }
  if (!call.summary_size) return;
  for (int64_t first = keys.begin; first < keys.end; first += call.summary_size) {
    const int64_t count = std::min(call.summary_size, keys.end - first);
    float* mean = target + (call.kv_len + first / call.summary_size) * stride;
    std::fill_n(mean, size, 0.f);
    for (int64_t key = first; key < first + count; ++key)
      for (int64_t d = 0; d < size; ++d) mean[d] += target[key * stride + d];
    for (int64_t d = 0; d < size; ++d) mean[d] /= count;
  }
}

template <class T>
void pack_as(const mindsd_attention& call, const PackedHead& packed, Range keys) {
  pack_rows<T>(call, packed, keys, call.k, call.head_size, packed.keys);
  pack_rows<T>(call, packed, keys, call.v, call.value_size, packed.values);
}

// Turns scores into unnormalised weights, and returns the factor by which earlier weights shrink.
inline Row update_softmax(Row* scores, int64_t keys, Row& maximum, Row& sum) {
  Row peak = maximum, added = {}, decay;
  for (int64_t key = 0; key < keys; ++key)
    for (int i = 0; i < kTileVectors; ++i) peak.part[i] = max(scores[key].part[i], peak.part[i]);
  for (int64_t key = 0; key < keys; ++key)
    for (int i = 0; i < kTileVectors; ++i)
      added.part[i] += scores[key].part[i] = exp2_nonpositive(scores[key].part[i] - peak.part[i]);
  for (int i = 0; i < kTileVectors; ++i) {
    decay.part[i] = exp2_nonpositive(maximum.part[i] - peak.part[i]);
    sum.part[i] = sum.part[i] * decay.part[i] + added.part[i];
    maximum.part[i] = peak.part[i];
  }
  return decay;
}

// The attention of up to kTaskQueries queries of one head.
struct QueryTask {
  const mindsd_attention& call;
  const PackedHead& packed;
  int64_t head;
  Range queries;
  Scratch& scratch;

  int64_t count() const { return queries.end - queries.begin; }
  int64_t tiles() const { return ceil_div(count(), kTileQueries); }
  int64_t token(int64_t query) const { return token_at(call.q_order, packed.sample, head, queries.begin + query); }

  static float* column(float* tiles, int64_t size, int64_t query) {
    return tiles + query / kTileQueries * size * kTileQueries + query % kTileQueries;
  }

  bool keeps(int64_t key_block) const {
    const uint8_t* row = at<uint8_t>(call.block_mask, packed.sample, head, queries.begin / call.q_block);
    return row[key_block * call.block_mask.stride[3]];
  }

  template <class T>
  void load_queries() {
    const int64_t lanes = tiles() * kTileQueries;
    if (lanes > count()) std::fill_n(scratch.queries, lanes * call.head_size, 0.f);
    std::fill_n(scratch.outputs, lanes * call.value_size, 0.f);
    std::fill_n(scratch.maxima, lanes, -FLT_MAX);
    std::fill_n(scratch.sums, lanes, 0.f);
    const float scale = call.scale * M_LOG2E;
    for (int64_t query = 0; query < count(); ++query) {
      const T* row = at<T>(call.q, packed.sample, head, token(query));
      float* target = column(scratch.queries, call.head_size, query);
      for (int64_t d = 0; d < call.head_size; ++d) target[d * kTileQueries] = row[d * call.q.stride[3]].load() * scale;
    }
  }

  // Folds up to kChunkKeys packed rows into the running softmax. `bias`, if given, has one logit per row.
  __attribute__((noinline)) void absorb(int64_t first, int64_t rows, const float* bias) {
    const int64_t key_stride = packed_stride(call.head_size), value_stride = packed_stride(call.value_size);
    const Scalars keys = {packed.keys + first * key_stride, key_stride, 1};
    const Scalars values = {packed.values + first * value_stride, 1, value_stride};
    Row* scores = (Row*)scratch.scores;
    for (int64_t tile = 0; tile < tiles(); ++tile) {
      multiply(keys, rows, (Row*)scratch.queries + tile * call.head_size, call.head_size, nullptr, scores);
      for (int64_t row = 0; bias && row < rows; ++row)
        for (Vec& part : scores[row].part) part += bias[row];
      const Row decay = update_softmax(scores, rows, ((Row*)scratch.maxima)[tile], ((Row*)scratch.sums)[tile]);
      multiply(values, call.value_size, scores, rows, &decay, (Row*)scratch.outputs + tile * call.value_size);
    }
  }

  void absorb_kept_blocks() {
    const int64_t blocks = ceil_div(packed.length, call.kv_block);
    for (int64_t block = 0; block < blocks; ++block) {
      const int64_t begin = block * call.kv_block;
      while (block < blocks && keeps(block)) ++block;  // neighbours run as one, which suits small blocks
      const int64_t end = std::min(block * call.kv_block, packed.length);
      for (int64_t key = begin; key < end; key += kChunkKeys) absorb(key, std::min(kChunkKeys, end - key), nullptr);
    }
  }

  void absorb_summaries() {
    const int64_t size = call.summary_size, groups = ceil_div(packed.length, size);
    const float full_group = std::log2(float(size));
    for (int64_t first = 0; first < groups; first += kChunkKeys) {
      const int64_t rows = std::min(kChunkKeys, groups - first);
      float bias[kChunkKeys];
      bool any_skipped = false;
      for (int64_t row = 0; row < rows; ++row) {
        const int64_t key = (first + row) * size, left = packed.length - key;
        const bool skipped = !keeps(key / call.kv_block);
        bias[row] = !skipped ? -INFINITY : left >= size ? full_group : std::log2(float(left));
        any_skipped |= skipped;
      }
      if (any_skipped) absorb(call.kv_len + first, rows, bias);
    }
  }

  template <class T>
  void store_results() {
    for (int64_t query = 0; query < count(); ++query) {
      const float sum = scratch.sums[query], normaliser = sum == 0 ? 0 : 1 / sum;
      const float* source = column(scratch.outputs, call.value_size, query);
      T* row = at<T>(call.out, packed.sample, head, token(query));
      for (int64_t d = 0; d < call.value_size; ++d)
        row[d * call.out.stride[3]].store(source[d * kTileQueries] * normaliser);
      *at<float>(call.lse, packed.sample, head, token(query)) = scratch.maxima[query] * M_LN2 + std::log(sum);
    }
  }

  template <class T>
  void run() {
    load_queries<T>();
    absorb_kept_blocks();
    if (call.summary_size) absorb_summaries();
    store_results<T>();
  }
};

void pack(const mindsd_attention& call, const PackedHead& packed, Range keys) {
  if (call.dtype == MINDSD_FLOAT32) pack_as<Float32>(call, packed, keys);
  if (call.dtype == MINDSD_FLOAT16) pack_as<Float16>(call, packed, keys);
  if (call.dtype == MINDSD_BFLOAT16) pack_as<BFloat16>(call, packed, keys);
}

void attend(const mindsd_attention& call, const PackedHead& packed, int64_t head, Range queries, Scratch& scratch) {
  QueryTask task = {call, packed, head, queries, scratch};
  if (call.dtype == MINDSD_FLOAT32) task.run<Float32>();
  if (call.dtype == MINDSD_FLOAT16) task.run<Float16>();
  if (call.dtype == MINDSD_BFLOAT16) task.run<BFloat16>();
}
