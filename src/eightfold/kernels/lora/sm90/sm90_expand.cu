// LoRA's expand for few tokens on Hopper.
//
// out[m, n] = y[m, n] + the sum over r of low[m, n's module, r] * b[slots[m], n, r], where low is the sum of the parts
//
// As in the shrink, the adapter is in registers before the previous kernel ends, so only one round of loads is
// left. Each thread sums one value of low, and each warp takes 32 columns. These are divided among the warp's four
// products so that each thread ends up with eight adjacent columns.
//
// With GATED, a block takes the same columns of gate and up, and the result is silu(gate) * up. Other macros: N0, N1
// and N2 (the modules' widths); RANK; RANKS (the rank times the number of modules); SPLITS; NORMED;
// ADAPTERS (the maximum in a tile); BFLOAT16.

#include "sm90_rows.cuh"

constexpr int N = N0 + N1 + N2, HALVES = GATED ? 2 : 1, STEPS = RANK / 16, TILE_N = 32 * WARPS;
constexpr int SECOND = (N0 + TILE_N - 1) / TILE_N, THIRD = SECOND + (N1 + TILE_N - 1) / TILE_N;
constexpr int TILES = GATED ? SECOND : THIRD + (N2 + TILE_N - 1) / TILE_N;

template <int COUNT>
INLINE float sum_of(const float (&values)[COUNT]) {
  float total = values[0];
#pragma unroll
  for (int i = 1; i < COUNT; ++i) total += values[i];
  return total;
}

INLINE u32 gate(u32 gates, u32 ups) {
  float out[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float value = widen(gates >> 16 * i);
    out[i] = __fdividef(value, 1 + __expf(-value)) * widen(ups >> 16 * i);
  }
  return round_pair(out[0], out[1]);
}

extern "C" __global__ void __launch_bounds__(THREADS, STEPS > 1 || SPLITS * HALVES > 24 ? 1 : 4)
sm90_expand(const u16* y, const float* parts, const float* squares, const u16* b, const int* slots, u16* out, i64 m) {
  __shared__ uint2 low[HALVES * STEPS][16][4];
  const int row = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4, own_row = threadIdx.x / 16;
  const int index = blockIdx.x % TILES, tile = blockIdx.x / TILES, first_row = tile / ADAPTERS * 16;
  const int module = (index >= SECOND) + (index >= THIRD), stop = module == 0 ? N0 : module == 1 ? N0 + N1 : N;
  const int first = module == 0 ? index * TILE_N
                    : module == 1 ? N0 + (index - SECOND) * TILE_N
                                  : N0 + N1 + (index - THIRD) * TILE_N;
  const int first_column = first + threadIdx.x / 32 * 32, column = first_column + 8 * quarter;

  let_next_kernel_start();
  const Rows rows = find_rows(slots, first_row, m, tile % ADAPTERS);
  if (!rows.stored) return;
  uint2 weights[HALVES * STEPS][4];
#pragma unroll
  for (int i = 0; i < HALVES * STEPS * 4; ++i) {
    const int piece = i / 4, n = first_column + row / 2 * 8 + i % 4 * 2 + row % 2;
    const u16* source = b + (i64(rows.slot) * N + piece / STEPS * N0 + n) * RANK + piece % STEPS * 16 + 4 * quarter;
    weights[piece][i % 4] = load_or_zeros<uint2>(source, rows.adapted && n < stop);
  }

  wait_for_earlier_kernels();
  Eight values[HALVES][2];
#pragma unroll
  for (int i = 0; i < 2 * HALVES; ++i) {
    const u16* source = y + (first_row + i % 2 * 8 + row) * N + i / 2 * N0 + column;
    values[i / 2][i % 2] = load_or_zeros<Eight>(source, rows.stores(i % 2 * 8 + row) && column < stop);
  }
  float own_parts[HALVES * STEPS][SPLITS], own_squares[SPLITS];
#pragma unroll
  for (int split = 0; split < SPLITS; ++split) {
    const int place = split * int(m) + first_row + own_row;
    const float* source = parts + place * RANKS + module * RANK + threadIdx.x % 16;
#pragma unroll
    for (int piece = 0; piece < HALVES * STEPS; ++piece)
      own_parts[piece][split] = load_or_zeros<float>(source + 16 * piece, rows.reads(own_row));
    if (NORMED) own_squares[split] = load_or_zeros<float>(squares + place, rows.reads(own_row));
  }
  const float factor = NORMED && rows.reads(own_row) ? rsqrtf(sum_of(own_squares)) : 1;
#pragma unroll
  for (int piece = 0; piece < HALVES * STEPS; ++piece)
    reinterpret_cast<u16*>(low[piece])[threadIdx.x] = round_pair(sum_of(own_parts[piece]) * factor, 0);
  __syncthreads();

#pragma unroll
  for (int i = 0; i < 4 * HALVES; ++i) {
    const int half = i / 4, pair = i % 4;
    Eight &upper = values[half][0], &lower = values[half][1];
    float sum[4] = {upper[2 * pair], upper[2 * pair + 1], lower[2 * pair], lower[2 * pair + 1]};
#pragma unroll
    for (int piece = half * STEPS; piece < (half + 1) * STEPS; ++piece)
      multiply(sum, low[piece][row][quarter], low[piece][row + 8][quarter], weights[piece][pair]);
    upper.pairs[pair] = round_pair(sum[0], sum[1]), lower.pairs[pair] = round_pair(sum[2], sum[3]);
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    Eight& result = values[0][i];
#pragma unroll
    for (int pair = 0; GATED && pair < 4; ++pair)
      result.pairs[pair] = gate(result.pairs[pair], values[HALVES - 1][i].pairs[pair]);
    if (rows.stores(8 * i + row) && column < stop)
      *reinterpret_cast<Eight*>(out + (first_row + 8 * i + row) * (GATED ? N0 : N) + column) = result;
  }
}
