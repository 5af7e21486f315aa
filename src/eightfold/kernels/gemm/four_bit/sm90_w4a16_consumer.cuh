// The warpgroups of Hopper's 4-bit GEMM that decode the weights, multiply, and store the results.
//
// A warp has 16 of its consumer's 64 weight rows. A thread has rows lane / 4 and that plus 8. Of every eight
// tokens, it has the two at 2 * (lane % 4).
//
// wgmma deals out the columns of K in the same way. But a sum may go in any order, and x comes with its columns
// reordered. So a thread instead decodes one quarter of a stage's columns, which lie side by side.

#pragma once

#include "activation.cuh"
#include "sm90_w4a16_layout.cuh"

constexpr int OWN_COLUMNS = STEP / 4;
constexpr int OWN_SPANS = SPAN < OWN_COLUMNS ? OWN_COLUMNS / SPAN : 1;
constexpr int BATCH = STEP / 2;  // the columns that are decoded while those before them are multiplied
constexpr int OWN_TOKENS = (TOKENS + 127) / 128;  // whose routes a thread looks up

template <bool NARROW>
INLINE void start_multiply(float (&sum)[TOKENS / 2], const u32 (&weights)[4], u64 x) {
#define START(ARGUMENTS, OUTPUTS)                                      \
  asm volatile("wgmma.mma_async.sync.aligned." ARGUMENTS ", 1, 1, 1, 0;" \
               : OUTPUTS : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "l"(x))
  if (NARROW)
    START(NARROW_WGMMA_ARGUMENTS, NARROW_WGMMA_OUTPUTS);
  else
    START(WGMMA_ARGUMENTS, WGMMA_OUTPUTS);
#undef START
}

template <int LATER>
INLINE void wait_for_multiplies() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LATER) : "memory");
}

INLINE float rounded(float value) { return widen(round_pair(value, 0)); }

class Consumer {
  const int consumer, warp, lane;
  const u32 tile_row;  // this thread's first. With GATED, two warps have gate rows, and two the same rows of up.
  Stage stage;
  float sum[TOKENS / 2];

  // ---- Multiplying

  struct alignas(OWN_COLUMNS / 2) OwnCodes {
    u32 words[OWN_COLUMNS / 8];
  };

  INLINE OwnCodes read_own_codes(u32 row) const {
    const u32 swizzle = 16 * (tile_row * RUNS / 8 % RUNS);
    return at<OwnCodes>(stage.w() + row * STEP / 2 + (lane % 4 * sizeof(OwnCodes) ^ swizzle));
  }

  // What a group's codes are decoded with, each as a pair.
  struct Group {
    u32 scale, offset;
  };

  // `row_start` is the index of the row's first scale. `column` counts from the start of the step.
  INLINE Group read_group(const Arguments& p, u32 row, u32 row_start, u32 step, u32 column) const {
    const u32 slot_start = row_start + step / SLOT_STEPS * SLOT_GROUPS;
    const u32 group = (step % SLOT_STEPS * STEP + column) / GROUP;
    const u32 scale = Scales::row(stage.slot, row) + Scales::skew(p.scales, slot_start) + SCALE_BYTES * group;
    const u32 zero_point = ZeroPoints::row(stage.slot, row) + ZeroPoints::skew(p.zero_points, slot_start) + group;
    return {scale_pair(scale_bits(shared + scale)), offset_pair(ZERO_POINTS ? shared[zero_point] : SYMMETRIC_ZERO_POINT)};
  }

  // A thread's two rows of a stage.
  struct Codes {
    OwnCodes rows[2];
    Group groups[2][OWN_SPANS];
  };

