// What the warps of Hopper's GEMM agree on: the arguments, shared memory, and the order of tiles.

#pragma once
#include "sm90.cuh"

constexpr int TILE_M = 64 * CONSUMERS, TILE_N = WIDTH * PANELS, TILE_K = 128;
constexpr int SEGMENTS = SEGMENT ? TILE_N / (SEGMENT ? SEGMENT : 1) : 0;

// Scales have a ring of their own. A slot serves one turn of four stages: x's as [row][stage], which is 16 bytes
// of each row of a row-major grid, and then w's as [stage][segment].
constexpr int TURN = 4, MOST_SEGMENTS = 16, SLOTS = (STAGES + TURN - 1) / TURN + 1;
constexpr int SLOT_BYTES = 4 * TURN * (TILE_M + MOST_SEGMENTS);

// Whatever is swizzled comes first, to stay aligned to 1024 bytes. Rows that leave one by one are padded instead.
constexpr bool SENDS_BOXES = !EXPERTS && !GATED;
constexpr int X_BYTES = TILE_M * TILE_K, W_BYTES = TILE_N * TILE_K, STAGE_BYTES = X_BYTES + W_BYTES;
constexpr int OUT_ROW_BYTES = (GATED ? TILE_N / 2 : 2 * TILE_N) + (SENDS_BOXES ? 0 : 16);
constexpr int OUT_TILE = STAGES * STAGE_BYTES, SCALE_RING = OUT_TILE + TILE_M * OUT_ROW_BYTES;
constexpr int STAGE_BARRIERS = SCALE_RING + SLOTS * SLOT_BYTES, SLOT_BARRIERS = STAGE_BARRIERS + 16 * STAGES;
constexpr int OUT_BARRIERS = SLOT_BARRIERS + 16 * SLOTS, STARTS = OUT_BARRIERS + 16 * CONSUMERS;

extern __shared__ __align__(1024) u8 shared[];

template <class T>
INLINE T* shared_at(u32 offset) {
  return reinterpret_cast<T*>(shared + offset);
}

INLINE u32 address_of(u32 offset) { return u32(__cvta_generic_to_shared(shared)) + offset; }

struct Arguments {
  const TensorMap &x_map, &w_map, &x_scale_map, &out_map;
  const u8* x;
  const float *x_scales, *w_scales;
  const u16* bias;
  const int *order, *starts;
  const float* row_weights;
  u8* out;
  float* out_scales;
  i64 x_stride, x_scale_row, x_scale_column;
  int x_scale_run;  // how many neighbours in a row of x's scales one aligned copy can take: 1, 2 or 4
  int m, n, k, block_n, block_k, experts, spread;
  int band;         // the rows in one band of tiles, which is a multiple of a cluster's rows
  int last_column;  // where the rightmost tiles start

  INLINE int depth() const { return u32(k + TILE_K - 1) / TILE_K; }  // the stages of a tile
};

// For long waits, which would otherwise spin on a scheduler that a consumer needs.
INLINE void sleep_on_barrier(u32 barrier, u32 parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1, 1000000;\n"
      "@!done bra again; }" ::"r"(barrier), "r"(parity) : "memory");
}

// A position in a ring buffer. Each slot has a barrier that says it is full, and one that says it is empty.
template <int PLACES, int BARRIERS>
struct Place {
  u32 index = 0, parity = 0;  // the parity flips each time the ring wraps around

  INLINE u32 full() const { return address_of(BARRIERS + 16 * index); }
  INLINE u32 empty() const { return full() + 8; }
  INLINE void wait_until_full() const { wait_barrier(full(), parity); }
  INLINE void wait_until_empty() const { wait_barrier(empty(), parity ^ 1); }
  INLINE void sleep_until_full() const { sleep_on_barrier(full(), parity); }
  INLINE void sleep_until_empty() const { sleep_on_barrier(empty(), parity ^ 1); }
  INLINE void advance() {
    if (++index == PLACES) index = 0, parity ^= 1;
  }

  static INLINE void init_barriers(u32 fillers, u32 emptiers) {
    for (Place place; place.index < PLACES; ++place.index)
      init_barrier(place.full(), fillers), init_barrier(place.empty(), emptiers);
  }
};

struct Stage : Place<STAGES, STAGE_BARRIERS> {
  INLINE u32 x() const { return index * STAGE_BYTES; }
  INLINE u32 w() const { return x() + X_BYTES; }
};

struct Slot : Place<SLOTS, SLOT_BARRIERS> {
  INLINE u32 x_scales(int row) const { return SCALE_RING + index * SLOT_BYTES + 4 * TURN * row; }
  INLINE u32 w_scales(int step) const { return x_scales(TILE_M) + 4 * MOST_SEGMENTS * step; }
};

// A consumer's 64 rows of the result, on their way out. The index is the consumer's.
struct Outbox : Place<CONSUMERS, OUT_BARRIERS> {
  INLINE u32 box(int column) const { return OUT_TILE + 64 * (index * OUT_ROW_BYTES + 2 * column); }
};

struct Tile {
  int expert, row, stop, column;
  int repeated;  // how many of its first rows belong to the tile above it

  INLINE bool has_rows_for(int consumer) const {
    return row + max(64 * consumer, repeated) < min(row + 64 * (consumer + 1), stop);
  }
};

// A block's tiles in turn. Rows fall into groups (experts, or bands), and a group's tiles go column by column.
// The blocks of a cluster take tiles one under the other, of which the second may lie past the last row.
class Tiles {
  static constexpr u32 HEIGHT = CLUSTER * TILE_M;
  u32 index = blockIdx.x / CLUSTER;
  int group = 0;

  static INLINE int first_row(const Arguments& p, int group) {
    return EXPERTS ? shared_at<int>(STARTS)[group] : min(group * p.band, p.m);
  }

 public:
  INLINE bool next(const Arguments& p, Tile& tile) {
    const u32 columns = u32(p.n + TILE_N - 1) / TILE_N;
    for (; EXPERTS ? group < p.experts : group * p.band < p.m; ++group) {
      const int start = first_row(p, group), stop = first_row(p, group + 1);
      const u32 rows = (stop - start + HEIGHT - 1) / HEIGHT;
      if (index < rows * columns) {
        const int row = start + index % rows * HEIGHT + blockIdx.x % CLUSTER * TILE_M;
        // TMA is slow past a tensor's edge. So the last tiles are moved up and left, and some results are stored twice.
        const int top = EXPERTS ? row : min(row, max(p.m - TILE_M, 0));
        tile = {EXPERTS ? group : 0, top, stop, min(int(index / rows * TILE_N), p.last_column), row - top};
        index += gridDim.x / CLUSTER;
        return true;
      }
      index -= rows * columns;
    }
    return false;
  }
};

// The row of the weight behind a tile's column. A gated tile's right half is the up part of its left half.
INLINE int row_of_w(const Arguments& p, const Tile& tile, int offset) {
  if (!GATED) return tile.column + offset;
  return tile.column / 2 + offset % (TILE_N / 2) + offset / (TILE_N / 2) * (p.n / 2);
}

INLINE const float* scales_of_w(const Arguments& p, int expert, int row) {
  const int rows = (p.n + p.block_n - 1) / p.block_n, columns = (p.k + p.block_k - 1) / p.block_k;
  return p.w_scales + (i64(expert) * rows + min(row, p.n - 1) / p.block_n) * columns;
}

// Rows past the tile's end repeat its last. Their results are never stored.
INLINE int row_of_out(const Arguments& p, const Tile& tile, int offset) {
  const int row = min(tile.row + offset, tile.stop - 1);
  return EXPERTS ? p.order[row] : row;
}
