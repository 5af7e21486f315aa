// FP8 GEMM with block scales for Hopper, for one weight or for experts.
//
// out[M, N] = (x[M, K] * x_scales) @ (w[N, K] * w_scales).T + bias
//
// Blocks are persistent. In each, a producer warpgroup fills a ring of stages, each holding 128 of K for one
// tile with its scales, and runs ahead into the next tile. One or two consumer warpgroups multiply a stage and
// add the product, times its scales, to float32 totals: the tensor core's own sum is narrower than that. While
// one consumer does this arithmetic, the other has the tensor cores.
//
//  - Scales come by cp.async, not by TMA, so any M and any strides are fine.
//  - There are no clusters. On an H100, sharing x by multicast gains nothing at large M, and loses at small.
//  - Results leave through shared memory by TMA. Blocks finish together, and would queue on plain stores.
//  - With experts, `order` lists the output rows by expert, and output row m takes row m / spread of x. TMA
//    cannot gather, so the producers copy x themselves, and results leave a row at a time.
//
// Macros: CONSUMERS; SLABS (of 64 rows) and PANELS (of WIDTH columns), which each consumer multiplies in turn;
// STAGES; SEGMENT (columns that always share a scale; 0 for a scale on each);
// EXPERTS (the most; or 0); STORE_WIDTH (columns in one TMA store); BFLOAT16.

#include "sm90.cuh"

constexpr int TILE_M = 64 * SLABS * CONSUMERS, TILE_N = WIDTH * PANELS, TILE_K = 128;
constexpr int SEGMENTS = SEGMENT ? TILE_N / (SEGMENT ? SEGMENT : 1) : 0;
constexpr int BAND = 8 * TILE_M;  // rows whose tiles run side by side, so that they share w in L2
constexpr int COPIERS = EXPERTS ? 128 : 32;
constexpr bool NEEDS_REGISTERS = CONSUMERS == 2 && (SLABS * TILE_N + WIDTH) / 2 > 128;

// Shared memory. Whatever is swizzled comes first, to stay aligned to 1024 bytes.
constexpr int X_BYTES = TILE_M * TILE_K, W_BYTES = TILE_N * TILE_K, SCALE_BYTES = 4 * (TILE_M + 16);
constexpr int OUT_ROW_BYTES = 2 * TILE_N + (EXPERTS ? 16 : 0);  // padded in place of a swizzle
constexpr int X_RING = 0, W_RING = X_RING + STAGES * X_BYTES, OUT_TILE = W_RING + STAGES * W_BYTES;
constexpr int SCALE_RING = OUT_TILE + TILE_M * OUT_ROW_BYTES;
constexpr int FULL = SCALE_RING + STAGES * SCALE_BYTES, EMPTY = FULL + 8 * STAGES, STARTS = EMPTY + 8 * STAGES;

extern __shared__ __align__(1024) u8 shared[];

struct Arguments {
  const u8* x;
  const float *x_scales, *w_scales;
  const u16* bias;
  const int *order, *starts;
  const float* row_weights;
  u16* out;
  i64 x_stride, x_scale_row, x_scale_column;
  int m, n, k, block_n, block_k, experts, spread;
};

struct Tile {
  int expert, row, stop, column;
};

// A block's tiles in turn. Rows fall into groups (experts, or bands), and a group's tiles go column by column.
class Tiles {
  int index = blockIdx.x, group = 0;

  static INLINE int first_row(const Arguments& p, int group) {
    return EXPERTS ? reinterpret_cast<const int*>(shared + STARTS)[group] : min(group * BAND, p.m);
  }

 public:
  INLINE bool next(const Arguments& p, Tile& tile) {
    const int columns = (p.n + TILE_N - 1) / TILE_N;
    for (; EXPERTS ? group < p.experts : group * BAND < p.m; ++group) {
      const int start = first_row(p, group), stop = first_row(p, group + 1);
      const int rows = (stop - start + TILE_M - 1) / TILE_M;
      if (index < rows * columns) {
        tile = {EXPERTS ? group : 0, start + index % rows * TILE_M, stop, index / rows * TILE_N};
        index += gridDim.x;
        return true;
      }
      index -= rows * columns;
    }
    return false;
  }
};

// A place in the ring. The parity flips on each lap.
struct Stage {
  u32 index = 0, parity = 0;

  INLINE void advance() {
    if (++index == STAGES) index = 0, parity ^= 1;
  }
};

