// The two warps that fill the rings of Hopper's 4-bit GEMM.

#pragma once

#include "sm90_w4a16_layout.cuh"

// Copies 16 bytes. Those from `end` on become zeros.
INLINE void copy_near_end(u32 target, const u8* source, const u8* end) {
  if (source + 16 <= end) return copy_16_bytes_or_zeros(address_of(target), source, true);
  // A short `cp.async` would do, but memcheck takes it for a read of all 16 bytes.
  at<uint4>(target) = {};
#pragma unroll 1
  for (int byte = 0; source + byte < end; ++byte) shared[target + byte] = source[byte];
}

// One warp does this for all consumers, and would set their pace if it took more than a few instructions a piece.
template <class Plane>
INLINE void copy_slot(const Arguments& p, const Tile& tile, const u8* grid, u32 step, u32 slot, int lane) {
  constexpr int PASS_ROWS = 32 / Plane::PIECES;  // a multiple of 16, so all of a lane's rows have the same skew
  const int row_bytes = p.groups() * Plane::BYTES;
  const i64 grid_bytes = i64(p.experts) * p.n * row_bytes;
  const u32 piece = lane % Plane::PIECES;
#pragma unroll
  for (int half = 0; half < HALVES; ++half) {
    const u32 first_row = half * TILE_OUTPUTS + lane / Plane::PIECES;
    const i64 element = i64(tile.weight_row(p, first_row)) * p.groups() + step / SLOT_STEPS * SLOT_GROUPS;
    const i64 first_byte = element * Plane::BYTES - Plane::skew(grid, element) + 16 * piece;
    const u32 target = Plane::row(slot, first_row) + 16 * piece;
    const u8* source = grid + first_byte;
    if (first_byte + (TILE_OUTPUTS - PASS_ROWS) * row_bytes + 16 <= grid_bytes) {
#pragma unroll
      for (int row = 0; row < TILE_OUTPUTS; row += PASS_ROWS)
        copy_16_bytes_or_zeros(address_of(target + row * Plane::ROW_BYTES), offset_by(source, row, row_bytes), true);
    } else {
#pragma unroll 1
      for (int row = 0; row < TILE_OUTPUTS; row += PASS_ROWS)
        copy_near_end(target + row * Plane::ROW_BYTES, source + row * row_bytes, grid + grid_bytes);
    }
  }
}

// The slots outlast the ring of stages, so a slot is free whenever the stage that starts it is.
INLINE void bring_weights(const Arguments& p, int lane) {
  Stage stage;
  Tile tile;
  for (BlockTiles tiles(p); tiles.next(tile);) {
#pragma unroll 1
    for (u32 step = tile.first_step; step < tile.stop_step; ++step, stage.advance()) {
      wait_barrier(stage.empty(), stage.parity ^ 1);
      if (tile.starts_slot(step)) {
        stage.advance_slot();
        copy_slot<Scales>(p, tile, p.scales, step, stage.slot, lane);
        if (ZERO_POINTS) copy_slot<ZeroPoints>(p, tile, p.zero_points, step, stage.slot, lane);
        // The stage now also waits for these copies. That must be so before the arrival below.
        asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(stage.full()) : "memory");
      }
      __syncwarp();
      if (!is_elected()) continue;
      arrive_expecting(stage.full(), W_BYTES);
#pragma unroll
      for (int row = 0; row < ROWS; row += TILE_OUTPUTS) {
        const u32 target = address_of(stage.w() + row * STEP / 2);
        if (READS_ONCE)
          load_box_once(target, p.w_map, step * STEP / 2, tile.weight_row(p, row), stage.full());
        else
          load_box(target, p.w_map, step * STEP / 2, tile.weight_row(p, row), stage.full());
      }
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// x's box has NARROW_TOKENS rows, or all of x if that is less: TMA is slower to fill in rows than to read them.
INLINE void bring_x(const Arguments& p) {
  Stage stage;
  Tile tile;
  for (BlockTiles tiles(p); tiles.next(tile);) {
    const int boxes = tile.is_narrow() ? 1 : TOKENS / NARROW_TOKENS;
#pragma unroll 1
    for (u32 step = tile.first_step; step < tile.stop_step; ++step, stage.advance()) {
      wait_barrier(stage.empty(), stage.parity ^ 1);
      __syncwarp();
      if (!is_elected()) continue;
      arrive_expecting(stage.full(), 2 * STEP * boxes * min(p.m, NARROW_TOKENS));
#pragma unroll
      for (int panel = 0; panel < STEP / X_BOX_COLUMNS; ++panel) {
        for (int box = 0; box < boxes; ++box) {
          const u32 target = stage.x() + panel * X_PANEL_BYTES + box * NARROW_TOKENS * 2 * X_BOX_COLUMNS;
          const int column = step * STEP + panel * X_BOX_COLUMNS;
          load_box(address_of(target), p.x_map, column, tile.tokens.first + box * NARROW_TOKENS, stage.full());
        }
      }
    }
  }
}
