// As many independent multiply-adds as a register tile has, `rounds` times. Returns their number.
int64_t spin(int64_t rounds) {
  constexpr int kChains = kTileRows * kTileVectors;
  // Volatile, so that the compiler can neither work the result out nor leave it out.
  volatile float input = 0, output;
  const Vec factor = Vec{} + input;
  Vec sums[kChains];
  MINDSD_EACH(i, kChains) sums[i] = Vec{} + input;
  for (int64_t round = 0; round < rounds; ++round) MINDSD_EACH(i, kChains) sums[i] += sums[i] * factor;
  MINDSD_EACH(i, kChains) output = sum_lanes(sums[i]);
  (void)output;
  return rounds * kChains * kLanes;
}
