// The sizes and arguments of `w4a16_gemm.cu`, and a block's share of the work.

#pragma once

#include "token_tiles.cuh"
#include "w4a16_decode.cuh"
#include "w4a16_instructions.cuh"

constexpr int STEP = 128;
constexpr int STEPS = (K + STEP - 1) / STEP;
constexpr int RUNS = STEP / RUN;
constexpr int GROUPS = K / GROUP;  // in a row
constexpr int K_WARPS = WARPS / ROW_WARPS;

constexpr int HALVES = GATED ? 2 : 1;
constexpr int WARP_OUTPUTS = WARP_ROWS / HALVES;
constexpr int TILE_OUTPUTS = ROW_WARPS * WARP_OUTPUTS;
constexpr int OWN_ROWS = WARP_ROWS / 8;  // a thread has row `lane / 4` of its warp's, and every eighth after it

constexpr int FOLDS = TOKENS == 4 ? 2 : 1;
constexpr int OWN_RUNS = RUNS / FOLDS;  // of x, in a step
constexpr int COLUMNS = FOLDS * TOKENS;
constexpr int OCTETS = COLUMNS / 8;  // one instruction has eight columns

// Eight 16-bit values.
struct alignas(16) Pairs {
  u32 at[4];
};
constexpr int X_WIDTH = K / 8;  // in `Pairs`

struct Arguments {
  const Pairs *x, *residual, *norm;
  const u8 *codes, *scales, *zero_points;
  const float* global_scales;
  const u16* bias;
  const int *order, *starts;
  const float* row_weights;
  Pairs* new_residual;
  u16* out;
  int m, n, experts, spread, row_tiles;
  float eps;

  INLINE u32 outputs() const { return u32(n) / HALVES; }
};

struct Tile {
  Tokens tokens;
  int first_output, outputs;

  // Neighbouring blocks have the same rows and other tokens, so that they share the weight in L2.
  INLINE Tile(const Arguments& p) {
    const u32 token_tiles = gridDim.x / p.row_tiles;
    const int token_tile = blockIdx.x % token_tiles;
    tokens = GROUPED ? ExpertTiles(p.order, p.starts, p.experts).find(token_tile) : Tokens{nullptr, 0, token_tile * TOKENS, p.m};

    const u32 row_tile = blockIdx.x / token_tiles;
    const u32 least_outputs = p.outputs() / p.row_tiles;
    const u32 longer_tiles = p.outputs() % p.row_tiles;
    first_output = row_tile * least_outputs + min(row_tile, longer_tiles);
    outputs = least_outputs + (row_tile < longer_tiles);
  }

  // The row of all experts' weights behind one half of an output of the tile.
  INLINE i64 weight_row(const Arguments& p, int half, int output) const {
    return i64(tokens.expert) * p.n + (half * p.outputs() + first_output + output);
  }
};
