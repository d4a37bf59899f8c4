// The CUDA scan: one launch tallies a batch of tensors into slots that start as zero.
//
// Each block takes one stretch of one tensor, and touches its slot once. NVRTC compiles this file
// at first use, and the tests compile it as C++ for a simulator.

#include "scan/bits.h"

// Promises the compiler that the batch need not be copied to each thread before it is indexed.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 700
#define ANOMALY_IN_PLACE __grid_constant__
#else
#define ANOMALY_IN_PLACE
#endif

namespace anomaly::scan::kernel {

using Index = unsigned long long;

constexpr int kWarpThreads = 32;
constexpr int kBlockWarps = kBlockThreads / kWarpThreads;
constexpr unsigned kWholeWarp = 0xffffffff;

// 32 bits count a block's share of up to 2^44 values.
template <class E>
using ThreadCounts = Counts<E, unsigned>;

// What some threads have found, in terms that do not depend on the format.
struct Findings {
  unsigned nan, positive_inf, negative_inf;
  unsigned long long largest;  // the bits of a double

  __device__ __forceinline__ void add(const Findings& other) {
    nan += other.nan;
    positive_inf += other.positive_inf;
    negative_inf += other.negative_inf;
    largest = other.largest > largest ? other.largest : largest;
  }
};

template <class T>
__device__ __forceinline__ T load(const char* address) {
  return __ldg(reinterpret_cast<const T*>(address));
}

template <class Bits>
__device__ __forceinline__ Bits value_in(const uint4& pack, int index) {
  const unsigned words[] = {pack.x, pack.y, pack.z, pack.w};
  if constexpr (sizeof(Bits) == 8) {
    return words[2 * index] | Bits(words[2 * index + 1]) << 32;
  } else {
    constexpr int kPerWord = 4 / sizeof(Bits);
    return Bits(words[index / kPerWord] >> (index % kPerWord * 8 * sizeof(Bits)));
  }
}

template <class E>
__device__ __forceinline__ void take(typename E::Bits value, ThreadCounts<E>& counts) {
  counts.add(value);
}

// As on the CPU, a clean pack costs one maximum, and only a bad one is counted.
template <class E>
__device__ __forceinline__ void take(const uint4& pack, ThreadCounts<E>& counts) {
  using Bits = typename E::Bits;
  constexpr int kValues = kPackBytes / sizeof(Bits);
  Bits top = 0;
#pragma unroll
  for (int i = 0; i < kValues; ++i) {
    const Bits magnitude = E::magnitude(value_in<Bits>(pack, i));
    top = magnitude > top ? magnitude : top;
  }
  if (top <= E::kLargestFinite) return counts.add_finite(top);
#pragma unroll
  for (int i = 0; i < kValues; ++i) counts.add(value_in<Bits>(pack, i));
}

// Takes this thread's share of a block's units. `locate` gives a unit's address.
template <class Unit, class E, class Locate>
__device__ __forceinline__ void take_units(unsigned count, Locate locate, ThreadCounts<E>& counts) {
  for (unsigned first = threadIdx.x; first < count; first += kLoadsInFlight * kBlockThreads) {
    // All loads are issued before any is used. Zero stands in past the end, and changes no tally.
    Unit units[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const unsigned index = first + i * kBlockThreads;
      units[i] = index < count ? load<Unit>(locate(index)) : Unit{};
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) take(units[i], counts);
  }
}

__device__ __forceinline__ Index offset_of(Index unit, const Dim* dims, int count) {
  Index offset = 0;
#pragma unroll 1
  for (int dim = 0; dim < count - 1; ++dim) {
    const Index outer = unit / dims[dim].size;
    offset += (unit - outer * dims[dim].size) * dims[dim].stride;
    unit = outer;
  }
  return offset + unit * dims[count - 1].stride;
}

template <class E>
__device__ __forceinline__ Findings scan_share(const Job& job, const Dim* dims) {
  using Bits = typename E::Bits;
  const Index begin = Index(blockIdx.x - job.first_block) * job.units_per_block;
  const Index left = job.units - begin;
  const unsigned count = left < job.units_per_block ? unsigned(left) : job.units_per_block;
  const auto dense = [&](unsigned unit) { return job.data + (begin + unit) * kPackBytes; };
  const auto strided = [&](unsigned unit) {
    return job.data + offset_of(begin + unit, dims, job.dims);
  };

  ThreadCounts<E> counts;
  if (job.walk == Walk::StridedValues) {
    take_units<Bits>(count, strided, counts);
  } else if (job.walk == Walk::StridedPacks) {
    take_units<uint4>(count, strided, counts);
  } else {
    take_units<uint4>(count, dense, counts);
    if (begin == 0 && threadIdx.x < job.head) {
      counts.add(load<Bits>(job.data - (threadIdx.x + 1) * sizeof(Bits)));
    }
    if (begin == 0 && threadIdx.x < job.tail) {
      counts.add(load<Bits>(job.data + job.units * kPackBytes + threadIdx.x * sizeof(Bits)));
    }
  }
  return {counts.nan(), counts.positive_inf, counts.negative_inf, E::widen(counts.largest)};
}

// The result is right in the block's first thread.
__device__ __forceinline__ Findings sum_over_block(Findings mine) {
  const bool bad = __any_sync(kWholeWarp, mine.nan | mine.positive_inf | mine.negative_inf);
#pragma unroll
  for (int distance = kWarpThreads / 2; distance > 0; distance /= 2) {
    Findings other{0, 0, 0, __shfl_xor_sync(kWholeWarp, mine.largest, distance)};
    if (bad) {
      other.nan = __shfl_xor_sync(kWholeWarp, mine.nan, distance);
      other.positive_inf = __shfl_xor_sync(kWholeWarp, mine.positive_inf, distance);
      other.negative_inf = __shfl_xor_sync(kWholeWarp, mine.negative_inf, distance);
    }
    mine.add(other);
  }

  __shared__ Findings warps[kBlockWarps];
  if (threadIdx.x % kWarpThreads == 0) warps[threadIdx.x / kWarpThreads] = mine;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int warp = 1; warp < kBlockWarps; ++warp) mine.add(warps[warp]);
  }
  return mine;
}

