// The kernels that check a candidate's tensors where they lie. They share no code with the generator.
// Each takes one job, which inspection.py writes as 64-bit words in the order of its fields.

typedef unsigned long long Word;

const int kBlockThreads = 256;
enum Rule { kInRange, kAnything, kNan };

struct Job {
  void* data;
  Word count, threads;
  int* alarm;  // any thread that finds a fault writes 1 here
};

struct PoisonJob : Job {
  Word poison;
};

struct ChecksumJob : Job {
  Word* sums;  // one for each thread
};

struct OutputJob : Job {
  Word element_bytes;
  Word sign;                     // the sign bit, or 0 if there is none
  Word infinity;                 // the bits of infinity, or 0 for an integer
  Word least_poison, most_poison;  // no kernel writes an element whose bits lie between these
  Word checked;
  const long long* places;  // this and the rest have an entry for each checked element
  const void *low, *high;
  const unsigned char* rules;
};

#define FOR_EACH(n, count) \
  for (Word n = Word(blockIdx.x) * kBlockThreads + threadIdx.x; n < (count); n += job.threads)

#ifndef TW_DEVICE
#define TW_DEVICE static __device__ __forceinline__
#endif

TW_DEVICE Word bits_at(const OutputJob& job, const void* array, Word n) {
  if (job.element_bytes == 1) return static_cast<const unsigned char*>(array)[n];
  if (job.element_bytes == 2) return static_cast<const unsigned short*>(array)[n];
  if (job.element_bytes == 4) return static_cast<const unsigned*>(array)[n];
  return static_cast<const Word*>(array)[n];
}

// Gives a number that orders elements as their values do. NaNs lie beyond the infinities.
TW_DEVICE Word rank_of(const OutputJob& job, Word bits) {
  if (!job.infinity) return bits ^ job.sign;
  const Word magnitude = bits & ~job.sign;
  return bits & job.sign ? job.sign - magnitude : job.sign + magnitude;
}

TW_DEVICE Word own_sum(const ChecksumJob& job) {
  Word sum = 0;
  FOR_EACH(n, job.count) sum += static_cast<const Word*>(job.data)[n];
  return sum;
}

extern "C" __global__ void
tw_poison(const PoisonJob* given) {
  const PoisonJob job = *given;
  FOR_EACH(n, job.count) static_cast<Word*>(job.data)[n] = job.poison;
}

extern "C" __global__ void
tw_record_checksums(const ChecksumJob* given) {
  const ChecksumJob job = *given;
  FOR_EACH(thread, job.threads) job.sums[thread] = own_sum(job);
}

extern "C" __global__ void
tw_compare_checksums(const ChecksumJob* given) {
  const ChecksumJob job = *given;
  FOR_EACH(thread, job.threads) {
    if (job.sums[thread] != own_sum(job)) *job.alarm = 1;
  }
}

extern "C" __global__ void
tw_judge_output(const OutputJob* given) {
  const OutputJob job = *given;
  bool is_wrong = false;
  FOR_EACH(n, job.count) {
    const Word bits = bits_at(job, job.data, n);
    is_wrong |= job.least_poison <= bits && bits <= job.most_poison;
  }
  FOR_EACH(n, job.checked) {
    const Word bits = bits_at(job, job.data, job.places[n]), rank = rank_of(job, bits);
    const Word low = rank_of(job, bits_at(job, job.low, n));
    const Word high = rank_of(job, bits_at(job, job.high, n));
    const bool is_nan = job.infinity && (bits & ~job.sign) > job.infinity;
    if (job.rules[n] == kInRange) is_wrong |= is_nan || rank < low || rank > high;
    if (job.rules[n] == kNan) is_wrong |= !is_nan;
  }
  if (is_wrong) *job.alarm = 1;
}
