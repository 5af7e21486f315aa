// What Hopper's shrink and expand share: a block takes the rows of one adapter, out of a tile of 16.
//
// In a 16 x 8 x 16 product, a thread has rows lane / 4 and that plus 8, and a quarter of the depth. A sum does not
// care which quarter, so long as both operands agree. So threads load plain runs of memory as their fragments.

#pragma once

#include "sm90.cuh"

constexpr int THREADS = 256, WARPS = THREADS / 32, NO_MORE = 1 << 30;

// Each field is a bit mask of the tile's rows.
struct Rows {
  int slot;
  u32 adapted, stored;

  INLINE bool reads(int row) const { return adapted >> row & 1; }
  INLINE bool stores(int row) const { return stored >> row & 1; }
};

// The rows of the tile's `which`-th adapter. The first block also stores the rows that have no adapter.
INLINE Rows find_rows(const int* slots, int first_row, int m, int which) {
  const int lane = threadIdx.x % 32;
  const bool exists = lane < 16 && first_row + lane < m;
  const int own = exists ? slots[first_row + lane] : -1;
  int slot = -1;
#pragma unroll 1
  for (int i = 0; i <= which; ++i) slot = __reduce_min_sync(~0u, own > slot ? own : NO_MORE);
  const u32 adapted = __ballot_sync(~0u, own == slot);
  return {slot, adapted, adapted | __ballot_sync(~0u, which == 0 && exists && own < 0)};
}

template <class T>
INLINE T load_or_zeros(const void* source, bool exists) {
  T value = {};
  if (exists) value = *static_cast<const T*>(source);
  return value;
}

// `upper` and `lower` are four values of the thread's two rows, and `column` is those of column lane / 4.
INLINE void multiply(float (&sum)[4], uint2 upper, uint2 lower, uint2 column) {
#define MMA(TYPES)                                                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPES ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, " \
      "{%0, %1, %2, %3};"                                                                                  \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                                             \
      : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(column.x), "r"(column.y))
  if (BFLOAT16)
    MMA("bf16.bf16");
  else
    MMA("f16.f16");
}

// Eight 16-bit values.
struct alignas(16) Eight {
  u32 pairs[4];

  INLINE uint2 four(int half) const { return {pairs[2 * half], pairs[2 * half + 1]}; }
  INLINE float operator[](int i) const { return widen(pairs[i / 2] >> i % 2 * 16); }
};
