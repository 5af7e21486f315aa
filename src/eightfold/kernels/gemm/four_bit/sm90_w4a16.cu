// GEMM of 4-bit weights and 16-bit tokens on Hopper, for one weight or for experts.
//
// out[M, N] = x[M, K] @ decoded weight[N, K].T + bias
//
//  - The weight is wgmma's tall operand, which may come from registers. So each weight is decoded once for a whole
//    tile of TOKENS, by the thread that multiplies it, and never goes back to shared memory.
//  - Blocks are persistent. In each, one warp fills a ring with codes and scales, and another with x. A stage holds
//    STEP columns of K. CONSUMERS warpgroups take 64 of the tile's weight rows each.
//  - A tile with at most NARROW_TOKENS is multiplied at that width.
//  - x comes from `arrange_for_wgmma`, which reorders its columns so that each thread reads only its own codes.
//  - A model's weights are requested before the wait for earlier kernels (programmatic dependent launch).
//  - With too few tiles for the GPU, a cluster of SPLITS blocks shares one, along K. It adds its parts through
//    distributed shared memory, in a fixed order.
//
// With GATED, a tile has the same rows of the weight's two halves, and the result is ACTIVATION(gate) * up.
// With GROUPED, x's rows are sorted by expert, and `order` has the output row of each.
//
// Other macros: STAGES; SLOTS (in the ring of scales); ALIGNED_SCALES (their rows are whole pieces of
// 16 bytes); READS_ONCE (L2 need not keep the codes); ZERO_POINTS; GLOBAL_SCALE; HAS_BIAS;
// STARTS_EARLY (no earlier kernel still writes the weight or the routes).
// K is a multiple of 32, and a token's outputs are a multiple of 4.

#include "sm90_w4a16_consumer.cuh"
#include "sm90_w4a16_producer.cuh"

// Every warp starts with an equal share of the registers. For wide tiles, the producers fill a whole warpgroup, so
// that they can give most of their share away.
constexpr bool NEEDS_REGISTERS = PRODUCER_WARPS == 4;
constexpr int PRODUCER_REGISTERS = 40;
constexpr int CONSUMER_REGISTERS = 232;
static_assert(!NEEDS_REGISTERS || CONSUMERS == 2);

extern "C" __global__ void __launch_bounds__(128 * CONSUMERS + 32 * PRODUCER_WARPS, 1)
#if SPLITS > 1
    __cluster_dims__(SPLITS)
#endif
sm90_w4a16(const __grid_constant__ TensorMap w_map, const __grid_constant__ TensorMap x_map, const u8* scales,
           const u8* zero_points, const float* global_scales, const u16* bias, const int* order, const int* starts,
           const float* row_weights, u16* out, i64 m, i64 n, i64 k, i64 experts, i64 band) {
  const Arguments p{w_map, x_map, scales, zero_points, global_scales, bias, order, starts, row_weights, out,
                    int(m), int(n), int(k), int(experts), int(band)};
  // Through a shuffle, the compiler knows that the whole warp agrees, and keeps descriptors in uniform registers.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const int lane = threadIdx.x % 32;

  if (threadIdx.x == 0) {
    prefetch_map(w_map);
    prefetch_map(x_map);
    Stage stage;
    for (int i = 0; i < STAGES; ++i, stage.advance()) {
      init_barrier(stage.full(), 2);  // the two producer warps
      init_barrier(stage.empty(), 4 * CONSUMERS);
    }
    fence_async_proxy();
  }
  if (!INTEGER) fill_table(shared);
  __syncthreads();
  // The kernel after a grouped GEMM may count on final routes, so it must not start before they are.
  if (!STARTS_EARLY) wait_for_earlier_kernels();
  let_next_kernel_start();

  if (warp < 4 * CONSUMERS) {
    if (NEEDS_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
    wait_for_earlier_kernels();
    Consumer(warp / 4, warp % 4, lane).run(p);
  } else {
    if (NEEDS_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
    if (warp % 4 == 0) bring_weights(p, lane);
    if (warp % 4 == 1) {
      wait_for_earlier_kernels();
      bring_x(p);
    }
  }
}
