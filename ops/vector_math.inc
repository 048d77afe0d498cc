// Vector arithmetic.

typedef float Vec __attribute__((vector_size(kLanes * 4), may_alias));
typedef uint32_t Bits __attribute__((vector_size(kLanes * 4)));

constexpr int kTileQueries = kLanes * kTileVectors;

// One value for each query of a tile.
struct __attribute__((may_alias)) Row {
  Vec part[kTileVectors];
};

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

// 2^x for x <= 0, within 2e-7 relative. NaN stays NaN. Tiny results become 0, since subnormals are slow.
inline Vec exp2_nonpositive(Vec x) {
  const float rounder = 0x1.8p23f + 127;  // leaves round(x), biased, in the low bits
  const Vec shifted = x + rounder;
  const Vec f = x - (shifted - rounder);
  const Vec fraction =
      1.f + f * (0.69314700f + f * (0.24022242f + f * (0.05550734f + f * (0.00967151f + f * 0.00132647f))));
  const Vec power = fraction * (Vec)((Bits)shifted << 23);
  return x < -100.f ? Vec{} : power;
}

// A matrix whose elements are broadcast one at a time.
struct Scalars {
  const float* data;
  int64_t row_stride, depth_stride;
};

// c = a·b, plus c·decay when there is a decay, for one register tile.
template <int kRows>
inline void multiply_tile(Scalars a, const Row* b, int64_t depth, const Row* decay, Row* c) {
  Vec sum[kRows][kTileVectors] = {};
  for (int64_t step = 0; step < depth; ++step) {
#pragma GCC unroll 16
    for (int row = 0; row < kRows; ++row) {
      const float scalar = a.data[row * a.row_stride + step * a.depth_stride];
#pragma GCC unroll 4
      for (int i = 0; i < kTileVectors; ++i) sum[row][i] += scalar * b[step].part[i];
    }
  }
#pragma GCC unroll 16
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (int i = 0; i < kTileVectors; ++i)
      c[row].part[i] = decay ? c[row].part[i] * decay->part[i] + sum[row][i] : sum[row][i];
  }
}

template <int kRows = kTileRows>
inline void multiply(Scalars a, int64_t rows, const Row* b, int64_t depth, const Row* decay, Row* c) {
  // A tile of one or two rows cannot hide the multiply-add latency, so 8 rows are split 4 + 4, not 6 + 2.
  while (rows >= kRows && !(kRows > 4 && rows > kRows && rows <= kRows + 2)) {
    multiply_tile<kRows>(a, b, depth, decay, c);
    a.data += kRows * a.row_stride;
    c += kRows;
    rows -= kRows;
  }
  if constexpr (kRows > 1) multiply<(kRows > 4 ? 4 : kRows - 1)>(a, rows, b, depth, decay, c);
}