INLINE const float* scale_row(const Arguments& p, int expert, int column) {
  const int rows = (p.n + p.block_n - 1) / p.block_n, columns = (p.k + p.block_k - 1) / p.block_k;
  return p.w_scales + (i64(expert) * rows + min(column, p.n - 1) / p.block_n) * columns;
}

// Rows past the tile's end repeat its last. Their results are never stored.
INLINE int row_of_x(const Arguments& p, const Tile& tile, int offset) {
  const int row = min(tile.row + offset, tile.stop - 1);
  return EXPERTS ? u32(p.order[row]) / u32(p.spread) : row;
}

// ---- The producer

INLINE void request_boxes(const TensorMap& x_map, const TensorMap& w_map, u32 base, const Stage& stage,
                          int x_row, int w_row, int k) {
  const u32 full = base + FULL + 8 * stage.index, x_tile = base + X_RING + stage.index * X_BYTES;
  arrive_expecting(full, W_BYTES + (EXPERTS ? 0 : X_BYTES));
  load_box(base + W_RING + stage.index * W_BYTES, w_map, k, w_row, full);
  if (!EXPERTS) load_box(x_tile, x_map, k, x_row, full);
}

INLINE void produce_boxes(const Arguments& p, const TensorMap& x_map, const TensorMap& w_map, u32 base) {
  Stage stage;
  Tile tile;
  for (Tiles tiles; tiles.next(p, tile);) {
    for (int k = 0; k < p.k; k += TILE_K, stage.advance()) {
      wait_barrier(base + EMPTY + 8 * stage.index, stage.parity ^ 1);
      request_boxes(x_map, w_map, base, stage, tile.row, tile.column, k);
    }
  }
}