template <class AnyBatch>
__device__ __forceinline__ int job_of_block(const AnyBatch& batch) {
  int low = 0;
  for (int high = batch.size; high - low > 1;) {
    const int middle = (low + high) / 2;
    (batch.jobs[middle].first_block <= blockIdx.x ? low : high) = middle;
  }
  return low;
}

template <class AnyBatch>
__device__ __forceinline__ void scan_batch(const AnyBatch& batch) {
  const int index = job_of_block(batch);
  const Job& job = batch.jobs[index];
  const Findings found = sum_over_block(with_encoding(job.format, [&](auto encoding) {
    return scan_share<decltype(encoding)>(job, batch.dims + job.first_dim);
  }));
  if (threadIdx.x != 0) return;

  Tally& slot = batch.slots[index];
  if (found.nan) atomicAdd(&slot.nan, found.nan * job.repeats);
  if (found.positive_inf) atomicAdd(&slot.positive_inf, found.positive_inf * job.repeats);
  if (found.negative_inf) atomicAdd(&slot.negative_inf, found.negative_inf * job.repeats);
  atomicMax(reinterpret_cast<unsigned long long*>(&slot.largest), found.largest);
}

extern "C" __global__ void __launch_bounds__(kBlockThreads)
    anomaly_scan_small(const ANOMALY_IN_PLACE SmallBatch batch) {
  scan_batch(batch);
}

extern "C" __global__ void __launch_bounds__(kBlockThreads)
    anomaly_scan_large(const ANOMALY_IN_PLACE LargeBatch batch) {
  scan_batch(batch);
}

}  // namespace anomaly::scan::kernel
