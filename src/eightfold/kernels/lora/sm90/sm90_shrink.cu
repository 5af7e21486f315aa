// LoRA's shrink for few tokens on Hopper.
//
// parts[split, m, r] = the sum over a split's k of x[m, k] * a[slots[m], r, k]
//
// The work is tiny, and its cost is latency. A block has its piece of the adapter in registers before the previous
// kernel ends. What is left is one round of loads, a few products, and one sum over the warps, which share K.
//
// With NORMED, x is (x + residual) * norm, and each split also leaves its share of a row's mean square.
// Other macros: K; DEPTH (of a split); RANKS (the rank times the modules); ADAPTERS (the most in a tile); BFLOAT16.

#include "sm90_rows.cuh"

constexpr int SPLITS = (K + DEPTH - 1) / DEPTH, STEPS = DEPTH / (32 * WARPS);

// Returns the sum of squares of x + residual.
INLINE float add_and_weigh(Eight& x, Eight residual, const Eight& norm) {
  float squares = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
#define ADD_AND_WEIGH(TYPE)                                     \
  asm("add.rn." TYPE " %0, %0, %1; mul.rn." TYPE " %1, %0, %2;" \
      : "+r"(residual.pairs[i]), "+r"(x.pairs[i]) : "r"(norm.pairs[i]))
    if (BFLOAT16)
      ADD_AND_WEIGH("bf16x2");
    else
      ADD_AND_WEIGH("f16x2");
    squares += residual[2 * i] * residual[2 * i] + residual[2 * i + 1] * residual[2 * i + 1];
  }
  return squares;
}

// Left to itself, the compiler saves registers by delaying the loads.
extern "C" __global__ void __launch_bounds__(THREADS, STEPS > 2 ? 1 : 3)
sm90_shrink(const u16* x, const u16* residual, const u16* norm, const u16* a, const int* slots, float* parts,
            float* squares, i64 x_stride, i64 m, float eps) {
  __shared__ float sums[WARPS][16][17];  // a row's last entry is its sum of squares
  const int warp = threadIdx.x / 32, row = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
  const int split = blockIdx.x % SPLITS, first_rank = blockIdx.x / SPLITS % (RANKS / 16) * 16;
  const int tile = blockIdx.x / (SPLITS * RANKS / 16), first_row = tile / ADAPTERS * 16;
  const int first_k = split * DEPTH + warp * 32 * STEPS + 8 * quarter;

  let_next_kernel_start();
  const Rows rows = find_rows(slots, first_row, m, tile % ADAPTERS);
  if (!rows.stored) return;
  Eight weights[STEPS][2], norms[STEPS], inputs[STEPS][2], residuals[STEPS][2];
#pragma unroll
  for (int i = 0; i < 2 * STEPS; ++i) {
    const int step = i / 2, half = i % 2, k = first_k + 32 * step;
    const u16* source = a + (i64(rows.slot) * RANKS + first_rank + 8 * half + row) * K + k;
    weights[step][half] = load_or_zeros<Eight>(source, rows.adapted && k < K);
    if (NORMED && half == 0) norms[step] = load_or_zeros<Eight>(norm + k, k < K);
  }

  wait_for_earlier_kernels();
#pragma unroll
  for (int i = 0; i < 2 * STEPS; ++i) {
    const int step = i / 2, half = i % 2, k = first_k + 32 * step;
    const i64 place = (first_row + 8 * half + row) * x_stride + k;
    const bool wanted = rows.reads(8 * half + row) && k < K;
    inputs[step][half] = load_or_zeros<Eight>(x + place, wanted);
    if (NORMED) residuals[step][half] = load_or_zeros<Eight>(residual + place, wanted);
  }
  float products[2][4] = {}, squared[2] = {};
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
#pragma unroll
    for (int half = 0; NORMED && half < 2; ++half)
      squared[half] += add_and_weigh(inputs[step][half], residuals[step][half], norms[step]);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      multiply(products[i % 2], inputs[step][0].four(i / 2), inputs[step][1].four(i / 2),
               weights[step][i % 2].four(i / 2));
  }

#pragma unroll
  for (int i = 0; i < 8; ++i) sums[warp][i % 4 / 2 * 8 + row][i / 4 * 8 + 2 * quarter + i % 2] = products[i / 4][i % 4];
#pragma unroll
  for (int half = 0; NORMED && half < 2; ++half) {
    squared[half] += __shfl_xor_sync(~0u, squared[half], 1);
    squared[half] += __shfl_xor_sync(~0u, squared[half], 2);
    if (quarter == 0) sums[warp][8 * half + row][16] = squared[half];
  }
  __syncthreads();

  const int own_row = threadIdx.x / 16, rank = threadIdx.x % 16;
  if (!rows.stores(own_row)) return;
  float total = 0, square = 0;
#pragma unroll
  for (int i = 0; i < WARPS; ++i) total += sums[i][own_row][rank], square += NORMED ? sums[i][own_row][16] : 0;
  const i64 place = split * m + first_row + own_row;
  parts[place * RANKS + first_rank + rank] = total;
  if (NORMED && first_rank + rank == 0) squares[place] = square * (1.f / K) + eps * (1.f / SPLITS);
}
