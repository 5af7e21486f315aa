// FP8 GEMM with block scales for Hopper, for one weight or for experts.
//
// out[M, N] = (x[M, K] * x_scales) @ (w[N, K] * w_scales).T + bias
//
// Blocks are persistent. In each, a producer warpgroup fills a ring of stages, each holding 128 of K for one tile,
// and runs ahead into the next tile. One to three consumer warpgroups take 64 of the tile's rows each.
//
// With experts, `order` lists the output rows by expert, and output row m takes row m / spread of x.
// With GATED, w's first half is the gate and the rest the up part, and the result is ACTIVATION(gate) * up in FP8.
// With SHORT_GROUP too, a row's last group has fewer than 128 codes.
//
// Other macros: CONSUMERS; PANELS (of WIDTH columns), which a consumer multiplies in turn; STAGES; CLUSTER (blocks
// that share w); SEGMENT (columns that always share a scale; 0 for a scale on each); EXPERTS (the most; or 0);
// STORE_WIDTH (columns in one TMA store); BIAS; BFLOAT16.

#include "sm90_gemm_consumer.cuh"
#include "sm90_gemm_producer.cuh"

// Every warp starts with an equal share of the registers. With wide tiles, the producer gives most of its share away.
constexpr int PRODUCER_REGISTERS = CONSUMERS == 2 ? 40 : 32, CONSUMER_REGISTERS = CONSUMERS == 2 ? 232 : 160;
constexpr bool NEEDS_REGISTERS = CONSUMERS > 1 && (TILE_N + PRODUCTS * WIDTH) / 2 > (CONSUMERS == 2 ? 112 : 72);

INLINE void set_up(const Arguments& p) {
  if (threadIdx.x == 0) {
    Stage::init_barriers(EXPERTS ? 1 + COPIERS : 1, 4 * CONSUMERS * CLUSTER);
    Slot::init_barriers(COPIERS, 4 * CONSUMERS);
    if (SENDS_BOXES) Outbox::init_barriers(4, 1);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    fence_async_proxy();
  }
  if (threadIdx.x == 32) {
    prefetch_map(p.w_map);
    if (!EXPERTS) prefetch_map(p.x_map), prefetch_map(p.x_scale_map);
    if (SENDS_BOXES) prefetch_map(p.out_map);
  }
  if (EXPERTS) {
    wait_for_earlier_kernels();
    for (int i = threadIdx.x; i <= p.experts; i += blockDim.x) shared_at<int>(STARTS)[i] = p.starts[i];
  }
  __syncwarp();
  if (CLUSTER > 1)
    asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
  else
    __syncthreads();
}

INLINE void produce(const Arguments& p, int warp, int lane) {
  if (!EXPERTS && warp == 3 && is_elected()) prefetch_first_weights(p);
  wait_for_earlier_kernels();
  if (EXPERTS)
    produce_gathered(p, threadIdx.x);
  else if (warp == 2)
    produce_scales(p, lane);
  else if (warp == 0 && is_elected())
    produce_boxes(p);
  else if (SENDS_BOXES && warp == 1 && is_elected())
    send_outboxes(p);
  __syncwarp();
}

extern "C" __global__ void __launch_bounds__(128 * (CONSUMERS + 1), 1)
#if CLUSTER > 1
    __cluster_dims__(CLUSTER)
#endif
sm90_gemm(const __grid_constant__ TensorMap x_map, const __grid_constant__ TensorMap w_map,
          const __grid_constant__ TensorMap x_scale_map, const __grid_constant__ TensorMap out_map, const u8* x,
          const float* x_scales, const float* w_scales, const u16* bias, const int* order, const int* starts,
          const float* row_weights, u8* out, float* out_scales, i64 x_stride, i64 x_scale_row, i64 x_scale_column,
          i64 x_scale_run, i64 m, i64 n, i64 k, i64 block_n, i64 block_k, i64 experts, i64 spread, i64 band,
          i64 last_column) {
  const Arguments p{x_map, w_map, x_scale_map, out_map, x, x_scales, w_scales, bias, order, starts, row_weights, out,
                    out_scales, x_stride, x_scale_row, x_scale_column, int(x_scale_run), int(m), int(n), int(k),
                    int(block_n), int(block_k), int(experts), int(spread), int(band), int(last_column)};
  // Through a shuffle, the compiler knows that the whole warp agrees, and keeps descriptors in uniform registers.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;

  if (!EXPERTS && !streams_weights(p)) let_next_kernel_start();
  set_up(p);
  if (EXPERTS) let_next_kernel_start();  // only now, so that later kernels may read the routes before their wait
  if (warp < 4) {
    if (NEEDS_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
    produce(p, warp, lane);
  } else {
    if (NEEDS_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
    wait_for_earlier_kernels();
    Consumer(warp / 4 - 1, warp % 4, lane).run(p);
  }
}
