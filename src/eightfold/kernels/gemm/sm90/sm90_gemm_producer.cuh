// The warps that fill the rings of Hopper's GEMM.
//
// Each cp.async instruction of a warp costs the tensor cores about 20 clocks, whatever its size. So they are few
// and wide, and TMA does all that it can.

#pragma once
#include "sm90_gemm_layout.cuh"

constexpr int COPIERS = EXPERTS ? 128 : 32;
constexpr int PREFETCHED_STAGES = STAGES < 4 ? STAGES : 4;  // more would delay the first real loads
constexpr int W_BOX_ROWS = GATED || CLUSTER > 1 ? TILE_N / 2 : TILE_N;

// ---- Boxes of w and x

// With so few tokens, w is read once and sets the pace. The next kernel then starts only after the last request for
// w, so that its own weights follow these.
INLINE bool streams_weights(const Arguments& p) { return !EXPERTS && CONSUMERS == 1 && CLUSTER == 1 && p.m <= TILE_M; }

INLINE void load_box_for_pair(u32 target, const TensorMap& map, int column, int row, u32 barrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
               " [%0], [%1, {%2, %3}], [%4], %5;"
               ::"r"(target), "l"(&map), "r"(column), "r"(row), "r"(barrier), "h"(u16(0b11)) : "memory");
}

// In a cluster, each block asks for half of w, and both receive it. x's box has no more rows than x, as TMA is
// slower to fill in rows that do not exist than to read real ones.
INLINE void request_boxes(const Arguments& p, const Tile& tile, const Stage& stage, int k) {
  arrive_expecting(stage.full(), W_BYTES + (EXPERTS ? 0 : min(p.m, TILE_M) * TILE_K));
  if (CLUSTER > 1) {
    const int row = blockIdx.x % CLUSTER * W_BOX_ROWS;
    load_box_for_pair(address_of(stage.w() + row * TILE_K), p.w_map, k, row_of_w(p, tile, row), stage.full());
  } else {
#pragma unroll
    for (int row = 0; row < TILE_N; row += W_BOX_ROWS) {
      const u32 target = address_of(stage.w() + row * TILE_K);
      const int w_row = tile.expert * p.n + row_of_w(p, tile, row);
      if (streams_weights(p))
        load_box_once(target, p.w_map, k, w_row, stage.full());
      else
        load_box(target, p.w_map, k, w_row, stage.full());
    }
  }
  if (!EXPERTS) load_box(address_of(stage.x()), p.x_map, k, tile.row, stage.full());
}

INLINE void produce_boxes(const Arguments& p) {
  Stage stage;
  Tile tile;
  for (Tiles tiles; tiles.next(p, tile);) {
#pragma unroll 1
    for (int k = 0; k < p.k; k += TILE_K, stage.advance()) {
      stage.wait_until_empty();
      request_boxes(p, tile, stage, k);
    }
  }
  if (streams_weights(p)) let_next_kernel_start();
  // A block must outlive the other's last arrivals at its barriers.
  for (int i = 0; CLUSTER > 1 && i < STAGES; ++i, stage.advance()) stage.wait_until_empty();
}

// Prefetches into L2, which is never stale. So the previous kernel may still be running, and even writing the weight.
INLINE void prefetch_first_weights(const Arguments& p) {
  Tile tile;
  if (!Tiles().next(p, tile) || tile.row) return;
  for (int k = 0; k < min(p.k, PREFETCHED_STAGES * TILE_K); k += TILE_K)
    for (int row = 0; row < TILE_N; row += W_BOX_ROWS)
      asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&p.w_map), "r"(k),
                   "r"(row_of_w(p, tile, row)));
}

// ---- Scales. A turn starts at stage `first` of its tile.

template <int RUN>
INLINE void copy_runs(u32 target, const float* scales, i64 stride, int count) {
#pragma unroll
  for (int i = 0; i < TURN; i += RUN)
    if (i < count)
      asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(target + 4 * i), "l"(scales + i * stride),
                   "n"(4 * RUN) : "memory");
}

