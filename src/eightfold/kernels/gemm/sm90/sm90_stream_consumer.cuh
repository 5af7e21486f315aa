// The warpgroup that empties the streaming GEMM's ring, and stores its results.

#include "activation.cuh"
#include "sm90_stream_layout.cuh"

// ---- Multiplying
//
// A warp has 16 of a slab's 64 rows. A thread has rows lane / 4 and that plus 8, and of every 8 columns the two at
// 2 * (lane % 4): two tokens, or the two terms of one.

constexpr int PAIRS = COLUMNS / 8, TOKENS_IN_PAIR = FP8_X ? 2 : 1, PIECES = DEPTH * SLABS;
constexpr int ROOM = (FP8_X ? 16 : 8) / PAIRS, AT_ONCE = ROOM < PIECES ? ROOM : PIECES;  // as registers allow

struct Totals {
  float values[SLABS][PAIRS][2][TOKENS_IN_PAIR], squares[PAIRS];
};

INLINE void start_product(float (&sum)[4 * PAIRS], u64 w, u64 x) {
#define QUARTER(index, keep_sum)                                                        \
  asm volatile("wgmma.mma_async.sync.aligned." WGMMA_ARGUMENTS ", " #keep_sum ", 1, 1;" \
               : WGMMA_OUTPUTS : "l"(w + 2 * index), "l"(x + 2 * index))
  QUARTER(0, 0);
  QUARTER(1, 1);
  QUARTER(2, 1);
  QUARTER(3, 1);
#undef QUARTER
}

// The scales of one slab at one step. With NORM, each token has two values: its scale and its sum of squares.
struct Scales {
  float w[2];
  float2 x[PAIRS];
};

INLINE void read_scales(Scales& scales, const Stage& stage, int step, int slab, int warp, int lane) {
#pragma unroll
  for (int row = 0; row < 2; ++row)
    scales.w[row] = BLOCK_SCALES ? at<float>(stage.w_scale(min(8 * slab + 2 * warp + row, ROWS / 8 - 1), step)) : 1;
#pragma unroll
  for (int pair = 0; pair < PAIRS; ++pair) scales.x[pair] = (&at<float2>(stage.x_scale(step, 0)) + lane % 4)[4 * pair];
}

INLINE void add_product(Totals& totals, float (&product)[4 * PAIRS], const Scales& scales, int slab) {
#pragma unroll
  for (int i = 0; i < 4 * PAIRS; ++i) asm volatile("" : "+f"(product[i]));  // no use may move above the wait
#pragma unroll
  for (int pair = 0; pair < PAIRS; ++pair) {
    if (NORM && slab == 0) totals.squares[pair] += scales.x[pair].y;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float left = product[4 * pair + 2 * row], right = product[4 * pair + 2 * row + 1];
      float* total = totals.values[slab][pair][row];
      total[0] += (FP8_X ? left : left + right * 0x1p-4f) * (scales.w[row] * scales.x[pair].x);
      if (FP8_X) total[1] += right * (scales.w[row] * scales.x[pair].y);
    }
  }
}

INLINE void add_stage(Totals& totals, u32 base, const Stage& stage, int warp, int lane) {
  wait_barrier(base + FULL + 8 * stage.index, stage.parity);
  if (!FP8_X) fence_async_proxy();  // in a loader it would wait for the loads that are under way
#pragma unroll
  for (int first = 0; first < PIECES; first += AT_ONCE) {
    const int count = min(AT_ONCE, PIECES - first);
    float products[AT_ONCE][4 * PAIRS];
    Scales scales[AT_ONCE];
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const int step = (first + i) / SLABS, slab = (first + i) % SLABS;
      start_product(products[i], describe_rows(base + stage.w() + (8 * slab * DEPTH + step) * 1024, DEPTH * 1024),
                    describe_rows(base + stage.x(step)));
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
#pragma unroll
    for (int i = 0; i < count; ++i) read_scales(scales[i], stage, (first + i) / SLABS, (first + i) % SLABS, warp, lane);
    __syncwarp();
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    if (first + count == PIECES && lane == 0) arrive(base + EMPTY + 8 * stage.index);
#pragma unroll
    for (int i = 0; i < count; ++i) add_product(totals, products[i], scales[i], (first + i) % SLABS);
  }
}

// ---- The end of a tile. Sums go through shared memory, which transposes them and lets a cluster add them.

INLINE void meet_in_block() { asm volatile("bar.sync 1, 128;" ::: "memory"); }

