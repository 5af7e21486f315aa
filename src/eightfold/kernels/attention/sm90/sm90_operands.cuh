// How decode feeds mma.sync: 16 keys, or 16 dimensions of their values, on the left, and 8 heads on the right.
//
// ldmatrix moves an e4m3 cache's codes in pairs, so within each 16 dimensions they land in another order. Queries and
// outputs follow that order, and no code has to change lanes.

namespace attention {

constexpr int READS = PIECES / 2, PER_READ = SIZE / 16 / READS;  // a read of a page feeds PER_READ multiplies
using Left = u32[PER_READ][4];

INLINE void multiply_add(float (&sum)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." OPERAND "." OPERAND ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};" : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

INLINE void read_transposed_matrices(u32 (&pairs)[4], u32 source) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3]) : "r"(source) : "memory");
}

INLINE u32 transpose_matrix(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// In e4m3, a lane has four neighbouring dimensions of each 16.
INLINE void read_keys(Left& left, u32 page, int read, int lane) {
  u32 words[4];
  read_matrices(words, page + piece_offset(lane % 16, 2 * read + lane / 16));
#pragma unroll
  for (int i = 0; i < 4; ++i)
    if constexpr (FP8_CACHE) widen_codes(words[i], left[i / 2][i % 2], left[i / 2][i % 2 + 2]);
    else left[0][i] = words[i];
}

// Eight heads from `first` on. Lanes past the last head read that head again.
INLINE void read_queries(u32 (&right)[SIZE / 16][2], u32 rows, int first, int lane) {
  const u32 row = rows + min(first + (FP8_CACHE ? lane / 4 : lane % 8), QUERIES - 1) * HEAD_ROW_BYTES;
  if constexpr (FP8_CACHE) {
#pragma unroll
    for (int i = 0; i < SIZE / 8; ++i) {
      const u32 pair = __float_as_uint(load_shared(row + i / 2 * 32 + lane % 4 * 8 + i % 2 * 4));
      right[i / 2][i % 2] = as_operands(pair);
    }
  } else {
#pragma unroll
    for (int i = 0; i < SIZE / 32; ++i)
      read_matrices(reinterpret_cast<u32(&)[4]>(right[2 * i]), row + 64 * i + lane / 8 * 16);
  }
}

// In e4m3, a word comes as two dimensions of two keys. Even dimensions become rows 0 to 7, and odd ones the rest.
INLINE void read_values(Left& left, u32 page, int read, int lane) {
  u32 words[4];
  read_transposed_matrices(words, page + piece_offset(lane / 16 * 8 + lane % 8, 2 * read + lane / 8 % 2));
#pragma unroll
  for (int i = 0; i < 4; ++i)
    if constexpr (FP8_CACHE) widen_codes(__byte_perm(words[i], 0, 0x3120), left[i % 2][i & 2], left[i % 2][i | 1]);
    else left[0][i] = words[i];
}

// Which of 16 dimensions is row `8 * half + lane / 4` of the values.
INLINE int dimension_of(int half, int lane) { return FP8_CACHE ? lane / 4 * 2 + half : 8 * half + lane / 4; }

}  // namespace attention
