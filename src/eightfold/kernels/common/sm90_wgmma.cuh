// Hopper's 16-bit matrix instruction. Its inline assembly lists every accumulator register.

namespace attention {

#define FOUR_SUMS(i) "+f"(sum[i]), "+f"(sum[i + 1]), "+f"(sum[i + 2]), "+f"(sum[i + 3])
#define SIXTEEN_SUMS(i) FOUR_SUMS(i), FOUR_SUMS(i + 4), FOUR_SUMS(i + 8), FOUR_SUMS(i + 12)
#define FIRST_32 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SECOND_32 \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(keep_sum)), "n"(int(TRANSPOSED))

// Starts sum (64 x 128) += a (64 x 16) times b. Unless TRANSPOSED, b's 16 values lie side by side.
template <bool TRANSPOSED>
INLINE void start_multiply(float (&sum)[64], const u32 (&a)[4], u64 b, bool keep_sum) {
  asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %69, 0;\n"
               "wgmma.mma_async.sync.aligned.m64n128k16.f32." OPERAND "." OPERAND " {" FIRST_32 ", " SECOND_32 "}, "
               "{%64, %65, %66, %67}, %68, keep, 1, 1, %70; }"
               : SIXTEEN_SUMS(0), SIXTEEN_SUMS(16), SIXTEEN_SUMS(32), SIXTEEN_SUMS(48) : INPUTS);
}

template <bool TRANSPOSED>
INLINE void start_multiply(float (&sum)[32], const u32 (&a)[4], u64 b, bool keep_sum) {
  asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %37, 0;\n"
               "wgmma.mma_async.sync.aligned.m64n64k16.f32." OPERAND "." OPERAND " {" FIRST_32 "}, "
               "{%32, %33, %34, %35}, %36, keep, 1, 1, %38; }"
               : SIXTEEN_SUMS(0), SIXTEEN_SUMS(16) : INPUTS);
}

// With both operands in shared memory, and neither transposed.
INLINE void start_multiply(float (&sum)[32], u64 a, u64 b, bool keep_sum) {
  asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %34, 0;\n"
               "wgmma.mma_async.sync.aligned.m64n64k16.f32." OPERAND "." OPERAND " {" FIRST_32 "}, "
               "%32, %33, keep, 1, 1, 0, 0; }"
               : SIXTEEN_SUMS(0), SIXTEEN_SUMS(16) : "l"(a), "l"(b), "r"(int(keep_sum)));
}

// A transposed operand: rows of 64 values, whose next 64 are 1024 bytes on. Each group of eight rows starts
// `group_bytes` after the one before.
INLINE u64 describe_transposed(u32 first_row, u32 group_bytes) {
  return u64(0x40000000 | group_bytes >> 4) << 32 | (1024 >> 4) << 16 | (first_row & 0x3FFFF) >> 4;
}

INLINE void open_multiplies() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void close_multiplies() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// The compiler moves no arithmetic on these registers past this point.
template <int COUNT>
INLINE void pin(float (&values)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

// Waits for `sum`. The LATER groups of multiplies that were started after it may still be running.
template <int LATER, int COUNT>
INLINE void wait_for_sum(float (&sum)[COUNT]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LATER) : "memory");
  pin(sum);
}

}  // namespace attention
