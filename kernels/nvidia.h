// The instructions that the shared kernels need, for NVIDIA GPUs from sm_80 on.
#pragma once

#define DEVICE __device__ __forceinline__
#define HOST_DEVICE DEVICE
#define KERNEL(threads, blocks) extern "C" __global__ __launch_bounds__(threads, blocks) void
#define DYNAMIC_SHARED(name) extern __shared__ __align__(1024) u8 name[]

constexpr int LANES = 32;

DEVICE int thread_index() { return threadIdx.x; }
DEVICE int block_index() { return blockIdx.x; }
DEVICE void sync_block() { __syncthreads(); }
DEVICE void sync_warp() { __syncwarp(); }

// The shuffle tells the compiler that the value is the same in all lanes.
DEVICE int warp_index() { return __shfl_sync(~0u, threadIdx.x / LANES, 0); }

// The value that lane `index` of this lane's quad holds.
DEVICE u32 from_quad(u32 value, int index) { return __shfl_sync(~0u, value, index, 4); }

DEVICE float from_quad(float value, int index) { return __shfl_sync(~0u, value, index, 4); }

template <class T> DEVICE Pair<T> from_quad(Pair<T> pair, int index) {
  if constexpr (same<T, float>) {
    return {from_quad(pair.first, index), from_quad(pair.second, index)};
  } else {
    return {from_quad(pair.bits, index)};
  }
}

// Programmatic dependent launch: a kernel starts while the one before it still runs, and may
// touch nothing but its weights until wait_for_inputs() returns.
DEVICE void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Reads past L1, so that it sees the kernel before last even ahead of wait_for_inputs().
DEVICE int load_from_l2(const int* from) { return __ldcg(from); }

// One instruction each, and off by at most two units in the last place.
DEVICE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Arithmetic on pairs.

DEVICE u32 and_or(u32 value, u32 mask, u32 bits) {
  u32 out;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(out) : "r"(value), "r"(mask), "r"(bits));
  return out;
}

// Given two shifts instead, the compiler would also keep one of them.
DEVICE u32 turn_left(u32 value, u32 bits) {
  u32 out;
  asm("shf.l.wrap.b32 %0, %1, %1, %2;" : "=r"(out) : "r"(value), "r"(bits));
  return out;
}

// One 16-bit half of `pair` in both halves. In this form, arithmetic on pairs gets that for free.
DEVICE u32 splat(u32 pair, int half) {
  u32 out;
  if (half) {
    asm("{ .reg .b16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {b, b}; }" : "=r"(out) : "r"(pair));
  } else {
    asm("{ .reg .b16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {a, a}; }" : "=r"(out) : "r"(pair));
  }
  return out;
}

template <class T> DEVICE u32 fma2(u32 a, u32 b, u32 c) {
  u32 out;
  if constexpr (same<T, f16>) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(out) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(out) : "r"(a), "r"(b), "r"(c));
  }
  return out;
}

template <class T> DEVICE u32 add2(u32 a, u32 b) {
  return fma2<T>(a, same<T, f16> ? 0x3C003C00 : 0x3F803F80, b);
}

template <class T> DEVICE u32 mul2(u32 a, u32 b) { return fma2<T>(a, b, 0x80008000); }

// Rounds to nearest even.
template <class T> DEVICE u32 round2(float first, float second) {
  u32 out;
  if constexpr (same<T, f16>) {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(out) : "f"(first), "f"(second));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(out) : "f"(first), "f"(second));
  }
  return out;
}

DEVICE Pair<float> widen(Pair<float> pair) { return pair; }

DEVICE Pair<float> widen(Pair<bf16> pair) {
  return {__uint_as_float(pair.bits << 16), __uint_as_float(pair.bits & 0xFFFF0000)};
}

DEVICE Pair<float> widen(Pair<f16> pair) {
  Pair<float> out;
  asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }"
      : "=f"(out.first), "=f"(out.second)
      : "r"(pair.bits));
  return out;
}

// A scale is bf16's exponent, except that the least, 2^-127, is subnormal.
DEVICE Pair<bf16> as_bf16(Pair<e8m0> pair) {
  const u32 exponents = __byte_perm(pair.bits, 0, 0x4140) << 7;
  u32 out;
  asm("max.bf16x2 %0, %1, %2;" : "=r"(out) : "r"(exponents), "r"(0x00400040));
  return {out};
}

// Each lane converts its own scales once, and not those of its whole quad.
DEVICE Pair<bf16> from_quad(Pair<e8m0> pair, int index) { return from_quad(as_bf16(pair), index); }

