namespace tw {

struct half { unsigned short bits; };  // bfloat16 values are plain shorts
template <typename T, int N> struct alignas(sizeof(T) * N) vector { T at[N]; };

}  // namespace tw

// All that touches the hardware is below. A host emulator defines the macro, and brings twins.
#ifndef TILEWRIGHT_EMULATED
#define TW_DEVICE [[maybe_unused]] static __device__ __forceinline__

namespace tw {

template <typename T> TW_DEVICE T* shared(int offset_bytes, int /* size_bytes */) {
  extern __shared__ __align__(128) unsigned char block_memory[];
  return reinterpret_cast<T*>(block_memory + offset_bytes);
}

template <int N, typename T> TW_DEVICE vector<T, N> load(const T* from) {
  return *reinterpret_cast<const vector<T, N>*>(from);
}

template <int N, typename T> TW_DEVICE void store(T* to, vector<T, N> value) {
  *reinterpret_cast<vector<T, N>*>(to) = value;
}

TW_DEVICE void barrier() { __syncthreads(); }

template <int Bit, typename T> TW_DEVICE void shuffle_xor(T& result, T value) {
  result = __shfl_xor_sync(0xffffffffu, value, Bit);
}

TW_DEVICE float to_float(half value) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
}

TW_DEVICE half to_half(float value) {
  half result;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
  return result;
}

// These two are one instruction each. They take subnormal operands and results as zero.
TW_DEVICE float quick_exp2(float x) {  // within 2 ULP
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

TW_DEVICE float quick_reciprocal(float x) {  // within 1 ULP
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

TW_DEVICE unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

// nvcc reads the kernels once more for the host, with no architecture, and needs every name then.
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800

TW_DEVICE short to_bfloat16(float value) {
  short result;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result) : "f"(value));
  return result;
}

TW_DEVICE float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

TW_DEVICE float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Writes zeros if the source does not exist. The data has landed once its group is waited for.
template <int Bytes> TW_DEVICE void copy_async(void* to, const void* from, bool exists, bool wanted) {
  if (!wanted) return;
  const int read_bytes = exists ? Bytes : 0;
  if constexpr (Bytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(shared_address(to)), "l"(from), "r"(read_bytes) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                 :: "r"(shared_address(to)), "l"(from), "n"(Bytes), "r"(read_bytes) : "memory");
  }
}

TW_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int Pending> TW_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" :: "n"(Pending) : "memory");
}

template <int Transposed> TW_DEVICE void load_matrices(int& a, int& b, const void* row) {
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                 : "=r"(a), "=r"(b) : "r"(shared_address(row)) : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(a), "=r"(b) : "r"(shared_address(row)) : "memory");
  }
}

template <int Transposed> TW_DEVICE void load_matrices(int& a, int& b, int& c, int& d, const void* row) {
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"(shared_address(row)) : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"(shared_address(row)) : "memory");
  }
}

TW_DEVICE void to_tf32(int& result, float value) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(result) : "f"(value));
}

TW_DEVICE void to_float16_pair(int& result, float low, float high) {
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(result) : "f"(low), "f"(high));
}

TW_DEVICE void to_bfloat16_pair(int& result, float low, float high) {
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(result) : "f"(low), "f"(high));
}

// Sum is the type of the accumulators, and R the letter by which asm names their registers.
#define TW_MMA(name, form, Sum, R)                                                        \
  TW_DEVICE void name(Sum& d0, Sum& d1, Sum& d2, Sum& d3, int a0, int a1, int a2, int a3, \
                      int b0, int b1, Sum c0, Sum c1, Sum c2, Sum c3) {                   \
    asm volatile("mma.sync.aligned." form                                                 \
                 " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %11, %12, %13};"   \
                 : "=" R(d0), "=" R(d1), "=" R(d2), "=" R(d3)                             \
                 : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1),                  \
                   R(c0), R(c1), R(c2), R(c3));                                           \
  }
TW_MMA(mma_float16, "m16n8k16.row.col.f32.f16.f16.f32", float, "f")
TW_MMA(mma_bfloat16, "m16n8k16.row.col.f32.bf16.bf16.f32", float, "f")
TW_MMA(mma_float32, "m16n8k8.row.col.f32.tf32.tf32.f32", float, "f")
TW_MMA(mma_int8, "m16n8k32.row.col.s32.s8.s8.s32", int, "r")

#else  // no asynchronous copies: they land at once

template <int Bytes> TW_DEVICE void copy_async(void* to, const void* from, bool exists, bool wanted) {
  using Piece = vector<int, Bytes / 4>;
  if (wanted) *static_cast<Piece*>(to) = exists ? *static_cast<const Piece*>(from) : Piece{};
}
TW_DEVICE void commit_copies() {}
template <int Pending> TW_DEVICE void wait_for_copies() {}

#endif

}  // namespace tw
#endif

namespace tw {

// These pass NaN on.
template <typename T> TW_DEVICE T maximum(T a, T b) { return a < b || b != b ? b : a; }
template <typename T> TW_DEVICE T minimum(T a, T b) { return b < a || b != b ? b : a; }

}  // namespace tw
