// Weight-only GEMM on Turing's tensor cores, which Triton no longer uses.
//
// out[M, N] = x[M, K] (float16) @ (w[N, K] (e4m3) * scales, or float16).T + bias
//
// With experts, `order` lists the M output rows by expert, and output row m takes row m / spread of x.
//
// At the token counts that it serves, the weights' bytes set the pace, and Turing has no asynchronous copy.
// So weights go straight from global memory to registers, and shared memory is used only for the last sum.
//
//  - The operands are swapped: weight rows take the instruction's 16-row side and tokens its 8-column side.
//  - A dot product does not care in which order it meets K. So a thread takes 16 *adjacent* weights in one
//    load, and the 16 matching activations, and feeds them to eight instructions a pair at a time.
//  - A block owns ROWS weight rows. Its warps take turns along K and add their sums in a fixed order.
//
// Macros: TOKEN_TILES (of 8 tokens), ROW_TILES (of 16 weight rows), WARPS, WEIGHT_BYTES.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;

constexpr int TOKENS = 8 * TOKEN_TILES, ROWS = 16 * ROW_TILES;
constexpr int STEP = 64;  // the columns of K that a warp takes at a time; a step never crosses a scale block

struct Operands {
  const u16* x;
  const u8* w;
  const float* scales;
  i64 n, k, x_stride, w_stride, block_n, block_k;
  int spread;
};

#include "token_tiles.cuh"

// 16 bytes, of which only the first `valid` exist. The rest read as zero.
__device__ __forceinline__ uint4 load16(const void* address, i64 valid, bool aligned) {
  if (aligned && valid >= 16) return __ldg(static_cast<const uint4*>(address));
  u32 words[4] = {};
  if (valid > 0) {
#pragma unroll
    for (int i = 0; i < 16; ++i)
      if (i < valid) words[i / 4] |= u32(static_cast<const u8*>(address)[i]) << (8 * (i % 4));
  }
  return {words[0], words[1], words[2], words[3]};
}

__device__ __forceinline__ u32 word(const uint4& v, int index) {
  return index == 0 ? v.x : index == 1 ? v.y : index == 2 ? v.z : v.w;
}

constexpr float DECODED_GAIN = WEIGHT_BYTES == 1 ? 256 : 1;

// Two of a word's four codes as float16, at 1/256 of their value; DECODED_GAIN makes that up.
// `prmt` widens each byte with copies of its sign, and the shift lines the fields up with float16's.
__device__ __forceinline__ u32 decode_pair(u32 codes, int pair) {
  u32 wide;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(wide) : "r"(codes), "r"(pair ? 0xB3A2 : 0x9180));
  return (wide << 7) & 0xBF80BF80;
}

__device__ __forceinline__ void mma(float (&sum)[4], u32 upper_rows, u32 lower_rows, u32 tokens) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(upper_rows), "r"(lower_rows), "r"(tokens));
}

// One step's weights and scales for a thread: rows `lane / 4` and that plus 8, in each row tile.
struct Weights {
  uint4 words[2 * ROW_TILES][WEIGHT_BYTES];
  float scale[2 * ROW_TILES];

  __device__ u32 pair(int row, int index) const {
    if (WEIGHT_BYTES == 1) return decode_pair(word(words[row][0], index / 2), index % 2);
    return word(words[row][index / 4 % WEIGHT_BYTES], index % 4);
  }
};

