// Runs generated CUDA on the host. Each thread of a block is a fiber, and each function of the
// prelude that touches hardware has a twin here. It finds faults; its speed means nothing.
//
// One warp runs as far as it can before the next starts, so a missing barrier gives a wrong answer
// in one of the two orders. Every shared buffer is an allocation of its own, for AddressSanitizer.
#pragma once
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define TILEWRIGHT_EMULATED
#define TW_DEVICE static inline
#define __global__
#define __launch_bounds__(...)

struct Coordinates { unsigned x; };
extern Coordinates blockIdx, threadIdx;

inline float __int_as_float(int bits) { float x; memcpy(&x, &bits, 4); return x; }
inline int __float_as_int(float x) { int bits; memcpy(&bits, &x, 4); return bits; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline double __dadd_rn(double a, double b) { return a + b; }
inline double __dsub_rn(double a, double b) { return a - b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline int __float2int_rn(float x) { return isnan(x) ? 0 : fmin(fmax(rint(x), INT32_MIN), INT32_MAX); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }

namespace emulator {

using Kernel = void (*)(void** arguments);
void launch(Kernel kernel, void** arguments, unsigned blocks, unsigned threads, int shared_bytes);
void* shared(int offset_bytes, int size_bytes);
void require_aligned(const void* pointer, int bytes);
void barrier(const void* place);
uint64_t shuffle_xor(uint64_t value, int bit);
void copy_async(void* to, const void* from, int bytes);
void commit_copies();
void wait_for_copies(int pending);
void load_matrices(int* registers, int count, const void* row, bool transposed);
enum class Operands { float16, bfloat16, tf32 };
void mma(Operands kind, const int* a, const int* b, float* sums);
void mma_int8(const int* a, const int* b, int* sums);
float half_to_float(unsigned short bits);
unsigned short float_to_half(float value);

}  // namespace emulator

namespace tw {

struct half;
template <typename T, int N> struct vector;

template <typename T> T* shared(int offset_bytes, int size_bytes) {
  return static_cast<T*>(emulator::shared(offset_bytes, size_bytes));
}

template <int N, typename T> vector<T, N> load(const T* from) {
  emulator::require_aligned(from, N * sizeof(T));
  vector<T, N> value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <int N, typename T> void store(T* to, vector<T, N> value) {
  emulator::require_aligned(to, N * sizeof(T));
  memcpy(to, &value, sizeof value);
}

__attribute__((noinline)) inline void barrier() { emulator::barrier(__builtin_return_address(0)); }

template <int Bit, typename T> void shuffle_xor(T& result, T value) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof value);
  bits = emulator::shuffle_xor(bits, Bit);
  memcpy(&result, &bits, sizeof result);
}

template <typename Half> float to_float(Half value) { return emulator::half_to_float(value.bits); }
template <typename Half = half> Half to_half(float value) { return {emulator::float_to_half(value)}; }

inline short to_bfloat16(float value) {
  const unsigned bits = __float_as_int(value);
  return isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline float flushed(float x) { return fpclassify(x) == FP_SUBNORMAL ? copysignf(0, x) : x; }
inline float quick_exp2(float x) { return flushed(exp2f(x)); }
inline float quick_reciprocal(float x) { return flushed(1 / flushed(x)); }

template <int Bytes> void copy_async(void* to, const void* from, bool exists, bool wanted) {
  if (wanted) emulator::copy_async(to, exists ? from : nullptr, Bytes);
}
inline void commit_copies() { emulator::commit_copies(); }
template <int Pending> void wait_for_copies() { emulator::wait_for_copies(Pending); }

template <int Transposed> void load_matrices(int& a, int& b, const void* row) {
  int loaded[2];
  emulator::load_matrices(loaded, 2, row, Transposed);
  a = loaded[0], b = loaded[1];
}

template <int Transposed> void load_matrices(int& a, int& b, int& c, int& d, const void* row) {
  int loaded[4];
  emulator::load_matrices(loaded, 4, row, Transposed);
  a = loaded[0], b = loaded[1], c = loaded[2], d = loaded[3];
}

// To nearest, with ties away from zero.
inline void to_tf32(int& result, float value) {
  result = isfinite(value) ? (__float_as_int(value) + 0x1000u) & ~0x1fffu : __float_as_int(value);
}

inline void to_float16_pair(int& result, float low, float high) {
  result = emulator::float_to_half(low) | unsigned(emulator::float_to_half(high)) << 16;
}

inline void to_bfloat16_pair(int& result, float low, float high) {
  result = uint16_t(to_bfloat16(low)) | unsigned(uint16_t(to_bfloat16(high))) << 16;
}

inline void mma_int8(int& d0, int& d1, int& d2, int& d3, int a0, int a1, int a2, int a3,
                     int b0, int b1, int c0, int c1, int c2, int c3) {
  int a[] = {a0, a1, a2, a3}, b[] = {b0, b1}, sums[] = {c0, c1, c2, c3};
  emulator::mma_int8(a, b, sums);
  d0 = sums[0], d1 = sums[1], d2 = sums[2], d3 = sums[3];
}

#define TW_MMA(name, kind)                                                                     \
  inline void name(float& d0, float& d1, float& d2, float& d3, int a0, int a1, int a2, int a3, \
                   int b0, int b1, float c0, float c1, float c2, float c3) {                   \
    int a[] = {a0, a1, a2, a3}, b[] = {b0, b1};                                                \
    float sums[] = {c0, c1, c2, c3};                                                           \
    emulator::mma(emulator::Operands::kind, a, b, sums);                                       \
    d0 = sums[0], d1 = sums[1], d2 = sums[2], d3 = sums[3];                                    \
  }
TW_MMA(mma_float16, float16)
TW_MMA(mma_bfloat16, bfloat16)
TW_MMA(mma_float32, tf32)

}  // namespace tw

// Calls a kernel with the pointers and dims of an argument list.
template <typename... Pointers> void call_kernel(void (*kernel)(Pointers...), void** arguments) {
  struct Call { Call(void (*kernel)(Pointers...), Pointers... pointers) { kernel(pointers...); } };
  Call{kernel, (Pointers)(*arguments++)...};  // braces evaluate from left to right
}