// The low or the high two of four finite fp8 codes. Moved into T's exponent and mantissa, a code
// reads as its value over a power of two, subnormal ones too.
template <class T, class Fp8> DEVICE u32 placed_fp8(u32 codes, int half) {
  constexpr int SHIFT = (same<T, f16> ? 10 : 7) - (same<Fp8, e4m3> ? 3 : 2);
  u32 out;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(out) : "r"(codes), "r"(half ? 0xB3A2 : 0x9180));  // signs
  return out << SHIFT & (0x8000 | 0x7F << SHIFT) * 0x10001u;
}

// That power's exponent in bf16.
template <class Fp8> constexpr u32 PLACED_EXPONENT = same<Fp8, e4m3> ? 120 : 112;

// The same two codes at their own value.
template <class T, class Fp8> DEVICE u32 from_fp8(u32 codes, int half) {
  constexpr bool HALF = same<T, f16>, E4 = same<Fp8, e4m3>;
  if constexpr (HALF && !E4) return __byte_perm(codes, 0, half ? 0x3424 : 0x1404);
#if __CUDA_ARCH__ >= 890
  if constexpr (HALF) {
    u32 out;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(out) : "h"(u16(codes >> 16 * half)));
    return out;
  }
#endif
  constexpr u32 POWER = HALF ? 0x5C00 : (127 + PLACED_EXPONENT<Fp8>) << 7;  // 2^8 for f16
  return mul2<T>(placed_fp8<T, Fp8>(codes, half), POWER * 0x10001);
}

// Two pairs of f16 as four fp8 codes, for values that fit exactly. e5m2 is f16's high byte.
template <class Fp8> DEVICE u32 to_fp8(u32 low, u32 high) {
  if constexpr (same<Fp8, e5m2>) return __byte_perm(low, high, 0x7531);
  u16 codes[2];
  asm("cvt.rn.satfinite.e4m3x2.f16x2 %0, %1;" : "=h"(codes[0]) : "r"(low));
  asm("cvt.rn.satfinite.e4m3x2.f16x2 %0, %1;" : "=h"(codes[1]) : "r"(high));
  return codes[0] | codes[1] << 16;
}

// What L2 drops first should be data that passes only once, not tokens or the next kernel's code.
DEVICE u64 drop_first() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

// Loads of data that is read once. They are volatile so that they stay where they are written,
// far ahead of their use.

DEVICE Words load_once(const Words* from) {
  Words out;
  asm volatile("ld.global.nc.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(out.at[0]), "=r"(out.at[1]), "=r"(out.at[2]), "=r"(out.at[3])
               : "l"(from), "l"(drop_first()));
  return out;
}

template <class T> DEVICE Pair<T> load_once(const Pair<T>* from) {
  Pair<T> out;
  if constexpr (same<T, float>) {
    asm volatile("ld.global.nc.v2.f32 {%0, %1}, [%2];"
                 : "=f"(out.first), "=f"(out.second)
                 : "l"(from));
  } else {
    asm volatile("ld.global.nc.u32 %0, [%1];" : "=r"(out.bits) : "l"(from));
  }
  return out;
}

DEVICE float load_once(const float* from) {
  float out;
  asm volatile("ld.global.nc.f32 %0, [%1];" : "=f"(out) : "l"(from));
  return out;
}

DEVICE u32 load_once(const u16* from) {
  u32 out;
  asm volatile("ld.global.nc.u16 %0, [%1];" : "=r"(out) : "l"(from));
  return out;
}

DEVICE Pair<e8m0> load_once(const Pair<e8m0>* from) { return {u16(load_once(&from->bits))}; }

// Shared memory.

DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Starts a copy of 16 bytes, or writes zeros without reading `from`.
DEVICE void copy_async(void* to, const void* from, bool read) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(read ? 16 : 0)
               : "memory");
}

DEVICE void close_copy_batch() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING> DEVICE void wait_for_copy_batches() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Four 8x8 blocks in the matrix unit's order. Lane l names row l % 8 of block l / 8.
DEVICE Words load_matrices(u32 row) {
  Words out;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out.at[0]), "=r"(out.at[1]), "=r"(out.at[2]), "=r"(out.at[3])
               : "r"(row)
               : "memory");
  return out;
}

// sum[16 rows x 8 tokens] += weights[16 rows x 16 k] * x[16 k x 8 tokens]
template <class T> DEVICE void multiply_add(float (&sum)[4], Words weights, u32 x0, u32 x1) {
#define MMA(type)                                                                                \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                     \
      ".f32 "                                                                                    \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                          \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                                   \
      : "r"(weights.at[0]), "r"(weights.at[1]), "r"(weights.at[2]), "r"(weights.at[3]), "r"(x0), \
        "r"(x1))
  if constexpr (same<T, f16>) {
    MMA("f16");
  } else {
    MMA("bf16");
  }
#undef MMA
}