INLINE void copy_x_scales(const Arguments& p, const Slot& slot, int row, u32 row_of_x, int first) {
  const float* scales = offset_by(p.x_scales + first * p.x_scale_column, row_of_x, 4 * p.x_scale_row);
  const u32 target = address_of(slot.x_scales(row));
  if (p.x_scale_run == 4)
    copy_runs<4>(target, scales, 1, TURN);
  else if (p.x_scale_run == 2)
    copy_runs<2>(target, scales, 1, p.depth() - first);
  else
    copy_runs<1>(target, scales, p.x_scale_column, p.depth() - first);
}

// Four threads to a segment, whose row of the grid is `scales`.
INLINE void copy_w_scale(const Arguments& p, const Slot& slot, int thread, const float* scales, int first) {
  const int segment = thread / TURN, step = thread % TURN;
  if (segment < SEGMENTS && first + step < p.depth())
    copy_float(address_of(slot.w_scales(step) + 4 * segment), scales + (p.block_k < p.k ? first + step : 0));
}

INLINE void produce_scales(const Arguments& p, int lane) {
  constexpr bool TMA_HAS_TIME = TILE_N > 128;  // a narrower tile waits for its boxes, not for the tensor cores
  constexpr int ROUNDS = TURN * SEGMENTS > 32 ? 2 : 1;
  Slot slot;
  Tile tile;
  for (Tiles tiles; tiles.next(p, tile);) {
    const float* w_scales[ROUNDS];
#pragma unroll
    for (int i = 0; i < ROUNDS; ++i)
      w_scales[i] = scales_of_w(p, 0, row_of_w(p, tile, (lane + 32 * i) / TURN * SEGMENT));
#pragma unroll 1
    for (int first = 0; first < p.depth(); first += TURN, slot.advance()) {
      slot.sleep_until_empty();
      if (!TMA_HAS_TIME || p.x_scale_run < TURN) {
#pragma unroll
        for (int row = 0; row < TILE_M; row += 32)
          copy_x_scales(p, slot, row + lane, row_of_out(p, tile, row + lane), first);
      } else if (lane == 0) {
        asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(slot.full()), "r"(4 * TURN * min(p.m, TILE_M))
                     : "memory");
        load_box(address_of(slot.x_scales(0)), p.x_scale_map, first, tile.row, slot.full());
      }
#pragma unroll
      for (int i = 0; i < ROUNDS; ++i) copy_w_scale(p, slot, lane + 32 * i, w_scales[i], first);
      arrive_when_copied(slot.full());
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// ---- With experts. TMA cannot gather, so a whole warpgroup copies x, and brings the rest as well.

INLINE void produce_gathered(const Arguments& p, int thread) {
  constexpr int ROWS = TILE_M / 16;
  const int piece = thread % 8, row = thread / 8;  // eight threads to a row, which swizzle its pieces as TMA would
  Stage stage;
  Slot slot;
  Tile tile;
  for (Tiles tiles; tiles.next(p, tile);) {
    u32 rows[ROWS];
#pragma unroll
    for (int i = 0; i < ROWS; ++i) rows[i] = u32(row_of_out(p, tile, row + 16 * i)) / u32(p.spread);
    const u32 scaled_row = u32(row_of_out(p, tile, thread)) / u32(p.spread);
    const float* w_scales = scales_of_w(p, tile.expert, row_of_w(p, tile, thread / TURN * SEGMENT));

#pragma unroll 1
    for (int k = 0; k < p.k; k += TILE_K, stage.advance()) {
      stage.wait_until_empty();
      if (thread == 0) request_boxes(p, tile, stage, k);
      const int column = k + 16 * piece;
      const u32 target = address_of(stage.x() + row * TILE_K + 16 * (piece ^ row % 8));
      const u8* source = p.x + (column < p.k ? column : 0);
#pragma unroll
      for (int i = 0; i < ROWS; ++i)
        copy_16_bytes_or_zeros(target + 16 * i * TILE_K, offset_by(source, rows[i], p.x_stride), column < p.k);
      arrive_when_copied(stage.full());

      if (k % (TURN * TILE_K)) continue;
      slot.wait_until_empty();
      if (thread < TILE_M) copy_x_scales(p, slot, thread, scaled_row, k / TILE_K);
      copy_w_scale(p, slot, thread, w_scales, k / TILE_K);
      arrive_when_copied(slot.full());
      slot.advance();
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}
