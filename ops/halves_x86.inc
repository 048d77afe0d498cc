// Float16 rows through the F16C instructions, which every processor with AVX2 has.
#ifndef MINDSD_EMULATE_TARGETS

inline void load_row(const Float16* row, int64_t step, int64_t size, float* target) {
  int64_t d = 0;
  for (; step == 1 && d + 8 <= size; d += 8)
    _mm256_storeu_ps(target + d, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)(row + d))));
  for (; d < size; ++d) target[d] = row[d * step].load();
}

inline void store_row(const float* source, int64_t size, Float16* row, int64_t step) {
  int64_t d = 0;
  for (; step == 1 && d + 8 <= size; d += 8)
    _mm_storeu_si128((__m128i*)(row + d), _mm256_cvtps_ph(_mm256_loadu_ps(source + d), _MM_FROUND_TO_NEAREST_INT));
  for (; d < size; ++d) row[d * step].store(source[d]);
}

#endif
