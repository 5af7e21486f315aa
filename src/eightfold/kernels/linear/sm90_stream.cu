// Weight-streaming GEMM for few tokens on Hopper, for one weight or for experts.
//
// out[M, N] = x[M, K] @ (w[N, K] * w_scales).T + bias
//
// The weights' bytes set the pace, so everything here serves to keep memory busy:
//
//  - A block takes half an SM, so the next launch is resident while this one runs. It fills its ring with weights
//    before it waits for its input, and so reads through the launch border and any small kernel between.
//  - The weight is wgmma's tall operand, and the tokens its narrow one. A tile is any multiple of 8 rows, to share
//    N evenly; the instruction reads 64, and the rest of its result is dropped.
//  - No thread ever touches a weight. A bfloat16 x is cut into two e4m3 terms, which hold its eight bits exactly,
//    and each term is a column of its own.
//  - A cluster splits K, and adds its parts through distributed shared memory in a fixed order.
//
// With NORM, x is (x + residual) * norm. The RMS is a factor on a whole row of the result, so it can wait until
// the end. With GATED, a tile interleaves rows of the weight's two halves, and the result is silu(gate) * up.
// With experts, `order` lists the output rows by expert, output row m takes row m / spread of x, and blocks persist.
//
// Other macros: TOKENS and ROWS (of a tile); DEPTH (steps of 128 of K in a stage); STAGES; SPLITS; LOADERS (warps
// that bring x); FP8_X; BLOCK_SCALES (else a row has one scale); CONSTANT_WEIGHT; EXPERTS (the most; or 0); BFLOAT16.

#include "sm90.cuh"

constexpr int STEP = 128, SLABS = (ROWS + 63) / 64, COLUMNS = FP8_X ? TOKENS : 2 * TOKENS;
constexpr int HALVES = GATED ? 2 : 1, TILE_N = ROWS / HALVES;

// Shared memory. Weights lie as [8-row group][step][row], and x as [step][column]. Their scales follow suit.
constexpr int W_BYTES = ROWS * DEPTH * STEP, X_BYTES = COLUMNS * DEPTH * STEP;
constexpr int W_SCALES = ROWS / 8 * DEPTH, SCALE_BYTES = 4 * (32 + COLUMNS * DEPTH);
constexpr int W_RING = 0, X_RING = W_RING + STAGES * W_BYTES, SCALE_RING = X_RING + STAGES * X_BYTES;
constexpr int FULL = SCALE_RING + STAGES * SCALE_BYTES, EMPTY = FULL + 8 * STAGES;
// Finished sums as [token][row], and after each token's its sum of squares. A block with one tile reuses the ring.
constexpr int SUMS = EXPERTS ? EMPTY + 8 * STAGES : 0, SQUARES = 64 * SLABS, SUMS_STRIDE = SQUARES + (FP8_X ? 4 : 8);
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
};

// Every warp works this out for itself, with the experts shared among its lanes. False past the last tile.
INLINE bool find_tile(const Arguments& p, int turn, int lane, Tile& tile) {
  const int columns = (p.n / HALVES + TILE_N - 1) / TILE_N, stages = p.k / (STEP * DEPTH);
  if (!EXPERTS) {
    const int split = blockIdx.x % SPLITS;
    tile = {0, 0, p.m, int(blockIdx.x / SPLITS * TILE_N), split * stages / SPLITS * DEPTH,
            (split + 1) * stages / SPLITS * DEPTH};
    return turn == 0;
  }
  constexpr int OWN = (EXPERTS + 31) / 32;
  const int index = blockIdx.x + turn * gridDim.x;
  int starts[OWN + 1], own = 0;
#pragma unroll
  for (int i = 0; i <= OWN; ++i) starts[i] = p.starts[min(lane * OWN + i, p.experts)];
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
  tile = {__shfl_sync(~0u, expert, owner), __shfl_sync(~0u, row, owner), min(__shfl_sync(~0u, stop - row, owner), TOKENS),
          index % columns * TILE_N, 0, stages * DEPTH};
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

// ---- One warp asks for weights

INLINE void load_weights(u32 target, const TensorMap& map, int step, int group, u32 barrier) {
  constexpr u64 EVICT_FIRST = 0x12F0000000000000;  // they are read once, and must not push activations out of L2
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {0, 0, %2, 0, %3}], [%4], %5;" ::"r"(target), "l"(&map), "r"(step), "r"(group), "r"(barrier),
      "l"(EVICT_FIRST) : "memory");
}

