// The warpgroups that multiply in Hopper's GEMM.
//
// The tensor core's own sum is narrower than float32, so each stage's product is added, times its scales, to
// totals in registers. While one consumer does that, the other has the tensor cores, and whatever else it does
// between two products leaves them idle. So a turn (four stages) is unrolled, and scales are read a stage ahead.

#pragma once
#include "sm90_gemm_epilogue.cuh"

constexpr int SPAN = SEGMENT && SEGMENT < WIDTH ? SEGMENT : WIDTH;  // a panel's columns that share a scale
// Where the registers allow, the next product starts before the last is added.
constexpr int PRODUCTS = PANELS == 1 && 3 * WIDTH / 2 + 5 * WIDTH / SPAN <= (CONSUMERS < 3 ? 204 : 132) ? 2 : 1;

struct Scales {
  float x[2], w[SEGMENTS ? SEGMENTS : 1];

  INLINE void read(const Slot& slot, int row, int step) {
#pragma unroll
    for (int i = 0; i < 2; ++i) x[i] = shared_at<float>(slot.x_scales(row + 8 * i))[step];
#pragma unroll
    for (int i = 0; i < SEGMENTS; ++i) w[i] = shared_at<float>(slot.w_scales(step))[i];
  }
};

// 64 rows of x times a panel of w, over one stage.
class Product {
  float sum[WIDTH / 2], factors[WIDTH / SPAN][2];

 public:
  // The assembly lists every register, so the launcher writes WGMMA_ARGUMENTS and WGMMA_OUTPUTS for the width.
  INLINE void start(const Stage& stage, int consumer, int panel) {
    // Only a descriptor's low word changes, in units of 16 bytes.
    const u64 high = describe_rows(0) >> 32 << 32;
    const u32 low = u32(describe_rows(address_of(0))) + stage.index * (STAGE_BYTES / 16);
    const u32 x = low + consumer * (64 * TILE_K / 16), w = low + (X_BYTES + panel * WIDTH * TILE_K) / 16;
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#define QUARTER(index, keep_sum)                                                        \
  asm volatile("wgmma.mma_async.sync.aligned." WGMMA_ARGUMENTS ", " #keep_sum ", 1, 1;" \
               : WGMMA_OUTPUTS : "l"(high | x + 2 * index), "l"(high | w + 2 * index))
    QUARTER(0, 0);
    QUARTER(1, 1);
    QUARTER(2, 1);
    QUARTER(3, 1);
#undef QUARTER
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }

  INLINE void set_factors(const Scales& scales, int panel) {
#pragma unroll
    for (int span = 0; span < WIDTH / SPAN; ++span) {
      const float w = SEGMENT ? scales.w[(panel * WIDTH + span * SPAN) / max(SEGMENT, 1)] : 1;
#pragma unroll
      for (int row = 0; row < 2; ++row) factors[span][row] = scales.x[row] * w;
    }
  }

  template <int STARTED_SINCE>
  INLINE void wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STARTED_SINCE) : "memory");
#pragma unroll
    for (int i = 0; i < WIDTH / 2; ++i) asm volatile("" : "+f"(sum[i])::"memory");  // no use may move above the wait
  }

  INLINE void add_to(Totals& totals, int panel) const {
#pragma unroll
    for (int i = 0; i < WIDTH / 2; ++i) {
      float& total = totals[panel * WIDTH / 2 + i];
      total += sum[i] * factors[i / 4 * 8 / SPAN][i / 2 % 2];
      asm volatile("" : "+f"(total));  // nor may this one move below the next product's start
    }
  }
};

class Consumer {
  const int consumer, warp, lane;
  Stage stage;
  Slot slot;

  // In a cluster, both blocks write to a stage, and lane r tells block r.
  INLINE void release(const Stage& done) const {
    if (lane >= CLUSTER) return;
    if (CLUSTER == 1) return arrive(done.empty());
    asm volatile("{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;\n"
                 "mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(done.empty()), "r"(lane) : "memory");
  }

  INLINE void end_turn() {
    __syncwarp();
    if (lane == 0) arrive(slot.empty());
    slot.advance();
  }

  // Round i starts product i, and adds the one before: first if they share their registers, and else afterwards.
  template <int STEPS>
  INLINE void add_stages(Totals& totals, int first_step) {
    constexpr int COUNT = STEPS * PANELS;
    const int row = 64 * consumer + 16 * warp + lane / 4;
    Product products[PRODUCTS];
    Scales scales;
    Stage done;
#pragma unroll
    for (int i = 0; i <= COUNT; ++i) {
      const int panel = i % PANELS, step = first_step + i / PANELS;
      const bool overlaps = PRODUCTS > 1 && i < COUNT;
      const auto add_last = [&] {
        Product& last = products[(i + 1) % PRODUCTS];
        overlaps ? last.wait<1>() : last.wait<0>();
        if (panel == 0) release(done);
        last.add_to(totals, (i - 1) % PANELS);
      };
      if (i > 0 && !overlaps) add_last();
      if (i == COUNT) break;

      if (panel == 0) stage.wait_until_full();
      if (panel == 0 && EXPERTS) fence_async_proxy();
      products[i % PRODUCTS].start(stage, consumer, panel);
      if (i > 0 && overlaps) add_last();

      if (i == 0) slot.wait_until_full(), scales.read(slot, row, step);
      products[i % PRODUCTS].set_factors(scales, panel);
      if (panel < PANELS - 1) continue;
      if (i + 1 < COUNT) scales.read(slot, row, step + 1);
      done = stage;
      stage.advance();
    }
  }

  INLINE void add_tile(Totals& totals, int depth) {
#pragma unroll 1
    for (; depth >= TURN; depth -= TURN) {
      add_stages<TURN>(totals, 0);
      end_turn();
    }
#pragma unroll 1
    for (int step = 0; step < depth; ++step) add_stages<1>(totals, step);
    if (depth) end_turn();
  }

  // A consumer with no rows leaves the tensor cores to the others.
  INLINE void skip_tile(int depth) {
#pragma unroll 1
    for (int step = 0; step < depth; ++step, stage.advance()) {
      stage.wait_until_full();
      if (step % TURN == 0) slot.wait_until_full(), end_turn();
      __syncwarp();
      release(stage);
    }
  }

 public:
  INLINE Consumer(int consumer, int warp, int lane) : consumer(consumer), warp(warp), lane(lane) {}

  INLINE void run(const Arguments& p) {
    Outbox outbox;
    outbox.index = consumer;
    Tile tile;
    for (Tiles tiles; tiles.next(p, tile);) {
      if (!tile.has_rows_for(consumer)) {
        skip_tile(p.depth());
        continue;
      }
      const Rows rows(p, tile, 64 * consumer + 16 * warp, lane);
      Totals totals = {};
      add_tile(totals, p.depth());
      finish_totals(totals, p, tile, rows, lane);
      if (GATED)
        store_gated(totals, p, tile, rows, lane);
      else if (EXPERTS)
        send_rows(totals, p, tile, rows, lane);
      else
        fill_outbox(totals, outbox, warp, lane);
    }
    if (EXPERTS) wait_until_stores_have_read();
  }
};
