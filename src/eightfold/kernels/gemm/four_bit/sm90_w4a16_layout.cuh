// The shared memory, arguments and tiles of Hopper's 4-bit GEMM.

#pragma once

#include "sm90.cuh"
#include "token_tiles.cuh"
#include "w4a16_decode.cuh"

constexpr int ROWS = 64 * CONSUMERS;  // of the weight, in a tile
constexpr int HALVES = GATED ? 2 : 1;
constexpr int TILE_OUTPUTS = ROWS / HALVES;
constexpr int RUNS = STEP / RUN;
constexpr int X_BOX_COLUMNS = 64;  // the most that the swizzle allows

struct Arguments {
  const TensorMap &w_map, &x_map;
  const u8 *scales, *zero_points;
  const float* global_scales;
  const u16* bias;
  const int *order, *starts;
  const float* row_weights;
  u16* out;
  int m, n, k, experts;
  int band;  // the tiles of weight rows that meet all tokens before the next ones start

  INLINE u32 outputs() const { return u32(n) / HALVES; }
  INLINE u32 groups() const { return u32(k) / GROUP; }  // in a row
};

// ---- Scales and zero points
//
// Their rows are short, and may have any length, so TMA cannot copy them. A slot has 16 bytes of each row's scales,
// which last for several stages. If those do not start at a multiple of 16, it has the two pieces that they touch.

constexpr int SLOT_GROUPS = 16 / SCALE_BYTES;
constexpr int SLOT_STEPS = SLOT_GROUPS * GROUP / STEP;
static_assert(SLOT_GROUPS * GROUP % STEP == 0);

template <int ELEMENT_BYTES, bool ALIGNED, int OFFSET>
struct Plane {
  static constexpr int BYTES = ELEMENT_BYTES;
  static constexpr int PIECES = ALIGNED ? 1 : 2;
  static constexpr int ROW_BYTES = ALIGNED ? 16 : 48;  // 32 would give bank conflicts
  static constexpr int END = OFFSET + SLOTS * ROWS * ROW_BYTES;

  static INLINE u32 row(u32 slot, u32 tile_row) { return OFFSET + (slot * ROWS + tile_row) * ROW_BYTES; }
  // How far into its first piece an element of `grid` lies. Only the low bits of `index` matter.
  static INLINE u32 skew(const u8* grid, u32 index) { return ALIGNED ? 0 : (u32(u64(grid)) + index * BYTES) % 16; }
};

// ---- Shared memory

constexpr int X_PANEL_BYTES = 2 * X_BOX_COLUMNS * TOKENS;  // a stage has x as [64 columns of K][token][column]
constexpr int X_BYTES = 2 * STEP * TOKENS;
constexpr int W_BYTES = ROWS * STEP / 2;
constexpr int X_RING = TABLE_BYTES;
constexpr int W_RING = X_RING + STAGES * X_BYTES;
using Scales = Plane<SCALE_BYTES, ALIGNED_SCALES, W_RING + STAGES * W_BYTES>;
using ZeroPoints = Plane<1, false, Scales::END>;
constexpr int FULL = ZERO_POINTS ? ZeroPoints::END : Scales::END;
constexpr int EMPTY = FULL + 8 * STAGES;

// Each consumer's finished sums, as [token][row], for CHUNK tokens at a time. After a token's 64 sums come its
// output row and its routing weight. A block of a cluster has only one tile, and reuses the rings.
constexpr int CHUNK = SPLITS > 1 || TOKENS < 32 ? TOKENS : 32;
constexpr int SUMS_STRIDE = 64 + 4;
constexpr int SUMS_BYTES = 4 * CHUNK * SUMS_STRIDE;
constexpr int SUMS = SPLITS > 1 ? 0 : EMPTY + 8 * STAGES;
static_assert(TOKENS % CHUNK == 0 && (SPLITS == 1 || CONSUMERS * SUMS_BYTES <= FULL));