// A weight that the kernel before may still be writing can only be asked into L2, which is never stale.
INLINE void prefetch_weights(const Arguments& p, const TensorMap& map, int lane) {
  Tile tile;
  find_tile(p, 0, lane, tile);
  const int step = tile.first_step + lane * DEPTH;
  if (lane < PREFETCH && step < tile.stop_step)
    asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {0, 0, %1, 0, %2}];" ::"l"(&map), "r"(step),
                 "r"(tile.column / 8));
}

INLINE void bring_weights(const Arguments& p, const TensorMap& map, u32 base, int lane) {
  if (!EXPERTS && !CONSTANT_WEIGHT) prefetch_weights(p, map, lane);
  if (EXPERTS || !CONSTANT_WEIGHT) wait_for_earlier_kernels();
  Stage stage;
  Tile tile;
  for (int turn = 0; find_tile(p, turn, lane, tile); ++turn) {
    const int group = lane / DEPTH, row = tile.column + group / HALVES * 8 + group % HALVES * (p.n / 2);
    const float* scales = scales_of_row(p, tile.expert, row) + lane % DEPTH;
#pragma unroll 1
    for (int step = tile.first_step; step < tile.stop_step; step += DEPTH, stage.advance()) {
      const u32 full = base + FULL + 8 * stage.index;
      wait_barrier(base + EMPTY + 8 * stage.index, stage.parity ^ 1);
      if (lane == 0) {
        arrive_expecting(full, W_BYTES);
        load_weights(base + stage.w(), map, step, tile.expert * (p.n / 8) + tile.column / 8, full);
      }
      if (BLOCK_SCALES && lane < W_SCALES) copy_float(base + stage.w_scale(0, lane), scales + step);
      arrive_when_copied(full);
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// ---- The loaders bring x

// The map's box has just M rows, as TMA is slower to fill in rows that do not exist than to read real ones.
INLINE void bring_codes(const Arguments& p, const TensorMap& map, u32 base, int lane) {
  Stage stage;
  Tile tile;
  find_tile(p, 0, lane, tile);
#pragma unroll 1
  for (int step = tile.first_step; step < tile.stop_step; step += DEPTH, stage.advance()) {
    const u32 full = base + FULL + 8 * stage.index;
    wait_barrier(base + EMPTY + 8 * stage.index, stage.parity ^ 1);
    if (lane == 0) {
      arrive_expecting(full, DEPTH * STEP * p.m);
#pragma unroll
      for (int i = 0; i < DEPTH; ++i) load_box(base + stage.x(i), map, (step + i) * STEP, 0, full);
    }
#pragma unroll
    for (int first = 0; first < TOKENS * DEPTH; first += 32) {
      const int token = (first + lane) / DEPTH, i = (first + lane) % DEPTH;
      const float* scale = p.x_scales + i64(token) * p.x_scale_row + i64(step + i) * p.x_scale_column;
      if (token < p.m) copy_float(base + stage.x_scale(i, token), scale);
    }
    arrive_when_copied(full);
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// Eight bfloat16 values from each half of a step, so that the lanes of one load read whole sectors.
struct Sixteen {
  u32 pairs[8];

  static INLINE Sixteen load(const u16* source) {
    const uint4 a = *reinterpret_cast<const uint4*>(source), b = *reinterpret_cast<const uint4*>(source + STEP / 2);
    return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
  }
  INLINE void store(u16* target) const {
    *reinterpret_cast<uint4*>(target) = {pairs[0], pairs[1], pairs[2], pairs[3]};
    *reinterpret_cast<uint4*>(target + STEP / 2) = {pairs[4], pairs[5], pairs[6], pairs[7]};
  }
};

struct Fetched {
  Sixteen x, residual, norm;
};

INLINE Fetched fetch(const Arguments& p, i64 row, int k, bool exists) {
  Fetched values = {};
  if (exists) values.x = Sixteen::load(p.x + row + k);
  if (exists && NORM) values.residual = Sixteen::load(p.residual + row + k), values.norm = Sixteen::load(p.norm + k);
  return values;
}

INLINE float low_of(u32 pair) { return __uint_as_float(pair << 16); }
INLINE float high_of(u32 pair) { return __uint_as_float(pair & 0xFFFF0000); }

// Leaves x + residual in `residual`, and that times the norm's weight in `x`. Returns the step's sum of squares.
INLINE float add_and_weigh(Fetched& values) {
  float squares[2] = {};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    u32& sum = values.residual.pairs[i];
    asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(sum) : "r"(values.x.pairs[i]));
    asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(values.x.pairs[i]) : "r"(sum), "r"(values.norm.pairs[i]));
    squares[0] += low_of(sum) * low_of(sum), squares[1] += high_of(sum) * high_of(sum);
  }
  float total = squares[0] + squares[1];
#pragma unroll
  for (int distance = 1; distance < 8; distance *= 2) total += __shfl_xor_sync(~0u, total, distance);
  return total;
}

// x = scale * (first + second / 16). The scale is a power of two, so this is exact down to 2^-13 of the step's
// largest value. It is infinite if that is not finite.
INLINE float cut_in_two(const Sixteen& x, u32 (&first)[4], u32 (&second)[4]) {
  u32 largest = x.pairs[0];
#pragma unroll
  for (int i = 1; i < 8; ++i) asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(largest) : "r"(x.pairs[i]));
  u32 exponent = max(max(largest & 0x7F800000, largest << 16 & 0x7F800000), 8u << 23);
#pragma unroll
  for (int distance = 1; distance < 8; distance *= 2) exponent = max(exponent, __shfl_xor_sync(~0u, exponent, distance));
  const float inverse = __uint_as_float(((254u + 7) << 23) - exponent);  // brings the largest to [128, 256)

  u16 codes[2][8];
#pragma unroll
  for (int i = 0; i < 8; ++i)
    asm("{ .reg .b32 value, rounded, sixteen;\n"
        "cvt.rn.f16x2.f32 value, %3, %2;\n"
        "cvt.rn.satfinite.e4m3x2.f16x2 %0, value;\n"
        "cvt.rn.f16x2.e4m3x2 rounded, %0;\n"
        "sub.f16x2 value, value, rounded;\n"
        "mov.b32 sixteen, 0x4C004C00;\n"
        "mul.f16x2 value, value, sixteen;\n"
        "cvt.rn.satfinite.e4m3x2.f16x2 %1, value; }"
        : "=h"(codes[0][i]), "=h"(codes[1][i]) : "f"(low_of(x.pairs[i]) * inverse), "f"(high_of(x.pairs[i]) * inverse));
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    asm("mov.b32 %0, {%1, %2};" : "=r"(first[i]) : "h"(codes[0][2 * i]), "h"(codes[0][2 * i + 1]));
    asm("mov.b32 %0, {%1, %2};" : "=r"(second[i]) : "h"(codes[1][2 * i]), "h"(codes[1][2 * i + 1]));
  }
  return __uint_as_float(exponent) * 0x1p-7f;
}