  INLINE Codes read_codes(const Arguments& p, u32 row_start, u32 step) const {
    Codes codes;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const u32 row = tile_row + 8 * r;
      codes.rows[r] = read_own_codes(row);
#pragma unroll
      for (int i = 0; i < OWN_SPANS; ++i) {
        const u32 column = u32(lane) % 4 * OWN_COLUMNS + i * SPAN;
        codes.groups[r][i] = read_group(p, row, row_start + 8 * r * p.groups(), step, column);
      }
    }
    return codes;
  }

  // Decodes and starts a batch, and then waits for the batch before it. `x` describes the whole stage.
  template <bool NARROW>
  INLINE void multiply_batch(const Codes& codes, u64 x, int first_column) {
    u32 weights[BATCH / 16][4];
#pragma unroll
    for (int i = 0; i < BATCH / 4; ++i) {
      const int r = i % 2;
      const int byte = first_column / 8 + i / 2;
      const Group& group = codes.groups[r][2 * byte / SPAN];
      u32& pair = weights[i / 4][i % 4];
      pair = multiply_pairs(decode(shared, codes.rows[r].words[byte / 4], byte % 4, group.offset), group.scale);
      asm volatile("" : "+r"(pair));  // or decoding would move between the multiplies
    }
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int i = 0; i < BATCH / 16; ++i) {
      const int column = first_column + 16 * i;
      const int bytes = column / X_BOX_COLUMNS * X_PANEL_BYTES + 2 * (column % X_BOX_COLUMNS);
      start_multiply<NARROW>(sum, weights[i], x + bytes / 16);
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    wait_for_multiplies<1>();
  }

  template <bool NARROW>
  INLINE void multiply_tile(const Arguments& p, const Tile& tile) {
    const u32 row_start = tile.weight_row(p, tile_row) * p.groups();
    u32 earlier_stage = 0;  // its "empty" barrier
#pragma unroll
    for (float& value : sum) value = 0;
#pragma unroll 1
    for (u32 step = tile.first_step; step < tile.stop_step; ++step, stage.advance()) {
      if (tile.starts_slot(step)) stage.advance_slot();
      wait_barrier(stage.full(), stage.parity);
      // Through a shuffle, the compiler knows that the whole warp agrees, and uses uniform registers.
      const u64 x = describe_rows(__shfl_sync(~0u, address_of(stage.x()), 0));
      const Codes codes = read_codes(p, row_start, step);
      multiply_batch<NARROW>(codes, x, 0);
      if (step > tile.first_step && lane == 0) arrive(earlier_stage);
      multiply_batch<NARROW>(codes, x, BATCH);
      earlier_stage = stage.empty();
    }
    wait_for_multiplies<0>();
#pragma unroll
    for (float& value : sum) asm volatile("" : "+f"(value)::"memory");  // no use may move above the wait
    if (lane == 0) arrive(earlier_stage);
  }

  // ---- The end of a tile. Sums go through shared memory, which transposes them and lets a cluster add them.
  //
  // Eight threads then store a token. Each has four neighbouring rows in either half of the consumer's 64.

  struct RowConstants {
    u32 first_output[2];
    float factor[2][4], bias[2][4];
  };

  struct Route {
    int out_row;
    float weight;
  };

  INLINE int thread() const { return 32 * warp + lane; }
  INLINE u32 sums_of(int token) const { return SUMS + consumer * SUMS_BYTES + 4 * SUMS_STRIDE * token; }
  INLINE void meet_in_consumer() const { asm volatile("bar.sync %0, 128;" ::"r"(2 + consumer) : "memory"); }

  // The bias and the global scales, which the end of the tile would otherwise wait for.
  INLINE void prefetch_row_constants(const Arguments& p, const Tile& tile) const {
    const u32 row = min(tile.weight_row(p, tile_row), u32(p.experts * p.n - 1));
    if (HAS_BIAS) prefetch(p.bias + row);
    if (GLOBAL_SCALE) prefetch(p.global_scales + row);
  }

  INLINE RowConstants read_row_constants(const Arguments& p, const Tile& tile) const {
    RowConstants rows;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 output = tile.first_output + 64 / HALVES * consumer + (GATED ? 0 : 32 * half) + 4 * (lane % 8);
      const i64 row = i64(tile.tokens.expert) * p.n + (GATED ? half * p.outputs() : 0) + min(output, p.outputs() - 4);
      rows.first_output[half] = output;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        rows.factor[half][i] = GLOBAL_SCALE ? p.global_scales[row + i] : 1;
        rows.bias[half][i] = HAS_BIAS ? widen(p.bias[row + i]) : -0.f;
      }
    }
    return rows;
  }

  INLINE void share_chunk(int first_token, const Route (&routes)[OWN_TOKENS]) const {
#pragma unroll
    for (int i = 0; i < CHUNK / 2; ++i) {
      const int token = i / 4 * 8 + 2 * (lane % 4) + i % 2;
      const int row = 16 * warp + i / 2 % 2 * 8 + lane / 4;
      at<float>(sums_of(token) + 4 * row) = sum[first_token / 2 + i];
    }
    const u32 own_token = thread() - first_token % 128;
    if (GROUPED && own_token < CHUNK) at<Route>(sums_of(own_token) + 4 * 64) = routes[first_token / 128];
  }

  INLINE void store_token(const Arguments& p, const RowConstants& rows, int token, const Route& route) const {
    float values[2][4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float4 total = sum_in_cluster<SPLITS>(address_of(sums_of(token) + 4 * (32 * half + 4 * (lane % 8))));
      const float totals[4] = {total.x, total.y, total.z, total.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) values[half][i] = (totals[i] * rows.factor[half][i] + rows.bias[half][i]) * route.weight;
    }
#pragma unroll
    for (int i = 0; GATED && i < 4; ++i) values[0][i] = gated(rounded(values[0][i]), rounded(values[1][i]));
#pragma unroll
    for (int half = 0; half < 2 / HALVES; ++half) {
      const uint2 pairs = {round_pair(values[half][0], values[half][1]), round_pair(values[half][2], values[half][3])};
      u16* target = p.out + i64(route.out_row) * p.outputs() + rows.first_output[half];
      if (rows.first_output[half] < p.outputs()) *reinterpret_cast<uint2*>(target) = pairs;
    }
  }

  INLINE void store_tile(const Arguments& p, const Tile& tile, const Route (&routes)[OWN_TOKENS]) const {
    const RowConstants rows = read_row_constants(p, tile);
    const int tokens = tile.tokens.stop - tile.tokens.first;
    if (SPLITS > 1) asm volatile("bar.sync 1, %0;" ::"n"(128 * CONSUMERS) : "memory");  // all have left the rings
#pragma unroll
    for (int first = 0; first < TOKENS; first += CHUNK) {
      if (first >= tokens) break;
      if (SPLITS == 1) meet_in_consumer();
      share_chunk(first, routes);
      if (SPLITS > 1)
        meet_in_cluster();
      else
        meet_in_consumer();
#pragma unroll
      for (int pass = 0; pass < CHUNK; pass += 16 * SPLITS) {
        const int token = pass + thread() / 8 * SPLITS + blockIdx.x % SPLITS;
        if (token < min(CHUNK, tokens - first)) {
          const Route in_order = {tile.tokens.first + first + token, 1};
          store_token(p, rows, token, GROUPED ? at<Route>(sums_of(token) + 4 * 64) : in_order);
        }
        __syncwarp();
      }
    }
  }

  static INLINE u32 first_row_of_warp(int consumer, int warp) {
    if (!GATED) return 64 * consumer + 16 * warp;
    const int half = warp / 2;
    return half * TILE_OUTPUTS + 32 * consumer + 16 * (warp % 2);
  }

 public:
  INLINE Consumer(int consumer, int warp, int lane)
      : consumer(consumer), warp(warp), lane(lane), tile_row(first_row_of_warp(consumer, warp) + lane / 4) {}

  INLINE void run(const Arguments& p) {
    Tile tile;
    for (BlockTiles tiles(p); tiles.next(tile);) {
      prefetch_row_constants(p, tile);
      Route routes[OWN_TOKENS];
#pragma unroll
      for (int i = 0; GROUPED && i < OWN_TOKENS; ++i) routes[i].out_row = tile.tokens[128 * i + thread()];
      if (tile.is_narrow())
        multiply_tile<true>(p, tile);
      else
        multiply_tile<false>(p, tile);
#pragma unroll
      for (int i = 0; GROUPED && i < OWN_TOKENS; ++i)
        routes[i].weight = p.row_weights && routes[i].out_row >= 0 ? p.row_weights[routes[i].out_row] : 1;
      store_tile(p, tile, routes);
    }
    // The others may still be reading this block's sums.
    if (SPLITS > 1) asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
  }
};
