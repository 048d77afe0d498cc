// Vector arithmetic.

typedef float Vec __attribute__((vector_size(kLanes * 4), may_alias));
typedef uint32_t Bits __attribute__((vector_size(kLanes * 4)));

constexpr int kTileQueries = kLanes * kTileVectors;

// One value for each query of a tile.
struct __attribute__((may_alias)) Row {
  Vec part[kTileVectors];
};

#define MINDSD_INLINE inline __attribute__((always_inline))
// A loop that must be unrolled, so that its vectors stay in registers.
#define MINDSD_EACH(i, count) _Pragma("GCC unroll 32") for (int i = 0; i < count; ++i)

inline Vec max(Vec a, Vec b) { return a > b ? a : b; }

template <int kWidth = kLanes, class V>
inline float sum_lanes(V whole) {
  if constexpr (kWidth == 4) {
    return (whole[0] + whole[2]) + (whole[1] + whole[3]);
  } else {
    typedef float Half __attribute__((vector_size(kWidth * 2)));
    Half halves[2];
    __builtin_memcpy(halves, &whole, sizeof whole);
    return sum_lanes<kWidth / 2>(halves[0] + halves[1]);
  }
}

// Reading tokens through an order jumps about in memory, which the processor cannot foresee.
constexpr int64_t kRowsAhead = 4;

template <class T>
inline void prefetch_row(const T* row, int64_t step, int64_t size) {
  for (int64_t d = 0; step == 1 && d < size; d += 64 / sizeof(T)) __builtin_prefetch(row + d);
}

template <class T>
inline void load_row(const T* __restrict row, int64_t step, int64_t size, float* __restrict target) {
  for (int64_t d = 0; d < size; ++d) target[d] = row[d * step].load();
}

template <class T>
inline void store_row(const float* __restrict source, int64_t size, T* __restrict row, int64_t step) {
  for (int64_t d = 0; d < size; ++d) row[d * step].store(source[d]);
}

// 2^x for x below 127, within 2e-7 relative. NaN stays NaN. Tiny results become 0, since subnormals are slow.
inline Vec exp2(Vec x) {
#if defined(MINDSD_AVX512) && !defined(MINDSD_EMULATE_TARGETS)
  const Vec f = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);  // x - floor(x)
  const Vec fraction =
      1.f + f * (0.69315131f + f * (0.24016445f + f * (0.05579991f + f * (0.00901703f + f * 0.00186713f))));
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, Vec{} - 100.f, _CMP_NLT_UQ), fraction, x);
#else
  const float rounder = 0x1.8p23f + 127;  // leaves round(x), biased, in the low bits
  const Vec shifted = x + rounder;
  const Vec f = x - (shifted - rounder);
  const Vec fraction =
      1.f + f * (0.69314700f + f * (0.24022242f + f * (0.05550734f + f * (0.00967151f + f * 0.00132647f))));
  const Vec power = fraction * (Vec)((Bits)shifted << 23);
  return x < -100.f ? Vec{} : power;
#endif
}

// The left side of a product, whose elements are broadcast one at a time: a list of rows, or the transpose of one.
struct RowList {
  const float* const* rows;
  float at(int64_t row, int64_t step) const { return rows[row][step]; }
  void skip(int count) { rows += count; }
};

struct ColumnsOf {
  const float* const* rows;
  int64_t first;
  float at(int64_t row, int64_t step) const { return (rows[step] + first)[row]; }
  void skip(int count) { first += count; }
};

// A lookahead gives each register tile a function to call at every step of its product.
struct NoLookahead {
  auto for_tile(int64_t) {
    return [] {};
  }
};

// Passes the product of kRows rows of `a` with `b` to `finish`, straight from registers.
template <int kRows, class Matrix, class Finish, class Prefetch>
MINDSD_INLINE void multiply_tile(Matrix a, const Row* b, int64_t depth, Row* c, Finish& finish, Prefetch prefetch) {
  Row sum[kRows] = {};
#pragma GCC unroll 2
  for (int64_t step = 0; step < depth; ++step) {
    prefetch();
    MINDSD_EACH(row, kRows) {
      const float scalar = a.at(row, step);
      MINDSD_EACH(i, kTileVectors) sum[row].part[i] += scalar * b[step].part[i];
    }
  }
  finish(sum, c);
}

// Calls finish(product, target) for each register tile of a·b, with its place in `c`.
template <int kRows = kTileRows, class Matrix, class Finish, class Ahead = NoLookahead>
MINDSD_INLINE void multiply(Matrix a, int64_t rows, const Row* b, int64_t depth, Row* c, Finish&& finish,
                            Ahead&& ahead = {}) {
  // A tile of one or two rows cannot hide the multiply-add latency, so 8 rows are split 4 + 4, not 6 + 2.
  while (rows >= kRows && !(kRows > 4 && rows > kRows && rows <= kRows + 2)) {
    multiply_tile<kRows>(a, b, depth, c, finish, ahead.for_tile(depth));
    a.skip(kRows);
    c += kRows;
    rows -= kRows;
  }
  if constexpr (kRows > 1) multiply<(kRows > 4 ? 4 : kRows - 1)>(a, rows, b, depth, c, finish, ahead);
}

struct StoreRows {
  template <int kRows>
  void operator()(const Row (&product)[kRows], Row* target) {
    MINDSD_EACH(row, kRows) MINDSD_EACH(i, kTileVectors) target[row].part[i] = product[row].part[i];
  }
};
