// CUDA's threads as coroutines, one thread block at a time. A thread runs until it must wait for others.

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <functional>
#include <vector>

#define __device__
#define __host__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)

using std::min;

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

struct {
  unsigned x;
} threadIdx, blockIdx, blockDim, gridDim;

struct Barrier {
  unsigned arrived = 0, generation = 0;
};

struct Warp {
  Barrier barrier;
  unsigned long long offered[32];
};

ucontext_t scheduler;
std::vector<ucontext_t> threads;
std::vector<Warp> warps;
Barrier block_barrier;
std::function<void()> kernel;
unsigned running;

inline void wait_at(Barrier& barrier, unsigned count) {
  const unsigned generation = barrier.generation;
  if (++barrier.arrived == count) barrier = {0, generation + 1};
  while (barrier.generation == generation) swapcontext(&threads[threadIdx.x], &scheduler);
}

inline void __syncthreads() { wait_at(block_barrier, threads.size()); }
inline void __syncwarp() { wait_at(warps[threadIdx.x / 32].barrier, 32); }

// Every lane's value, by lane.
inline std::array<unsigned long long, 32> from_all_lanes(unsigned long long value) {
  Warp& warp = warps[threadIdx.x / 32];
  warp.offered[threadIdx.x % 32] = value;
  __syncwarp();
  const auto values = std::to_array(warp.offered);
  __syncwarp();
  return values;
}

inline int __shfl_sync(unsigned, int value, int lane) { return from_all_lanes(value)[lane]; }

inline int __shfl_up_sync(unsigned, int value, int distance) {
  const int lane = threadIdx.x % 32;
  return from_all_lanes(value)[lane < distance ? lane : lane - distance];
}

inline unsigned __ballot_sync(unsigned, bool vote) {
  const auto votes = from_all_lanes(vote);
  unsigned mask = 0;
  for (int lane = 0; lane < 32; ++lane) mask |= votes[lane] << lane;
  return mask;
}

template <class T>
T __ldg(const T* address) { return *address; }
#define __ldcg __ldg
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline float rsqrtf(float value) { return 1 / std::sqrt(value); }

inline unsigned __dp4a(unsigned a, unsigned b, unsigned sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += (a >> shift & 0xFF) * (b >> shift & 0xFF);
  return sum;
}

inline void run_blocks(unsigned blocks, unsigned block_size, std::function<void()> body) {
  constexpr size_t STACK = 64 * 1024;
  static std::vector<char> stacks(1024 * STACK);
  kernel = body;
  gridDim.x = blocks;
  blockDim.x = block_size;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    threads.assign(block_size, {});
    warps.assign(block_size / 32, {});
    static std::vector<bool> done;
    done.assign(block_size, false);
    for (unsigned index = 0; index < block_size; ++index) {
      getcontext(&threads[index]);
      threads[index].uc_stack = {&stacks[index * STACK], 0, STACK};
      threads[index].uc_link = &scheduler;
      makecontext(&threads[index], +[] { kernel(), done[threadIdx.x] = true, --running; }, 0);
    }
    for (running = block_size; running;)
      for (threadIdx.x = 0; threadIdx.x < block_size; ++threadIdx.x)
        if (!done[threadIdx.x]) swapcontext(&scheduler, &threads[threadIdx.x]);
  }
}