INLINE void place(Fetched& values, const Stage& stage, int step, int token, int lane) {
  const float squares = NORM ? add_and_weigh(values) : 0;
  u32 terms[2][4];
  const float scale = cut_in_two(values.x, terms[0], terms[1]);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int term = i / 2, half = i % 2, column = 2 * token + term, k = half * STEP / 2 + 8 * (lane % 8);
    const u32 swizzled = column * STEP + (k ^ column % 8 * 16);  // as TMA would
    at<uint2>(stage.x(step) + swizzled) = {terms[term][2 * half], terms[term][2 * half + 1]};
  }
  if (lane % 8 == 0) at<float2>(stage.x_scale(step, 2 * token)) = {scale, squares};
}

// A warp takes one step of four tokens at a time, eight lanes to a token. With few tokens, warps take turns at steps.
// Each passes through every stage even so, as one that fell a lap behind would misread the parity.
INLINE void bring_floats(const Arguments& p, u32 base, int loader, int lane) {
  Stage stage;
  Tile tile;
  for (int turn = 0; find_tile(p, turn, lane, tile); ++turn) {
    const int spread = TOKENS > 8 && tile.tokens > 8 ? 2 : TOKENS > 4 && tile.tokens > 4;  // log2 of warps to a step
    const int token = 4 * (loader % (1 << spread)) + lane / 8, stride = LOADERS >> spread, k = 8 * (lane % 8);
    const bool live = token < tile.tokens;
    const i64 row = i64(EXPERTS && live ? u32(p.order[tile.row + token]) / u32(p.spread) : token) * p.x_stride;
    int step = tile.first_step, next = step + (loader >> spread);
    const auto pass_stages_before_next = [&] {
#pragma unroll 1
      for (; step + DEPTH <= min(next, tile.stop_step); step += DEPTH, stage.advance()) {
        wait_barrier(base + EMPTY + 8 * stage.index, stage.parity ^ 1);
        __syncwarp();
        if (lane == 0) arrive(base + FULL + 8 * stage.index);
      }
    };
    Fetched fetched[AHEAD];
#pragma unroll
    for (int i = 0; i < AHEAD; ++i)
      fetched[i] = fetch(p, row, (next + i * stride) * STEP + k, live && next + i * stride < tile.stop_step);
    pass_stages_before_next();
#pragma unroll 1
    while (next < tile.stop_step) {
#pragma unroll
      for (int i = 0; i < AHEAD && next < tile.stop_step; ++i) {
        wait_barrier(base + EMPTY + 8 * stage.index, stage.parity ^ 1);
        place(fetched[i], stage, next - step, token, lane);
        if (NORM && live && tile.column == 0) fetched[i].residual.store(p.new_residual + row + next * STEP + k);
        const int later = next + AHEAD * stride;
        fetched[i] = fetch(p, row, later * STEP + k, live && later < tile.stop_step);
        next += stride;
        pass_stages_before_next();
      }
    }
  }
}