extern __shared__ __align__(1024) u8 shared[];

template <class T>
INLINE T& at(u32 offset) {
  return *reinterpret_cast<T*>(shared + offset);
}

INLINE u32 address_of(u32 offset) { return __cvta_generic_to_shared(shared) + offset; }

struct Stage {
  u32 index = 0, parity = 0;
  u32 slot = 0;  // of its scales

  INLINE void advance() {
    if (++index == STAGES) index = 0, parity ^= 1;
  }
  INLINE void advance_slot() {
    if (++slot == SLOTS) slot = 0;
  }
  INLINE u32 x() const { return X_RING + index * X_BYTES; }
  INLINE u32 w() const { return W_RING + index * W_BYTES; }
  INLINE u32 full() const { return address_of(FULL + 8 * index); }
  INLINE u32 empty() const { return address_of(EMPTY + 8 * index); }
};

// ---- A block's work

struct Tile {
  Tokens tokens;
  u32 first_output, first_step, stop_step;

  // The row of all experts' weights behind a row of the tile. Rows past a weight's end are not stored.
  INLINE u32 weight_row(const Arguments& p, u32 tile_row) const {
    return tokens.expert * p.n + tile_row / TILE_OUTPUTS * p.outputs() + first_output + tile_row % TILE_OUTPUTS;
  }
  INLINE bool is_narrow() const { return NARROW_TOKENS < TOKENS && tokens.stop - tokens.first <= NARROW_TOKENS; }
  INLINE bool starts_slot(u32 step) const { return step == first_step || step % SLOT_STEPS == 0; }
};

// A block's tiles, in order. Neighbouring blocks have the same tokens, since x is most of what they read.
// A large weight is taken a band at a time, so that it stays in L2. An expert's weight is one band.
class BlockTiles {
  const Arguments& p;
  ExpertTiles by_expert;
  u32 next_index = blockIdx.x / SPLITS;
  u32 count;  // of all blocks' tiles
  u32 stride;

  INLINE u32 row_tiles() const { return (p.outputs() + TILE_OUTPUTS - 1) / TILE_OUTPUTS; }

  INLINE u32 count_token_tiles() const { return GROUPED ? by_expert.count() : u32(p.m + TOKENS - 1) / TOKENS; }

  // A short last wave could not keep memory busy. So fewer blocks work, and each gets about equally many tiles.
  INLINE u32 working_blocks() const {
    constexpr bool IS_BOUND_BY_MEMORY = TOKENS <= 64;
    if (!IS_BOUND_BY_MEMORY) return gridDim.x;
    const u32 waves = max((count + gridDim.x - 1) / gridDim.x, 1u);
    return (count + waves - 1) / waves;
  }

 public:
  INLINE BlockTiles(const Arguments& p) : p(p), by_expert(p.order, p.starts, p.experts) {
    count = count_token_tiles() * row_tiles();
    stride = SPLITS > 1 ? count : working_blocks();
    if (next_index >= stride) next_index = count;
  }

  // False past the last.
  INLINE bool next(Tile& tile) {
    if (next_index >= count) return false;
    u32 index = next_index;
    next_index += stride;

    u32 first_row_tile = 0;
    u32 band = row_tiles();
    if (!GROUPED) {
      first_row_tile = index / (count_token_tiles() * p.band) * p.band;
      band = min(u32(p.band), row_tiles() - first_row_tile);
      index -= first_row_tile * count_token_tiles();
    }
    const int token_tile = index / band;
    tile.tokens = GROUPED ? by_expert.find(token_tile) : Tokens{nullptr, 0, token_tile * TOKENS, p.m};
    tile.first_output = (first_row_tile + index % band) * TILE_OUTPUTS;

    const u32 steps = u32(p.k + STEP - 1) / STEP;
    const u32 split = blockIdx.x % SPLITS;
    tile.first_step = split * steps / SPLITS;
    tile.stop_step = (split + 1) * steps / SPLITS;
    return true;
  }
};
