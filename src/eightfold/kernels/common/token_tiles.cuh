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

// Cuts each expert's rows into tiles, and finds one. The grid allows for the worst routing, so there are
// tiles past the last; those get no rows. A warp looks at 32 experts at a time.
__device__ __forceinline__ Tokens find_tile(const int* order, const int* starts, int experts, int tile) {
  const int lane = threadIdx.x % 32;
  for (int base = 0; base < experts; base += 32) {
    const int start = __ldcg(starts + min(base + lane, experts));
    const int stop = __ldcg(starts + min(base + lane + 1, experts));
    const int tiles = (stop - start + TOKENS - 1) / TOKENS;
    int through = tiles;
    for (int distance = 1; distance < 32; distance *= 2) {
      const int earlier = __shfl_up_sync(~0u, through, distance);
      if (lane >= distance) through += earlier;
    }
    if (const unsigned later = __ballot_sync(~0u, tile < through)) {
      const int owner = __ffs(later) - 1, first = start + (tile - through + tiles) * TOKENS;
      return {order, base + owner, __shfl_sync(~0u, first, owner), __shfl_sync(~0u, stop, owner)};
    }
    tile -= __shfl_sync(~0u, through, 31);
  }
  return {order, 0, 0, 0};
}
