// The fibers, and the twins that involve more than one thread. See emulator.h.
#include "emulator.h"

#include <ucontext.h>

#include <algorithm>
#include <deque>
#include <map>
#include <memory>
#include <vector>

Coordinates blockIdx, threadIdx;

namespace emulator {
namespace {

constexpr unsigned kWarp = 32;
constexpr size_t kStackBytes = 256 * 1024;
constexpr int kFractionBits = 23, kNoExponent = -400;  // the second lies below that of any product

enum class State { ready, in_warp_operation, at_barrier, done };
struct Copy { void* to; const void* from; int bytes; };
struct Offer { uint64_t bits; const void* row; int a[4], b[2]; };

struct Fiber {
  void* resume[5];
  bool has_started;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  State state;
  const void* barrier;
  unsigned operations;  // of the whole warp, so far
  Offer offers[2];      // a lane may be one operation ahead of those that still read its last offer
  std::deque<std::vector<Copy>> groups;  // the last one is still open
};

std::deque<Fiber> fibers;
void* scheduler[5];
Kernel running;
void** running_arguments;
int shared_limit;
std::map<int, void*> shared_buffers;

[[noreturn]] void fail(const char* cause) {
  fprintf(stderr, "emulator: %s (block %u, thread %u)\n", cause, blockIdx.x, threadIdx.x);
  _Exit(3);
}

Fiber& self() { return fibers[threadIdx.x]; }

// swapcontext makes a system call each time, so a ucontext only starts a fiber.
__attribute__((noipa)) void jump(void** to) { __builtin_longjmp(to, 1); }

__attribute__((noipa)) void pause(State state) {
  self().state = state;
  if (!__builtin_setjmp(self().resume)) jump(scheduler);
}

void start() {
  running(running_arguments);
  pause(State::done);
}

__attribute__((noipa)) void enter(Fiber& fiber) {
  if (__builtin_setjmp(scheduler)) return;
  if (fiber.has_started) jump(fiber.resume);
  fiber.has_started = true;
  static ucontext_t context;
  if (!context.uc_stack.ss_sp) getcontext(&context);
  context.uc_stack = {fiber.stack.get(), 0, kStackBytes};
  makecontext(&context, start, 0);
  setcontext(&context);
}

// Gives each lane's offer, once all 32 have made theirs.
auto meet(const Offer& offer) {
  const unsigned turn = self().operations++ % 2, first = threadIdx.x / kWarp * kWarp;
  self().offers[turn] = offer;
  pause(State::in_warp_operation);
  return [=](unsigned lane) -> const Offer& { return fibers[first + lane].offers[turn]; };
}

void run_warp(unsigned first, bool reversed) {
  for (;;) {
    for (unsigned n = 0; n < kWarp; ++n) {
      threadIdx.x = first + (reversed ? kWarp - 1 - n : n);
      enter(self());
    }
    for (unsigned n = 1; n < kWarp; ++n) {
      if (fibers[first + n].state != fibers[first].state) fail("a warp diverges at a barrier or shuffle");
    }
    if (fibers[first].state != State::in_warp_operation) return;
  }
}

void run_block(unsigned threads, bool reversed) {
  for (unsigned n = 0; n < threads; ++n) {
    Fiber& fiber = fibers[n];
    fiber.has_started = false;
    fiber.operations = 0;
    fiber.groups.assign(1, {});
  }
  do {
    for (unsigned n = 0; n < threads; n += kWarp) run_warp(reversed ? threads - kWarp - n : n, reversed);
    for (unsigned n = 0; n < threads; ++n) {
      const bool is_elsewhere = fibers[n].state == State::at_barrier && fibers[n].barrier != fibers[0].barrier;
      if (fibers[n].state != fibers[0].state || is_elsewhere) fail("a barrier is divergent");
    }
  } while (fibers[0].state != State::done);
  for (auto [offset, memory] : shared_buffers) free(memory);
  shared_buffers.clear();
}

float operand(Operands kind, int bits, unsigned k) {
  if (kind == Operands::tf32) return __int_as_float(bits & ~0x1fff);
  const unsigned short half = unsigned(bits) >> (k % 2 * 16);
  return kind == Operands::float16 ? half_to_float(half) : __int_as_float(unsigned(half) << 16);
}

// One step of a tensor core, after Khattak and Mikaitis, "Accurate Models of NVIDIA Tensor Cores". The
// products are exact. They and the running sum are aligned to the largest exponent among them and cut
// off `extra_bits` below float32's last place. Then they are added, and the total is cut to float32.
float truncating_sum(float sum, const float* left, const float* right, unsigned count, int extra_bits) {
  double exact = sum;
  int top = sum ? ilogbf(sum) : kNoExponent;
  for (unsigned k = 0; k < count; ++k) exact += double(left[k]) * right[k];
  if (!isfinite(exact)) return exact;
  for (unsigned k = 0; k < count; ++k) {
    if (left[k] && right[k]) top = std::max(top, ilogbf(left[k]) + ilogbf(right[k]));
  }
  const double unit = ldexp(1, top - kFractionBits - extra_bits);
  double units = trunc(sum / unit);
  for (unsigned k = 0; k < count; ++k) units += trunc(double(left[k]) * right[k] / unit);
  const float nearest = units * unit;
  return isfinite(nearest) && fabs(nearest) > fabs(units * unit) ? nextafterf(nearest, 0) : nearest;
}

}  // namespace

void launch(Kernel kernel, void** arguments, unsigned blocks, unsigned threads, int shared_bytes) {
  if (threads % kWarp || threads > 1024) fail("a block is not 1 to 32 whole warps");
  const bool reversed = getenv("EMULATOR_REVERSED");
  running = kernel, running_arguments = arguments, shared_limit = shared_bytes;
  while (fibers.size() < threads) fibers.emplace_back();
  for (unsigned n = 0; n < blocks; ++n) {
    blockIdx.x = reversed ? blocks - 1 - n : n;
    run_block(threads, reversed);
  }
}

void* shared(int offset_bytes, int size_bytes) {
  if (offset_bytes % 16 || offset_bytes + size_bytes > shared_limit) fail("a shared buffer is misplaced");
  void*& memory = shared_buffers[offset_bytes];
  if (!memory) memory = memset(malloc(size_bytes), 0xff, size_bytes);  // as floats, NaN
  return memory;
}

void require_aligned(const void* pointer, int bytes) {
  if (reinterpret_cast<uintptr_t>(pointer) % bytes) fail("an access is misaligned");
}

void barrier(const void* place) {
  self().barrier = place;
  pause(State::at_barrier);
}

uint64_t shuffle_xor(uint64_t value, int bit) { return meet({value})((threadIdx.x % kWarp) ^ bit).bits; }

// From the moment a copy starts its destination is unusable, and the data lands only at the wait.
void copy_async(void* to, const void* from, int bytes) {
  require_aligned(to, bytes);
  require_aligned(from, bytes);
  memset(to, 0xff, bytes);
  self().groups.back().push_back({to, from, bytes});
}

void commit_copies() { self().groups.emplace_back(); }

void wait_for_copies(int pending) {
  for (auto& groups = self().groups; groups.size() > pending + 1u; groups.pop_front()) {
    for (auto [to, from, bytes] : groups.front()) from ? memcpy(to, from, bytes) : memset(to, 0, bytes);
  }
}

// Lanes 8m to 8m+7 name the rows of matrix m. A lane gets two neighbours from row lane / 4.
void load_matrices(int* registers, int count, const void* row, bool transposed) {
  require_aligned(row, 16);
  const auto offer = meet({0, row});
  const unsigned g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
  for (int m = 0; m < count; ++m) {
    unsigned short pair[2];
    for (unsigned n = 0; n < 2; ++n) {
      const unsigned i = transposed ? 2 * t + n : g, j = transposed ? g : 2 * t + n;
      memcpy(&pair[n], static_cast<const char*>(offer(8 * m + i).row) + 2 * j, 2);
    }
    memcpy(&registers[m], pair, 4);
  }
}

void mma(Operands kind, const int* a, const int* b, float* sums) {
  const auto offer = meet({0, nullptr, {a[0], a[1], a[2], a[3]}, {b[0], b[1]}});
  const unsigned g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
  const unsigned in_register = kind == Operands::tf32 ? 1 : 2;
  // Hopper adds all of an instruction's products in one step. Earlier GPUs take two, and keep a bit less.
  static const bool is_before_hopper = getenv("EMULATOR_BEFORE_HOPPER");
  const unsigned depth = 8 * in_register, step = is_before_hopper ? depth / 2 : depth;
  for (unsigned n = 0; n < 4; ++n) {
    float left[16], right[16];
    for (unsigned k = 0; k < depth; ++k) {
      const unsigned owner = k / in_register % 4, far = k / in_register / 4;
      left[k] = operand(kind, offer(4 * g + owner).a[2 * far + n / 2], k);
      right[k] = operand(kind, offer(4 * (2 * t + n % 2) + owner).b[far], k);
    }
    for (unsigned k = 0; k < depth; k += step) {
      sums[n] = truncating_sum(sums[n], left + k, right + k, step, is_before_hopper ? 1 : 2);
    }
  }
}

void mma_int8(const int* a, const int* b, int* sums) {
  const auto offer = meet({0, nullptr, {a[0], a[1], a[2], a[3]}, {b[0], b[1]}});
  const unsigned g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
  for (unsigned n = 0; n < 4; ++n) {
    for (unsigned k = 0; k < 32; ++k) {
      const unsigned owner = k / 4 % 4, far = k / 16, shift = k % 4 * 8;
      const int8_t left = offer(4 * g + owner).a[2 * far + n / 2] >> shift;
      const int8_t right = offer(4 * (2 * t + n % 2) + owner).b[far] >> shift;
      sums[n] = unsigned(sums[n]) + left * right;
    }
  }
}

float half_to_float(unsigned short bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                     : exponent     ? ldexpf(1024 + fraction, exponent - 25)
                                    : ldexpf(fraction, -24);
  return bits >> 15 ? -size : size;
}

unsigned short float_to_half(float value) {
  const unsigned short sign = signbit(value) ? 0x8000 : 0;
  if (isnan(value)) return 0x7fff;
  if (fabsf(value) >= 65520) return sign | 0x7c00;
  const int exponent = fabsf(value) < 0x1p-14f ? -14 : ilogbf(value);
  return sign | (((exponent + 14) << 10) + int(rintf(ldexpf(fabsf(value), 10 - exponent))));
}

}  // namespace emulator
