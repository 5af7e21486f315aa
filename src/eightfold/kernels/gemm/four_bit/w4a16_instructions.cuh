// The instructions of `w4a16_gemm.cu`, one small function each. Shared memory is addressed by 32-bit offsets.
//
// The macro TURING keeps to what sm_75 has.

#pragma once

#include "w4a16_pairs.cuh"

extern __shared__ __align__(128) u8 shared[];

// ---- Programmatic dependent launch, if the macro OVERLAP is set

INLINE void let_next_kernel_start() {
#if OVERLAP
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INLINE void wait_for_earlier_kernels() {
#if OVERLAP
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// ---- Memory

INLINE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Hides how these were worked out, so that the compiler keeps them in registers and does not repeat that in a loop.
template <class T>
INLINE const T* keep_in_register(const T* address) {
  asm volatile("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

INLINE int keep_in_register(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// On Turing a copy is done when this returns. Later GPUs do it in the background, and bypass L1.
INLINE void copy_16_bytes(u32 offset, const u8* source) {
#if TURING
  *reinterpret_cast<uint4*>(shared + offset) = __ldg(reinterpret_cast<const uint4*>(source));
#else
  const u32 target = __cvta_generic_to_shared(shared) + offset;
  unsigned long long read_once;  // so that the codes do not push activations and scales out of L2
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(read_once));
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::256B [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "l"(read_once) : "memory");
#endif
}

INLINE void commit_copies() {
#if !TURING
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for this thread's copies, except those of its last PENDING commits.
template <int PENDING>
INLINE void wait_for_copies() {
#if !TURING
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

// Lane l gives the offset of row l, which is 16 bytes. It gets word l % 4 of row 8 * i + l / 4 in `words[i]`.
INLINE void load_matrices(u32 (&words)[4], u32 offset) {
  const u32 source = __cvta_generic_to_shared(shared) + offset;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(source) : "memory");
}

// ---- Arithmetic

// A warp adds A[16, 16] @ B[8, 16].T to sums[16, 8]. Each thread has two pairs of rows lane / 4 (`upper`) and
// that plus 8 (`lower`) of A, and the same two of row lane / 4 of B. Its sums are columns 2 * (lane % 4) and
// the next, of its upper and then of its lower row.
INLINE void multiply_add(float (&sums)[4], const u32* upper, const u32* lower, const u32* b) {
#if TURING
#pragma unroll
  for (int pair = 0; pair < 2; ++pair)
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(upper[pair]), "r"(lower[pair]), "r"(b[pair]));
#else
  asm("mma.sync.aligned.m16n8k16.row.col.f32." HALF "." HALF ".f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(upper[0]), "r"(lower[0]), "r"(upper[1]), "r"(lower[1]), "r"(b[0]), "r"(b[1]));
#endif
}
