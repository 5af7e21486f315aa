// The two warps that fill the rings of Hopper's 4-bit GEMM.

#pragma once

#include "sm90_w4a16_layout.cuh"

// Bytes past the end of the grid become zeros.
template <class Plane>
INLINE void copy_slot(const Arguments& p, const Tile& tile, const u8* grid, u32 step, u32 slot, int lane) {
  const u8* end = grid + i64(p.experts) * p.n * p.groups() * Plane::BYTES;
  const u32 first_group = step / SLOT_STEPS * SLOT_GROUPS;
#pragma unroll 1
  for (u32 index = lane; index < ROWS * Plane::PIECES; index += 32) {
    const u32 tile_row = index / Plane::PIECES;
    const u32 piece = index % Plane::PIECES;
    const i64 element = i64(tile.weight_row(p, tile_row)) * p.groups() + first_group;
    const u8* source = grid + element * Plane::BYTES - Plane::skew(grid, element) + 16 * piece;
    const u32 target = Plane::row(slot, tile_row) + 16 * piece;
    if (source + 16 <= end) {
      copy_16_bytes_or_zeros(address_of(target), source, true);
      continue;
    }
    // A short `cp.async` would do, but memcheck takes it for a read of all 16 bytes.
#pragma unroll 1
    for (int byte = 0; byte < 16; ++byte) shared[target + byte] = source + byte < end ? source[byte] : 0;
  }
}

// The slots outlast the ring of stages, so a slot is free whenever the stage that starts it is.
INLINE void bring_weights(const Arguments& p, int lane) {
  Stage stage;
  Tile tile;
  for (u32 turn = 0; find_tile(p, turn, tile); ++turn) {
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
  for (u32 turn = 0; find_tile(p, turn, tile); ++turn) {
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
