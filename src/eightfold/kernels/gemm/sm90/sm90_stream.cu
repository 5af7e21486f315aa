// Weight-streaming GEMM for few tokens on Hopper, for one weight or for experts.
//
// out[M, N] = x[M, K] @ (w[N, K] * w_scales).T + bias
//
// The weights' bytes set the pace, so everything here serves to keep memory busy:
//
//  - A block takes half an SM, so the next launch is resident while this one runs. It fills its ring with weights
//    before it waits for its input, so it prefetches them while the previous kernels still run (programmatic
//    dependent launch, PDL).
//  - A block lets the next launch start when LEAD_BYTES of its first tile are left (or at once, if that is 0). So that
//    launch's weights do not delay this one's, and they keep memory busy through the gap between the two.
//  - The weight is wgmma's tall operand, and the tokens its narrow one. A tile is any multiple of 8 rows, to share
//    N evenly; the instruction reads 64, and the rest of its result is dropped.
//  - No thread ever touches a weight. A bfloat16 x is cut into two e4m3 terms, which hold its eight bits exactly,
//    and each term is a column of its own.
//  - A cluster splits K, and adds its parts through distributed shared memory in a fixed order.
//
// With NORM, x is (x + residual) * norm. The RMS is a factor on a whole row of the result, so it can wait until
// the end. With GATED, a tile interleaves rows of the weight's two halves, and the result is ACTIVATION(gate) * up.
// With experts, `order` lists the output rows by expert, and blocks persist. `spread` is the number of output rows
// for each row of x: top_k if x has a row for each token, else 1. Output row m takes row m / spread of x.
// With EARLY_ROUTES, `order` and `starts` were final before this launch began, so its ring fills early too.
//
// Other macros: TOKENS and ROWS (of a tile); DEPTH (steps of 128 of K in a stage); STAGES; SPLITS; LOADERS (warps
// that bring x); FP8_X; BLOCK_SCALES (else a row has one scale); CONSTANT_WEIGHT; EXPERTS (the most; or 0); BFLOAT16;
// PAUSE_NS (between the loads that first fill the ring).

#include "sm90_stream_consumer.cuh"
#include "sm90_stream_loaders.cuh"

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

  static_assert(LEAD_BYTES || !EXPERTS, "the next kernel may count on final routes");
  if (!LEAD_BYTES) let_next_kernel_start();
  if (threadIdx.x == 0) {
    prefetch_map(w_map);
    if (FP8_X) prefetch_map(x_map);
    for (int stage = 0; stage < STAGES; ++stage) {
      // A stage is full after 1 arrival for the weights' TMA load, and 32 from the lanes that copy their scales.
      // An FP8 x adds the same 1 + 32. A bfloat16 x adds one arrival from each loader warp.
      init_barrier(base + FULL + 8 * stage, 1 + 32 + (FP8_X ? 1 + 32 : LOADERS));
      init_barrier(base + EMPTY + 8 * stage, 4);
    }
    fence_async_proxy();
  }
  if (EXPERTS) {
    if (!EARLY_ROUTES) wait_for_earlier_kernels();
    for (int expert = threadIdx.x; expert <= p.experts; expert += blockDim.x)
      at<int>(STARTS + 4 * expert) = __ldcg(p.starts + expert);
  }
  __syncthreads();

  if (warp == 4) return bring_weights(p, w_map, base, lane);
  if (NORM && warp == 0) prefetch_norm(p, lane);
  if (warp < 4)
    consume(p, base, warp, lane);
  else if (FP8_X)
    bring_codes(p, x_map, base, lane);
  else
    bring_floats(p, base, warp - 5, lane);
}