// The scales, and with experts also x and the request for w.
INLINE void produce_copies(const Arguments& p, const TensorMap& w_map, u32 base, int thread) {
  constexpr int SCALES = (TILE_M + COPIERS - 1) / COPIERS, GATHERED = EXPERTS ? TILE_M / 16 : 1;
  Stage stage;
  Tile tile;
  for (Tiles tiles; tiles.next(p, tile);) {
    int scaled[SCALES], gathered[GATHERED];
#pragma unroll
    for (int i = 0; i < SCALES; ++i) scaled[i] = row_of_x(p, tile, thread + i * COPIERS);
#pragma unroll
    for (int i = 0; i < GATHERED; ++i) gathered[i] = row_of_x(p, tile, thread / 8 + 16 * i);
    const float* w_scales = scale_row(p, tile.expert, tile.column + thread * SEGMENT);
    const float* x_scales = p.x_scales;
    const bool w_scale_changes = p.block_k < p.k;

#pragma unroll 1
    for (int k = 0; k < p.k; k += TILE_K, x_scales += p.x_scale_column, stage.advance()) {
      wait_barrier(base + EMPTY + 8 * stage.index, stage.parity ^ 1);
      if (EXPERTS) {
        if (thread == 0) request_boxes(w_map, w_map, base, stage, 0, tile.expert * p.n + tile.column, k);
        // Eight threads to a row, which swizzle its 16-byte pieces as TMA would.
        const int piece = thread % 8, row = thread / 8, column = k + 16 * piece;
        const u32 target = base + X_RING + stage.index * X_BYTES + row * TILE_K + 16 * (piece ^ row % 8);
        const u8* source = p.x + (column < p.k ? column : 0);
#pragma unroll
        for (int i = 0; i < GATHERED; ++i)
          copy_16_bytes_or_zeros(target + 16 * i * TILE_K, offset_by(source, gathered[i], p.x_stride), column < p.k);
      }
      const u32 scales = base + SCALE_RING + stage.index * SCALE_BYTES + 4 * thread;
#pragma unroll
      for (int i = 0; i < SCALES; ++i)
        if (thread + i * COPIERS < TILE_M)
          copy_float(scales + 4 * i * COPIERS, offset_by(x_scales, scaled[i], 4 * p.x_scale_row));
      if (thread < SEGMENTS) copy_float(scales + 4 * TILE_M, w_scales + (w_scale_changes ? k / TILE_K : 0));
      arrive_when_copied(base + FULL + 8 * stage.index);
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// ---- The consumers
//
// Of a slab, a warp has 16 rows. A thread has rows lane / 4 and that plus 8, and of every 8 columns the two
// at 2 * (lane % 4). So value i is in its row i / 2 % 2, and in the group of columns i / 4.

using Totals = float[SLABS][TILE_N / 2];

// sum = a (64 rows) times b (2 * COUNT rows), over 128 e4m3 values. The instruction names each register, so
// the launcher writes WGMMA_ARGUMENTS and WGMMA_OUTPUTS for the tile's width.
template <int COUNT>
INLINE void multiply_rows(float (&sum)[COUNT], u32 a, u32 b) {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#define STEP(index, keep_sum)                                                   \
  asm volatile("wgmma.mma_async.sync.aligned." WGMMA_ARGUMENTS ", " #keep_sum ", 1, 1;" \
               : WGMMA_OUTPUTS : "l"(describe_rows(a) + 2 * index), "l"(describe_rows(b) + 2 * index))
  STEP(0, 0);
  STEP(1, 1);
  STEP(2, 1);
  STEP(3, 1);
#undef STEP
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(sum[i])::"memory");  // no use may move above the wait
}

INLINE void release(u32 base, const Stage& stage, int lane) {
  if (lane == 0) arrive(base + EMPTY + 8 * stage.index);
}

INLINE void add_stage(Totals& totals, u32 base, const Stage& stage, int first_row, int warp, int lane) {
  wait_barrier(base + FULL + 8 * stage.index, stage.parity);
  if (EXPERTS) fence_async_proxy();
  const u32 scales = base + SCALE_RING + stage.index * SCALE_BYTES;
#pragma unroll
  for (int piece = 0; piece < SLABS * PANELS; ++piece) {
    const int slab = piece / PANELS, first_column = piece % PANELS * WIDTH, row = first_row + 64 * slab;
    constexpr int SPAN = SEGMENT && SEGMENT < WIDTH ? SEGMENT : WIDTH;
    float x_scale[2], w_scale[WIDTH / SPAN], product[WIDTH / 2];
#pragma unroll
    for (int i = 0; i < 2; ++i) x_scale[i] = load_shared(scales + 4 * (row + 16 * warp + 8 * i + lane / 4));
#pragma unroll
    for (int i = 0; i < WIDTH / SPAN; ++i)
      w_scale[i] = SEGMENT ? load_shared(scales + 4 * (TILE_M + (first_column + i * SPAN) / max(SEGMENT, 1))) : 1;

    multiply_rows(product, base + X_RING + stage.index * X_BYTES + row * TILE_K,
                  base + W_RING + stage.index * W_BYTES + first_column * TILE_K);
    if (piece == SLABS * PANELS - 1) release(base, stage, lane);
#pragma unroll
    for (int i = 0; i < WIDTH / 2; ++i)
      totals[slab][first_column / 2 + i] += product[i] * (x_scale[i / 2 % 2] * w_scale[i / 4 * 8 / SPAN]);
  }
}

// What differs from column to column: scales that are one for each, and the bias.
INLINE void finish_columns(Totals& totals, const Arguments& p, const Tile& tile, int lane) {
  if (SEGMENT && !p.bias) return;
  const float* first_scale = scale_row(p, tile.expert, 0);
#pragma unroll
  for (int i = 0; i < TILE_N / 4; ++i) {
    const int column = min(tile.column + i / 2 * 8 + lane % 4 * 2 + i % 2, p.n - 1);
    const float scale = SEGMENT ? 1 : first_scale[column];
    const float bias = p.bias ? widen(p.bias[column]) : 0;
#pragma unroll
    for (int j = 0; j < 2 * SLABS; ++j) {
      float& total = totals[j / 2][i / 2 * 4 + j % 2 * 2 + i % 2];
      total = total * scale + bias;
    }
  }
}

// Each warp sends its own 16 rows, so no warp waits for another. `pair` is the output row of lane % 16.
INLINE void store_rows(float (&totals)[TILE_N / 2], const Arguments& p, const TensorMap& out_map, u32 base,
                       const Tile& tile, int first_row, int pair, int lane) {
  const u32 rows = base + OUT_TILE + first_row * OUT_ROW_BYTES;
  float weight[2] = {1, 1};
  if (EXPERTS && p.row_weights) {
    const float own = p.row_weights[pair];
    for (int i = 0; i < 2; ++i) weight[i] = __shfl_sync(~0u, own, 8 * i + lane / 4);
  }
#pragma unroll
  for (int column = 0; column < TILE_N; column += 16) {
    u32 pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      pairs[i] = round_pair(totals[column / 2 + 2 * i] * weight[i % 2], totals[column / 2 + 2 * i + 1] * weight[i % 2]);
    u32 offset = lane % 16 * OUT_ROW_BYTES + 2 * column + lane / 16 * 16;
    if (!EXPERTS) {
      // Boxes of 16 rows by STORE_WIDTH, each under the swizzle that is as wide as its rows.
      const u32 within = 2 * (lane % 16 * STORE_WIDTH + column % STORE_WIDTH) + lane / 16 * 16;
      offset = column / STORE_WIDTH * (32 * STORE_WIDTH) + (within ^ (within / 128 % (STORE_WIDTH / 8) * 16));
    }
    store_matrices(rows + offset, pairs);
  }
  fence_async_proxy();
  __syncwarp();
  if (EXPERTS) {
    if (lane < 16 && tile.row + first_row + lane < tile.stop)
      store_bytes(p.out + i64(pair) * p.n + tile.column, rows + lane * OUT_ROW_BYTES,
                  2 * min(TILE_N, p.n - tile.column));
  } else if (lane == 0 && tile.row + first_row < p.m) {
#pragma unroll
    for (int column = 0; column < TILE_N; column += STORE_WIDTH)
      if (tile.column + column < p.n)
        store_box(out_map, tile.column + column, tile.row + first_row, rows + 32 * column);
  }
  commit_stores();
}

INLINE void consume(const Arguments& p, const TensorMap& out_map, u32 base, int consumer, int warp, int lane) {
  const int first_row = 64 * SLABS * consumer;
  Stage stage;
  Tile tile;
  for (Tiles tiles; tiles.next(p, tile);) {
    int pairs[SLABS] = {};
#pragma unroll
    for (int slab = 0; EXPERTS && slab < SLABS; ++slab)
      pairs[slab] = p.order[min(tile.row + first_row + 64 * slab + 16 * warp + lane % 16, tile.stop - 1)];

    Totals totals = {};
#pragma unroll 1
    for (int k = 0; k < p.k; k += TILE_K, stage.advance()) {
      if (tile.row + first_row < tile.stop) {
        add_stage(totals, base, stage, first_row, warp, lane);
      } else {  // with no rows, it leaves the tensor cores to the other consumer
        wait_barrier(base + FULL + 8 * stage.index, stage.parity);
        __syncwarp();
        release(base, stage, lane);
      }
    }
    finish_columns(totals, p, tile, lane);
    wait_until_stores_have_read();
    __syncwarp();
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab)
      store_rows(totals[slab], p, out_map, base, tile, first_row + 64 * slab + 16 * warp, pairs[slab], lane);
  }
  wait_until_stores_have_read();
}

extern "C" __global__ void __launch_bounds__(128 * (CONSUMERS + 1), 1)
sm90_gemm(const __grid_constant__ TensorMap x_map, const __grid_constant__ TensorMap w_map,
          const __grid_constant__ TensorMap out_map, const u8* x, const float* x_scales, const float* w_scales,
          const u16* bias, const int* order, const int* starts, const float* row_weights, u16* out, i64 x_stride,
          i64 x_scale_row, i64 x_scale_column, i64 m, i64 n, i64 k, i64 block_n, i64 block_k, i64 experts, i64 spread) {
  const Arguments p{x, x_scales, w_scales, bias, order, starts, row_weights, out, x_stride, x_scale_row, x_scale_column,
                    int(m), int(n), int(k), int(block_n), int(block_k), int(experts), int(spread)};
  const u32 base = __cvta_generic_to_shared(shared);
  // Through a shuffle, the compiler knows that the whole warp agrees, and keeps descriptors in uniform registers.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;

  let_next_kernel_start();
  if (threadIdx.x == 0) {
    prefetch_map(w_map);
    if (!EXPERTS) prefetch_map(x_map), prefetch_map(out_map);
    for (int stage = 0; stage < STAGES; ++stage) {
      init_barrier(base + FULL + 8 * stage, 1 + COPIERS);
      init_barrier(base + EMPTY + 8 * stage, 4 * CONSUMERS);
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    fence_async_proxy();
  }
  if (EXPERTS) {
    wait_for_earlier_kernels();
    for (int i = threadIdx.x; i <= p.experts; i += blockDim.x) reinterpret_cast<int*>(shared + STARTS)[i] = starts[i];
  }
  __syncthreads();
  wait_for_earlier_kernels();

  if (warp < 4) {
    if (NEEDS_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (EXPERTS || warp == 1)
      produce_copies(p, w_map, base, threadIdx.x % COPIERS);
    else if (threadIdx.x == 0)
      produce_boxes(p, x_map, w_map, base);
    __syncwarp();
  } else {
    if (NEEDS_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    consume(p, out_map, base, warp / 4 - 1, warp % 4, lane);
  }
}
