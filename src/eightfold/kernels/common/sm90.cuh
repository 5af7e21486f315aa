// Hopper's instructions, one small function each. Shared memory is addressed by 32-bit offsets.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define INLINE __device__ __forceinline__

struct alignas(64) TensorMap {
  u64 opaque[16];
};

// ---- Programmatic dependent launch: the next kernel may start at once, and this one waits for the previous one.

INLINE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }
INLINE void wait_for_earlier_kernels() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// ---- Barriers

INLINE void init_barrier(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

INLINE void wait_barrier(u32 barrier, u32 parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again; }" ::"r"(barrier), "r"(parity) : "memory");
}

INLINE void arrive_expecting(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

INLINE void arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

INLINE void arrive_when_copied(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// TMA and wgmma see what ordinary stores wrote to shared memory only after this fence.
INLINE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// ---- Clusters

// Shared memory that was written before this is visible to the whole cluster after it. Warps that have exited are
// not waited for. A fence on all of memory would be far slower.
INLINE void meet_in_cluster() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;\n"
               "barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
#else  // CUDA 12.6 has only that slower fence, which is part of a releasing arrival.
  asm volatile("barrier.cluster.arrive.release; barrier.cluster.wait;" ::: "memory");
#endif
}

// The sum of what each of the cluster's BLOCKS has at this address of its shared memory, in a fixed order.
template <int BLOCKS>
INLINE float4 sum_in_cluster(u32 address) {
  if (BLOCKS == 1) return *static_cast<const float4*>(__cvta_shared_to_generic(address));
  float4 parts[BLOCKS];
#pragma unroll
  for (int block = 0; block < BLOCKS; ++block) {
    float4& part = parts[block];
    asm volatile("{ .reg .b32 there; mapa.shared::cluster.u32 there, %4, %5;\n"
                 "ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [there]; }"
                 : "=f"(part.x), "=f"(part.y), "=f"(part.z), "=f"(part.w) : "r"(address), "r"(block));
  }
  float4 sum = {};
#pragma unroll
  for (const float4& part : parts) sum.x += part.x, sum.y += part.y, sum.z += part.z, sum.w += part.w;
  return sum;
}

// ---- Copies by single threads

// Volatile, or the compiler would keep each 64-bit address in two of the producer's few registers.
template <class T>
INLINE const T* offset_by(const T* base, u32 count, u32 bytes) {
  asm volatile("mad.wide.u32 %0, %1, %2, %0;" : "+l"(base) : "r"(count), "r"(bytes));
  return base;
}

INLINE void prefetch(const void* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }

INLINE void copy_float(u32 target, const float* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(target), "l"(source) : "memory");
}

INLINE void copy_16_bytes_or_zeros(u32 target, const void* source, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(exists ? 16 : 0)
               : "memory");
}

INLINE float load_shared(u32 source) {
  float value;
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(source) : "memory");
  return value;
}

// A warp stores 16 x 16 values of 16 bits. Lane l gives the address of row l % 16 of the left (l < 16) or right half.
INLINE void store_matrices(u32 target, const u32 (&pairs)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(target), "r"(pairs[0]),
               "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory");
}

// ---- TMA. What lies outside a tensor is read as zero, and is not written.

// A cache hint for bytes that are read once. They must not push activations, scales and code out of L2.
constexpr u64 EVICT_FIRST = 0x12F0000000000000;

// True in one lane of a warp. Unlike `lane == 0`, this tells the compiler that TMA's operands need no loop.
INLINE bool is_elected() {
  u32 elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xFFFFFFFF; selp.u32 %0, 1, 0, one; }" : "=r"(elected));
  return elected;
}

INLINE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

INLINE void load_box(u32 target, const TensorMap& map, int column, int row, u32 barrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
               ::"r"(target), "l"(&map), "r"(column), "r"(row), "r"(barrier) : "memory");
}

INLINE void load_box_once(u32 target, const TensorMap& map, int column, int row, u32 barrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1, {%2, %3}], [%4], %5;"
               ::"r"(target), "l"(&map), "r"(column), "r"(row), "r"(barrier), "l"(EVICT_FIRST) : "memory");
}

INLINE void store_box(const TensorMap& map, int column, int row, u32 source) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&map),
               "r"(column), "r"(row), "r"(source) : "memory");
}

INLINE void store_bytes(void* target, u32 source, u32 bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(target), "r"(source), "r"(bytes)
               : "memory");
}

INLINE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
INLINE void wait_until_stores_have_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// ---- wgmma

// Rows of 128 bytes under the 128-byte swizzle. Each group of eight starts `group_bytes` after the one before.
INLINE u64 describe_rows(u32 first_row, u32 group_bytes = 1024) {
  return u64(0x40000000 | group_bytes >> 4) << 32 | 1 << 16 | (first_row & 0x3FFFF) >> 4;
}

// ---- The 16-bit type, which the macro BFLOAT16 chooses

INLINE u32 round_pair(float low, float high) {
  u32 pair;
  if (BFLOAT16)
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

INLINE float widen(u16 bits) {
  if (BFLOAT16) return __uint_as_float(u32(bits) << 16);
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// ---- Quantizing to FP8

INLINE float larger_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// The scale of a group whose largest magnitude this is.
INLINE float group_scale(float largest) { return larger_or_nan(largest / 448, 0x1p-126f); }

INLINE u16 encode_pair(float low, float high) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}