INLINE void share_totals(const Totals& totals, int warp, int lane) {
#pragma unroll
  for (int i = 0; i < PAIRS * TOKENS_IN_PAIR; ++i) {
    const int pair = i / TOKENS_IN_PAIR, token = (4 * pair + lane % 4) * TOKENS_IN_PAIR + i % TOKENS_IN_PAIR;
    float* sums = &at<float>(SUMS) + token * SUMS_STRIDE;
#pragma unroll
    for (int j = 0; j < 2 * SLABS; ++j)
      sums[j / 2 * 64 + 16 * warp + j % 2 * 8 + lane / 4] = totals.values[j / 2][pair][j % 2][i % TOKENS_IN_PAIR];
    if (NORM && threadIdx.x < 4) sums[SQUARES] = totals.squares[pair];
  }
}

INLINE void add_splits(float (&sums)[4], u32 base, int token, int row) {
  const float4 total = sum_in_cluster<SPLITS>(base + SUMS + 4 * (token * SUMS_STRIDE + row));
  sums[0] = total.x, sums[1] = total.y, sums[2] = total.z, sums[3] = total.w;
}

INLINE float rounded(float value) { return widen(round_pair(value, 0)); }

// A thread takes four columns of one token at a time. `pair` and `row_weight` are those of token lane % 16.
INLINE void store_tile(const Arguments& p, u32 base, const Tile& tile, int pair, float row_weight) {
  constexpr int FOURS = TILE_N / 4;
  const int width = p.n / HALVES, count = tile.tokens * FOURS;
#pragma unroll 1
  for (int first = (threadIdx.x / 32 * SPLITS + blockIdx.x % SPLITS) * 32; first < count; first += 128 * SPLITS) {
    const int index = first + threadIdx.x % 32, token = min(index, count - 1) / FOURS, offset = index % FOURS * 4;
    const int out_row = EXPERTS ? __shfl_sync(~0u, pair, token) : token, column = tile.column + offset;
    float factor = EXPERTS ? __shfl_sync(~0u, row_weight, token) : 1, values[HALVES][4] = {}, squares[4] = {};
    if (index >= count || column >= width) continue;
#pragma unroll
    for (int half = 0; half < HALVES; ++half)
      add_splits(values[half], base, token, (offset / 8 * HALVES + half) * 8 + offset % 8);
    if (NORM) add_splits(squares, base, token, SQUARES), factor = rsqrtf(squares[0] / p.k + p.eps);
#pragma unroll
    for (int i = 0; i < 4 * HALVES; ++i) {
      const int row = i / 4 * width + column + i % 4;
      float& value = values[i / 4][i % 4];
      value *= BLOCK_SCALES ? factor : factor * *scales_of_row(p, tile.expert, row);
      if (p.bias) value += widen(p.bias[row]);
    }
    float* out = values[0];
#pragma unroll
    for (int i = 0; GATED && i < 4; ++i) out[i] = gated(rounded(out[i]), rounded(values[HALVES - 1][i]));
    *reinterpret_cast<uint2*>(p.out + i64(out_row) * width + column) = {round_pair(out[0], out[1]),
                                                                        round_pair(out[2], out[3])};
  }
}

INLINE void consume(const Arguments& p, u32 base, int warp, int lane) {
  Stage stage;
  Tile tile;
  for (int turn = 0; find_tile(p, turn, lane, tile); ++turn) {
    const int pair = EXPERTS ? read_route(p.order + tile.row + min(lane % 16, tile.tokens - 1), turn) : 0;
    if (turn == 0) wait_for_earlier_kernels();
    const float row_weight = EXPERTS && p.row_weights ? p.row_weights[pair] : 1;
    Totals totals = {};
#pragma unroll 1
    for (int step = tile.first_step; step < tile.stop_step; step += DEPTH, stage.advance()) {
      if (LEAD_BYTES && (tile.stop_step - step) * ROWS * STEP <= LEAD_BYTES) let_next_kernel_start();
      add_stage(totals, base, stage, warp, lane);
    }
    meet_in_block();
    share_totals(totals, warp, lane);
    SPLITS > 1 ? meet_in_cluster() : meet_in_block();
    store_tile(p, base, tile, pair, row_weight);
  }
  // Even with no tile at all, this kernel must not end before the earlier ones do.
  if (EARLY_ROUTES) wait_for_earlier_kernels();
  // The others may still be reading this block's sums.
  if (SPLITS > 1) asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}
