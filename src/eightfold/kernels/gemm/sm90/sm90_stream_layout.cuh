// The streaming GEMM's shared memory, arguments and tiles.

#pragma once

#include "sm90.cuh"

constexpr int STEP = 128, SLABS = (ROWS + 63) / 64, COLUMNS = FP8_X ? TOKENS : 2 * TOKENS;
constexpr int HALVES = GATED ? 2 : 1, TILE_N = ROWS / HALVES;

// Shared memory. Weights lie as [8-row group][step][row], and x as [step][column]. Their scales are ordered alike.
constexpr int W_BYTES = ROWS * DEPTH * STEP, X_BYTES = COLUMNS * DEPTH * STEP;
constexpr int W_SCALES = ROWS / 8 * DEPTH, SCALE_BYTES = 4 * (32 + COLUMNS * DEPTH);
constexpr int W_RING = 0, X_RING = W_RING + STAGES * W_BYTES, SCALE_RING = X_RING + STAGES * X_BYTES;
constexpr int FULL = SCALE_RING + STAGES * SCALE_BYTES, EMPTY = FULL + 8 * STAGES;
// Finished sums as [token][row], each token's followed by its sum of squares. A block with one tile reuses the ring.
constexpr int SUMS = EXPERTS ? EMPTY + 8 * STAGES : 0, SQUARES = 64 * SLABS, SUMS_STRIDE = SQUARES + (FP8_X ? 4 : 8);
// With experts, a copy of `starts`. Read by every warp from L2, its few lines would hold up the whole launch.
constexpr int STARTS = SUMS + 4 * TOKENS * SUMS_STRIDE;
static_assert(W_SCALES <= 32 && (EXPERTS || 4 * TOKENS * SUMS_STRIDE <= FULL));

extern __shared__ __align__(1024) u8 shared[];

template <class T>
INLINE T& at(u32 offset) {
  return *reinterpret_cast<T*>(shared + offset);
}

struct Arguments {
  const u16 *x, *residual, *norm, *bias;
  const float *x_scales, *w_scales, *row_weights;
  const int *order, *starts;
  u16 *out, *new_residual;
  int x_stride, x_scale_row, x_scale_column, m, n, k, block_n, experts, spread;
  float eps;
};

// ---- A block's work

struct Tile {
  int expert, row, tokens, column, first_step, stop_step;
  bool is_last;  // of this block's tiles
};

// An entry of `order`. Before the wait for earlier kernels, L1 may hold stale lines.
INLINE int read_route(const int* entry, int turn) { return EARLY_ROUTES && turn == 0 ? __ldcg(entry) : *entry; }

// Every warp works this out for itself, with the experts shared among its lanes. False past the last tile.
// After turn 0, `tile` must hold the tile before.
INLINE bool find_tile(const Arguments& p, int turn, int lane, Tile& tile) {
  if (turn > 0 && tile.is_last) return false;
  const int columns = (p.n / HALVES + TILE_N - 1) / TILE_N, stages = p.k / (STEP * DEPTH);
  if (!EXPERTS) {
    const int split = blockIdx.x % SPLITS;
    tile = {0, 0, p.m, int(blockIdx.x / SPLITS * TILE_N), split * stages / SPLITS * DEPTH,
            (split + 1) * stages / SPLITS * DEPTH, true};
    return true;
  }
  if (EARLY_ROUTES && turn == 1) wait_for_earlier_kernels();  // for `read_route`
  constexpr int OWN = (EXPERTS + 31) / 32;
  const int index = blockIdx.x + turn * gridDim.x;
  int starts[OWN + 1], own = 0;
#pragma unroll
  for (int i = 0; i <= OWN; ++i) starts[i] = at<int>(STARTS + 4 * min(lane * OWN + i, p.experts));
#pragma unroll
  for (int i = 0; i < OWN; ++i) own += u32(starts[i + 1] - starts[i] + TOKENS - 1) / TOKENS;
  int upto = own;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int below = __shfl_up_sync(~0u, upto, distance);
    if (lane >= distance) upto += below;
  }
  int left = index / columns - (upto - own), expert = 0, row = 0, stop = 0;
#pragma unroll
  for (int i = 0; i < OWN; ++i) {
    if (left >= 0) expert = lane * OWN + i, row = starts[i] + left * TOKENS, stop = starts[i + 1];
    left -= u32(starts[i + 1] - starts[i] + TOKENS - 1) / TOKENS;
  }
  const int owner = __ffs(__ballot_sync(~0u, left < 0)) - 1;
  const int all_tiles = __shfl_sync(~0u, upto, 31) * columns;
  tile = {__shfl_sync(~0u, expert, owner), __shfl_sync(~0u, row, owner), min(__shfl_sync(~0u, stop - row, owner), TOKENS),
          index % columns * TILE_N, 0, stages * DEPTH, index + gridDim.x >= all_tiles};
  return owner >= 0;
}

INLINE const float* scales_of_row(const Arguments& p, int expert, int row) {
  const int rows = (p.n + p.block_n - 1) / p.block_n;
  return p.w_scales + (i64(expert) * rows + min(row, p.n - 1) / p.block_n) * (BLOCK_SCALES ? p.k / STEP : 1);
}

struct Stage {
  u32 index = 0, parity = 0;

  INLINE void advance() {
    if (++index == STAGES) index = 0, parity ^= 1;
  }
  INLINE u32 w() const { return W_RING + index * W_BYTES; }
  INLINE u32 x(int step) const { return X_RING + index * X_BYTES + step * COLUMNS * STEP; }
  INLINE u32 w_scale(int group, int step) const { return SCALE_RING + index * SCALE_BYTES + 4 * (group * DEPTH + step); }
  INLINE u32 x_scale(int step, int column) const { return w_scale(0, 32 + step * COLUMNS + column); }
};
