// How much each query row may have lost: the squared weights of a few keys that it skipped. Logits are in base 2.

inline Vec squared_weight(Vec logit, Vec lse) {
  const float bound = 60 * M_LOG2E;  // Lower ones would be subnormal, which is slow.
  return exp2(-max(-max(2.f * (logit - lse), Vec{} - bound), Vec{} - bound));
}

template <class T>
void risk_as(const mindsd_risk& call, int64_t sample, int64_t head, Range queries, Scratch& scratch) {
  const int64_t kv_head = head / (call.heads / call.kv_heads), count = queries.end - queries.begin, size = call.size;
  const int64_t parts = ceil_div(size, kLanes), block = queries.begin / call.q_block;
  const int64_t key_blocks = ceil_div(call.tokens, call.kv_block);
  const float scale = call.scale * M_LOG2E;
  auto token = [&](int64_t query) { return token_at(call.q_order, sample, head, queries.begin + query); };
  const uint8_t* kept = at<uint8_t>(call.block_mask, sample, head, block);
  const uint8_t* skipped = at<uint8_t>(call.skipped, sample, head, block);
  auto block_of = [&](int64_t token) { return *at<int64_t>(call.key_blocks, sample, kv_head, token); };

  // Each query both as a row and as a column.
  float *rows = scratch.outputs, *columns = scratch.queries;
  Row *scores = (Row*)scratch.scores, lse = {}, risks = {};
  std::fill_n(rows, count * parts * kLanes, 0.f);
  if (count < kTileQueries) std::fill_n(columns, kTileQueries * size, 0.f);
  for (int64_t query = 0; query < count; ++query) {
    prefetch_row(at<T>(call.q, sample, head, token(std::min(query + kRowsAhead, count - 1))), call.q.stride[3], size);
    float* row = rows + query * parts * kLanes;
    load_row(at<T>(call.q, sample, head, token(query)), call.q.stride[3], size, row);
    for (int64_t d = 0; d < size; ++d) columns[d * kTileQueries + query] = row[d] *= scale;
    ((float*)&lse)[query] = *at<float>(call.lse, sample, head, token(query)) * float(M_LOG2E);
  }

  for (int64_t next = 0; next < call.stretches;) {
    int64_t waiting = 0;
    for (; next < call.stretches && waiting < kChunkKeys; ++next) {
      scratch.rows[waiting] = at<float>(call.keys, sample, kv_head, next);
      waiting += skipped[next * call.skipped.stride[3]] != 0;
    }
    multiply(RowList{scratch.rows}, waiting, (Row*)columns, size, scores, StoreRows{});
    for (int64_t key = 0; key < waiting; ++key)
      MINDSD_EACH(i, kTileVectors) risks.part[i] += squared_weight(scores[key].part[i], lse.part[i]);
  }

  Point key = {};
  for (int64_t neighbour = 0; neighbour < call.neighbours; ++neighbour) {
    const int64_t offset = *at<int64_t>(call.offsets, 0, 0, neighbour);
    Row logits = {}, is_skipped = {};
    for (int64_t query = 0; query < count; ++query) {
      const int64_t theirs = token(query) + offset - (token(query) + offset < call.tokens ? 0 : call.tokens);
      const int64_t their_block = block_of(theirs);
      if (their_block < 0 || their_block >= key_blocks || kept[their_block * call.block_mask.stride[3]]) continue;
      load_row(at<T>(call.k, sample, kv_head, theirs), call.k.stride[3], size, (float*)key.part);
      ((float*)&logits)[query] = dot((Vec*)rows + query * parts, key.part, parts);
      ((float*)&is_skipped)[query] = 1;
    }
    MINDSD_EACH(i, kTileVectors) risks.part[i] += is_skipped.part[i] * squared_weight(logits.part[i], lse.part[i]);
  }
  for (int64_t query = 0; query < count; ++query)
    *at<float>(call.out, sample, head, token(query)) = block_of(token(query)) < 0 ? -1 : ((float*)&risks)[query];
}

void risk(const mindsd_risk& call, int64_t sample, int64_t head, Range queries, Scratch& scratch) {
  if (call.dtype == MINDSD_FLOAT32) risk_as<Float32>(call, sample, head, queries, scratch);
  if (call.dtype == MINDSD_FLOAT16) risk_as<Float16>(call, sample, head, queries, scratch);
  if (call.dtype == MINDSD_BFLOAT16) risk_as<BFloat16>(call, sample, head, queries, scratch);
}