// ---- One warpgroup multiplies
//
// Of a slab, a warp has 16 rows. A thread has rows lane / 4 and that plus 8, and of every 8 columns the two at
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

// Those of one slab at one step. With NORM, a token's two are its scale and its sum of squares.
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

// ---- The end of a tile. Sums go through shared memory, which turns them and lets a cluster add them.

INLINE void meet_in_block() { asm volatile("bar.sync 1, 128;" ::: "memory"); }

// The other warps have left by now, and are not waited for. A fence on all of memory would be far slower.
INLINE void meet_in_cluster() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;\n"
               "barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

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
  const u32 offset = SUMS + 4 * (token * SUMS_STRIDE + row);
  float4 parts[SPLITS];
#pragma unroll
  for (int split = 0; split < SPLITS; ++split) {
    float4& part = parts[split];
    if (SPLITS == 1)
      part = at<float4>(offset);
    else
      asm volatile("{ .reg .b32 there; mapa.shared::cluster.u32 there, %4, %5;\n"
                   "ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [there]; }"
                   : "=f"(part.x), "=f"(part.y), "=f"(part.z), "=f"(part.w) : "r"(base + offset), "r"(split));
  }
#pragma unroll
  for (const float4& part : parts) sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w;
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
    for (int i = 0; GATED && i < 4; ++i) {
      const float gate = rounded(out[i]);
      out[i] = __fdividef(gate, 1 + __expf(-gate)) * rounded(values[HALVES - 1][i]);
    }
    *reinterpret_cast<uint2*>(p.out + i64(out_row) * width + column) = {round_pair(out[0], out[1]),
                                                                        round_pair(out[2], out[3])};
  }
}

INLINE void consume(const Arguments& p, u32 base, int warp, int lane) {
  Stage stage;
  Tile tile;
  for (int turn = 0; find_tile(p, turn, lane, tile); ++turn) {
    const int pair = EXPERTS ? p.order[tile.row + min(lane % 16, tile.tokens - 1)] : 0;
    const float row_weight = EXPERTS && p.row_weights ? p.row_weights[pair] : 1;
    Totals totals = {};
#pragma unroll 1
    for (int step = tile.first_step; step < tile.stop_step; step += DEPTH, stage.advance())
      add_stage(totals, base, stage, warp, lane);
    meet_in_block();
    share_totals(totals, warp, lane);
    SPLITS > 1 ? meet_in_cluster() : meet_in_block();
    store_tile(p, base, tile, pair, row_weight);
  }
  // The others may still be reading this block's sums.
  if (SPLITS > 1) asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

extern "C" __global__ void __launch_bounds__(32 * (5 + LOADERS), 2)
#if SPLITS > 1
    __cluster_dims__(SPLITS)
#endif
sm90_stream(const __grid_constant__ TensorMap w_map, const __grid_constant__ TensorMap x_map, const u16* x,
            const u16* residual, const u16* norm, const u16* bias, const float* x_scales, const float* w_scales,
            const float* row_weights, const int* order, const int* starts, u16* out, u16* new_residual, i64 x_stride,
            i64 x_scale_row, i64 x_scale_column, i64 m, i64 n, i64 k, i64 block_n, i64 experts, i64 spread, float eps) {
  const Arguments p{x, residual, norm, bias, x_scales, w_scales, row_weights, order, starts, out, new_residual,
                    int(x_stride), int(x_scale_row), int(x_scale_column), int(m), int(n), int(k), int(block_n),
                    int(experts), int(spread), eps};
  const u32 base = __cvta_generic_to_shared(shared);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;

  if (!LATE) let_next_kernel_start();
  if (threadIdx.x == 0) {
    prefetch_map(w_map);
    if (FP8_X) prefetch_map(x_map);
    for (int stage = 0; stage < STAGES; ++stage) {
      init_barrier(base + FULL + 8 * stage, 1 + 32 + (FP8_X ? 1 + 32 : LOADERS));
      init_barrier(base + EMPTY + 8 * stage, 4);
    }
    fence_async_proxy();
  }
  __syncthreads();

  if (warp == 4) return bring_weights(p, w_map, base, lane);
  wait_for_earlier_kernels();
  if (LATE) let_next_kernel_start();
  if (warp < 4)
    consume(p, base, warp, lane);
  else if (FP8_X)
    bring_codes(p, x_map, base, lane);
  else
    bring_floats(p, base, warp - 5, lane);
}