// Leaves each warp's share of the tile in parts[warp][token][row].
__device__ __forceinline__ void multiply_tile(const Operands& p, const Tokens& tokens, i64 first_row, float* parts) {
  const int warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
  const bool w_aligned = (i64(p.w) | WEIGHT_BYTES * p.w_stride) % 16 == 0;
  const bool x_aligned = (i64(p.x) | 2 * p.x_stride) % 16 == 0;
  const int k = p.k, block_k = p.block_k, scale_columns = (k + block_k - 1) / block_k;
  const int block_n = p.block_n, scale_rows = (int(p.n) + block_n - 1) / block_n;

  const u8* rows[2 * ROW_TILES];
  const float* row_scales[2 * ROW_TILES];
#pragma unroll
  for (int r = 0; r < 2 * ROW_TILES; ++r) {
    const int row = min(first_row + 8 * r + group, p.n - 1);  // rows past the end are never stored
    rows[r] = p.w + ((tokens.expert * p.n + row) * p.w_stride + 16 * quarter) * WEIGHT_BYTES;
    row_scales[r] = p.scales + (i64(tokens.expert) * scale_rows + row / block_n) * scale_columns;
  }
  int x_rows[TOKEN_TILES];
#pragma unroll
  for (int t = 0; t < TOKEN_TILES; ++t) {
    const int token = tokens[8 * t + group];
    x_rows[t] = token < 0 ? -1 : token / p.spread;
  }
  auto fetch = [&](int start) {
    Weights fetched;
    const int column = min(start, k - 1) / block_k;
#pragma unroll
    for (int r = 0; r < 2 * ROW_TILES; ++r) {
      const int bytes = WEIGHT_BYTES * (k - start - 16 * quarter);
#pragma unroll
      for (int i = 0; i < WEIGHT_BYTES; ++i)
        fetched.words[r][i] = load16(rows[r] + WEIGHT_BYTES * start + 16 * i, bytes - 16 * i, w_aligned);
      fetched.scale[r] = WEIGHT_BYTES == 1 ? __ldg(row_scales[r] + column) : 1.0f;
    }
    return fetched;
  };

  float total[TOKEN_TILES][ROW_TILES][4] = {};
  Weights next = fetch(warp * STEP);
  for (int start = warp * STEP; start < k; start += WARPS * STEP) {
    const Weights now = next;
    next = fetch(start + WARPS * STEP);  // in flight while this step computes

#pragma unroll
    for (int t = 0; t < TOKEN_TILES; ++t) {
      const u16* x = p.x + x_rows[t] * p.x_stride + start + 16 * quarter;
      const int bytes = x_rows[t] >= 0 ? 2 * (k - start - 16 * quarter) : 0;
      const uint4 halves[2] = {load16(x, bytes, x_aligned), load16(x + 8, bytes - 16, x_aligned)};
#pragma unroll
      for (int r = 0; r < ROW_TILES; ++r) {
        float sum[4] = {};
#pragma unroll
        for (int pair = 0; pair < 8; ++pair)
          mma(sum, now.pair(2 * r, pair), now.pair(2 * r + 1, pair), word(halves[pair / 4], pair % 4));
#pragma unroll
        for (int i = 0; i < 4; ++i) total[t][r][i] += sum[i] * (DECODED_GAIN * now.scale[2 * r + i / 2]);
      }
    }
  }

#pragma unroll
  for (int t = 0; t < TOKEN_TILES; ++t)
#pragma unroll
    for (int r = 0; r < ROW_TILES; ++r)
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int token = 8 * t + 2 * quarter + i % 2, row = 16 * r + 8 * (i / 2) + group;
        parts[(warp * TOKENS + token) * ROWS + row] = total[t][r][i];
      }
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 2)
sm75_gemm(const u16* x, const u8* w, const float* scales, const u16* bias, const int* order, const int* starts,
          const float* row_weights, u16* out, i64 m, i64 n, i64 k, i64 x_stride, i64 w_stride, i64 block_n,
          i64 block_k, i64 experts, i64 spread) {
  extern __shared__ float parts[];
  const int row_tiles = (n + ROWS - 1) / ROWS, tile = blockIdx.x / row_tiles;
  const i64 first_row = blockIdx.x % row_tiles * ROWS;
  const Tokens tokens = order ? ExpertTiles(order, starts, experts).find(tile) : Tokens{nullptr, 0, tile * TOKENS, int(m)};
  if (tokens.first == tokens.stop) return;
  multiply_tile({x, w, scales, n, k, x_stride, w_stride, block_n, block_k, int(spread)}, tokens, first_row, parts);

  for (int cell = threadIdx.x; cell < TOKENS * ROWS; cell += 32 * WARPS) {
    const i64 token = tokens[cell / ROWS], row = first_row + cell % ROWS;
    if (token < 0 || row >= n) continue;
    float sum = 0;
    if (bias) asm("cvt.f32.f16 %0, %1;" : "=f"(sum) : "h"(bias[row]));
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) sum += parts[warp * TOKENS * ROWS + cell];
    if (row_weights) sum *= row_weights[token];
    u16 rounded;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(rounded) : "f"(sum));
    out[token * n + row] = rounded;
  }
}
