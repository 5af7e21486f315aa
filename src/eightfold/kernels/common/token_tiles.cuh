// Tiles of TOKENS output rows, for one weight or for experts. The including file defines TOKENS.
//
// Routes are read past L1, which may hold stale lines until a kernel has waited for the ones before it.

// The output rows of one tile.
struct Tokens {
  const int* order;
  int expert, first, stop;

  // The output row of a token of the tile, or -1 past the last token.
  __device__ int operator[](int index) const {
    return first + index >= stop ? -1 : order ? __ldcg(order + first + index) : first + index;
  }
};

// Cuts each expert's rows into tiles. A whole warp must make each call. It looks at 32 experts at a time.
class ExpertTiles {
  const int *order, *starts;
  int experts;
  int first_expert = -32;
  int start = 0, stop = 0;  // of this lane's expert's rows
  int tiles_through = 0;  // of all experts up to and including this lane's

  static __device__ int tiles_for(int rows) { return (rows + TOKENS - 1) / TOKENS; }

  __device__ __forceinline__ void look_at_next_experts() {
    const int lane = threadIdx.x % 32;
    const int tiles_before = __shfl_sync(~0u, tiles_through, 31);
    first_expert += 32;
    start = __ldcg(starts + min(first_expert + lane, experts));
    stop = __ldcg(starts + min(first_expert + lane + 1, experts));
    tiles_through = tiles_for(stop - start);
    for (int distance = 1; distance < 32; distance *= 2) {
      const int earlier = __shfl_up_sync(~0u, tiles_through, distance);
      if (lane >= distance) tiles_through += earlier;
    }
    tiles_through += tiles_before;
  }

 public:
  __device__ ExpertTiles(const int* order, const int* starts, int experts) : order(order), starts(starts), experts(experts) {}

  __device__ __forceinline__ int count() const {
    int tiles = 0;
#pragma unroll 4
    for (int expert = threadIdx.x % 32; expert < experts; expert += 32)
      tiles += tiles_for(__ldcg(starts + expert + 1) - __ldcg(starts + expert));
    for (int distance = 1; distance < 32; distance *= 2) tiles += __shfl_sync(~0u, tiles, threadIdx.x % 32 ^ distance);
    return tiles;
  }

  // `tile` must not decrease from call to call. A grid allows for the worst routing, so there are tiles past
  // the last; those get no rows.
  __device__ __forceinline__ Tokens find(int tile) {
    while (true) {
      if (const unsigned later = __ballot_sync(~0u, tile < tiles_through)) {
        const int owner = __ffs(later) - 1;
        const int first = start + (tile - tiles_through + tiles_for(stop - start)) * TOKENS;
        return {order, first_expert + owner, __shfl_sync(~0u, first, owner), __shfl_sync(~0u, stop, owner)};
      }
      if (first_expert + 32 >= experts) return {order, 0, 0, 0};
      look_at_next_experts();
    }
  }
};
