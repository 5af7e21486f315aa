// Stands in for the header of this name, with each instruction as the PTX manual describes it.

#pragma once

#include <cstring>
#include <deque>

#include "w4a16_pairs.cuh"

alignas(128) u8 shared[SHARED_MEMORY];

INLINE void let_next_kernel_start() {}
INLINE void wait_for_earlier_kernels() {}
INLINE void prefetch(const void*) {}
INLINE auto keep_in_register(auto value) { return value; }

// A copy lands as late as it may, and spoils its target as early as it may.
using Copies = std::vector<std::pair<u32, const u8*>>;
Copies uncommitted[1024];
std::deque<Copies> committed[1024];

INLINE void copy_16_bytes(u32 offset, const u8* source) {
  std::memset(shared + offset, 0xA5, 16);
  uncommitted[threadIdx.x].push_back({offset, source});
}

INLINE void commit_copies() {
  committed[threadIdx.x].emplace_back().swap(uncommitted[threadIdx.x]);
}

template <int PENDING>
INLINE void wait_for_copies() {
  for (auto& groups = committed[threadIdx.x]; groups.size() > PENDING; groups.pop_front())
    for (auto [offset, source] : groups.front()) std::memcpy(shared + offset, source, 16);
}

INLINE void begin_thread() { committed[threadIdx.x].clear(); }

INLINE void load_matrices(u32 (&words)[4], u32 offset) {
  const auto offsets = from_all_lanes(offset);
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < 4; ++i) std::memcpy(&words[i], shared + offsets[8 * i + lane / 4] + 4 * (lane % 4), 4);
}

INLINE void multiply_add(float (&sums)[4], const u32* upper, const u32* lower, const u32* b) {
  const auto gathered = [](const u32* pairs) { return from_all_lanes(pairs[0] | (unsigned long long)pairs[1] << 32); };
  const std::array rows{gathered(upper), gathered(lower)};
  const auto columns = gathered(b);
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < 4; ++i)
    for (int quarter = 0; quarter < 4; ++quarter)
      for (int shift = 0; shift < 64; shift += 16)
        sums[i] += value_of(rows[i / 2][lane / 4 * 4 + quarter] >> shift) *
                   value_of(columns[4 * (2 * (lane % 4) + i % 2) + quarter] >> shift);
}
