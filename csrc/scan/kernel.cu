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
constexpr int kResidentBlocks = 4;  // for each multiprocessor: 64 KB of loads in flight

// What some threads have found. 32 bits count a block's share of up to 2^44 values.
struct Findings {
  unsigned nan, positive_inf, negative_inf;
  unsigned long long largest;  // a magnitude, in the format's own bits

  __device__ __forceinline__ void add_finite(unsigned long long magnitude) {
    largest = magnitude > largest ? magnitude : largest;
  }

  __device__ __forceinline__ void add(const Findings& other) {
    nan += other.nan;
    positive_inf += other.positive_inf;
    negative_inf += other.negative_inf;
    add_finite(other.largest);
  }

  template <class E>
  __device__ __forceinline__ void add(const Counts<E, unsigned>& counts) {
    add({counts.nan(), counts.positive_inf, counts.negative_inf, counts.largest});
  }
};

// A null address is past the end. Zero stands in there, and changes no tally.
template <class T>
__device__ __forceinline__ T load(const char* address) {
  return address ? __ldg(reinterpret_cast<const T*>(address)) : T{};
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

// What one thread loads in one round. All its loads are issued before any is used.
using Addresses = const char* [kLoadsInFlight];
using Packs = uint4[kLoadsInFlight];

template <class E>
__device__ __forceinline__ void take_values(const Addresses& addresses, Findings& found) {
  Counts<E, unsigned> counts;
#pragma unroll
  for (int i = 0; i < kLoadsInFlight; ++i) counts.add(load<typename E::Bits>(addresses[i]));
  found.add(counts);
}

// As on the CPU, clean values cost one maximum, and only bad ones are counted.
template <class E>
__device__ __forceinline__ void take_packs(Packs& packs, Findings& found) {
  using Bits = typename E::Bits;
  constexpr int kValues = kPackBytes / sizeof(Bits);
  Bits top = 0;
#pragma unroll
  for (int i = 0; i < kLoadsInFlight * kValues; ++i) {
    const Bits magnitude = E::magnitude(value_in<Bits>(packs[i / kValues], i % kValues));
    top = magnitude > top ? magnitude : top;
  }
  if (top <= E::kLargestFinite) return found.add_finite(top);

  Counts<E, unsigned> counts;
#pragma unroll 1
  for (int left = kLoadsInFlight; left > 0; --left) {
#pragma unroll
    for (int i = 0; i < kValues; ++i) counts.add(value_in<Bits>(packs[0], i));
    // Registers cannot be indexed, so the next pack moves to the front.
#pragma unroll
    for (int i = 1; i < kLoadsInFlight; ++i) packs[i - 1] = packs[i];
  }
  found.add(counts);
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

// The nth of the values that lie before and after a dense job's packs.
__device__ __forceinline__ const char* address_of_edge(const Job& job, unsigned n) {
  const unsigned width = width_of(job.format);
  if (n < job.head) return job.data - (n + 1) * width;
  return job.data + job.units * kPackBytes + (n - job.head) * width;
}

// This thread's share of its block's units. Users wait for this file to compile, so finding the
// units is written once, and only taking them is repeated for each format.
__device__ __forceinline__ Findings scan_share(const Job& job, const Dim* dims) {
  const Index begin = Index(blockIdx.x - job.first_block) * job.units_per_block;
  const Index left = job.units - begin;
  const unsigned count = left < job.units_per_block ? unsigned(left) : job.units_per_block;

  Findings found{};
  bool edge_left = begin == 0 && threadIdx.x < unsigned(job.head + job.tail);
  for (unsigned first = threadIdx.x; first < count || edge_left;
       first += kLoadsInFlight * kBlockThreads) {
    Addresses addresses{};
    if (first >= count) {
      addresses[0] = address_of_edge(job, threadIdx.x);
      edge_left = false;
    } else if (job.walk == Walk::Dense) {
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const unsigned unit = first + i * kBlockThreads;
        if (unit < count) addresses[i] = job.data + (begin + unit) * kPackBytes;
      }
    } else {
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const unsigned unit = first + i * kBlockThreads;
        if (unit < count) addresses[i] = job.data + offset_of(begin + unit, dims, job.dims);
      }
    }

    if (first >= count || job.walk == Walk::StridedValues) {
      with_encoding(job.format,
                    [&](auto format) { take_values<decltype(format)>(addresses, found); });
    } else {
      Packs packs;
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) packs[i] = load<uint4>(addresses[i]);
      with_encoding(job.format, [&](auto format) { take_packs<decltype(format)>(packs, found); });
    }
  }
  return found;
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
  const Findings found = sum_over_block(scan_share(job, batch.dims + job.first_dim));
  if (threadIdx.x != 0) return;

  Tally& slot = batch.slots[index];
  if (found.nan) atomicAdd(&slot.nan, found.nan * job.repeats);
  if (found.positive_inf) atomicAdd(&slot.positive_inf, found.positive_inf * job.repeats);
  if (found.negative_inf) atomicAdd(&slot.negative_inf, found.negative_inf * job.repeats);
  const auto widen = [&](auto format) { return format.widen(found.largest); };
  atomicMax(reinterpret_cast<unsigned long long*>(&slot.largest), with_encoding(job.format, widen));
}

extern "C" __global__ void __launch_bounds__(kBlockThreads, kResidentBlocks)
    anomaly_scan_small(const ANOMALY_IN_PLACE SmallBatch batch) {
  scan_batch(batch);
}

extern "C" __global__ void __launch_bounds__(kBlockThreads, kResidentBlocks)
    anomaly_scan_large(const ANOMALY_IN_PLACE LargeBatch batch) {
  scan_batch(batch);
}

}  // namespace anomaly::scan::kernel
