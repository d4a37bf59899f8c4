// What the CUDA kernel shares with the host: the bit logic, which the CPU scan uses too, and the
// kernel's parameters. It includes nothing, for NVRTC's sake.
#pragma once

#ifdef __CUDACC__
#define ANOMALY_PORTABLE __host__ __device__ __forceinline__
#else
#define ANOMALY_PORTABLE inline __attribute__((always_inline))
#endif

namespace anomaly::scan {

enum class Format : unsigned char {
  Float16,
  BFloat16,
  Float32,
  Float64,
  Float8E4M3FN,
  Float8E5M2,
  Float8E4M3FNUZ,
  Float8E5M2FNUZ,
  Float8E8M0FNU,
};

// The result of a scan, and the layout of a ledger slot on a device. All zero bits mean "clean".
struct Tally {
  unsigned long long nan;
  unsigned long long positive_inf;
  unsigned long long negative_inf;
  double largest;  // the largest finite magnitude, or the format's smallest if nothing is finite
};

// Which bit patterns of a format are not finite.
enum class Specials {
  Ieee,          // a full exponent: Inf if the mantissa is zero, else NaN
  FullIsNan,     // a full exponent and mantissa
  MinusZeroNan,  // the sign bit alone
};

template <class Unsigned, int kExponentBits, int kMantissaBits, int kBias, Specials kSpecials>
struct Encoding {
  using Bits = Unsigned;

  static constexpr bool kSigned = kExponentBits + kMantissaBits < 8 * sizeof(Bits);
  static constexpr bool kHasInf = kSpecials == Specials::Ieee;
  static constexpr bool kMinusZeroIsNan = kSpecials == Specials::MinusZeroNan;
  static constexpr Bits kMagnitude = Bits((1ull << (kExponentBits + kMantissaBits)) - 1);
  static constexpr Bits kSign = Bits(~kMagnitude);
  static constexpr Bits kInf = Bits(kMagnitude >> kMantissaBits << kMantissaBits);
  static constexpr Bits kLargestFinite = kHasInf ? kInf - 1 : kMagnitude - !kMinusZeroIsNan;

  // Magnitudes sort as integers, with NaN and Inf above kLargestFinite. So one integer maximum
  // tells both whether all values are finite and how large they get.
  static ANOMALY_PORTABLE Bits magnitude(Bits bits) {
    return kMinusZeroIsNan && bits == kSign ? bits : Bits(bits & kMagnitude);
  }

  // The bits of the double that equals a finite magnitude. These sort as integers too.
  static ANOMALY_PORTABLE unsigned long long widen(Bits finite) {
    unsigned long long bits = finite;
    unsigned long long bias_gap = 1023 - kBias;
    if constexpr (sizeof(Bits) < 8 && kMantissaBits > 0) {
      if (bits == 0) return 0;
      for (; bits >> kMantissaBits == 0; bits <<= 1) --bias_gap;  // subnormal here, normal there
    }
    return (bits << (52 - kMantissaBits)) + (bias_gap << 52);
  }
};

// Calls `visit` with an instance of the format's Encoding.
template <class Visit>
ANOMALY_PORTABLE auto with_encoding(Format format, Visit visit) {
  switch (format) {
    case Format::Float16:
      return visit(Encoding<unsigned short, 5, 10, 15, Specials::Ieee>{});
    case Format::BFloat16:
      return visit(Encoding<unsigned short, 8, 7, 127, Specials::Ieee>{});
    case Format::Float64:
      return visit(Encoding<unsigned long long, 11, 52, 1023, Specials::Ieee>{});
    case Format::Float8E4M3FN:
      return visit(Encoding<unsigned char, 4, 3, 7, Specials::FullIsNan>{});
    case Format::Float8E5M2:
      return visit(Encoding<unsigned char, 5, 2, 15, Specials::Ieee>{});
    case Format::Float8E4M3FNUZ:
      return visit(Encoding<unsigned char, 4, 3, 8, Specials::MinusZeroNan>{});
    case Format::Float8E5M2FNUZ:
      return visit(Encoding<unsigned char, 5, 2, 16, Specials::MinusZeroNan>{});
    case Format::Float8E8M0FNU:
      return visit(Encoding<unsigned char, 8, 0, 127, Specials::FullIsNan>{});
    case Format::Float32:
      break;
  }
  return visit(Encoding<unsigned, 8, 23, 127, Specials::Ieee>{});
}

// The bytes in one value.
ANOMALY_PORTABLE int width_of(Format format) {
  return with_encoding(format, [](auto encoding) { return int(sizeof(encoding.kSign)); });
}

// A tally in the making, for values of one encoding.
template <class E, class Count = unsigned long long>
struct Counts {
  using Bits = typename E::Bits;

  Count non_finite = 0;
  Count positive_inf = 0;
  Count negative_inf = 0;
  Bits largest = 0;

  ANOMALY_PORTABLE void add_finite(Bits magnitude) {
    largest = magnitude > largest ? magnitude : largest;
  }

  ANOMALY_PORTABLE void add(Bits bits) {
    const Bits magnitude = E::magnitude(bits);
    const bool bad = magnitude > E::kLargestFinite;
    add_finite(bad ? Bits(0) : magnitude);
    non_finite += bad;
    if constexpr (E::kHasInf) {
      positive_inf += bits == E::kInf;
      negative_inf += bits == Bits(E::kInf | E::kSign);
    }
  }

  ANOMALY_PORTABLE Count nan() const { return non_finite - positive_inf - negative_inf; }
};

constexpr int kBlockThreads = 256;
constexpr int kPackBytes = 16;     // the widest load
constexpr int kLoadsInFlight = 4;  // for each thread

// How the kernel goes through a tensor. A unit is what one load takes: a pack or a single value.
enum class Walk : unsigned char { Dense, StridedPacks, StridedValues };

struct Dim {
  unsigned long long size;    // in units
  unsigned long long stride;  // in bytes
};

// One tensor of a launch.
struct Job {
  const char* data;  // the first unit
  unsigned long long units;
  unsigned long long repeats;  // what each count is multiplied by
  unsigned units_per_block;
  unsigned first_block;
  Format format;
  Walk walk;
  unsigned char head, tail;       // dense: the values just before and after the aligned packs
  unsigned char first_dim, dims;  // strided: its part of Batch::dims, innermost first
};

// Passed by value, so that a launch needs no allocation and no copy of its own.
template <int kJobCapacity, int kDimCapacity>
struct Batch {
  static constexpr int kJobs = kJobCapacity;
  static constexpr int kDims = kDimCapacity;

  Tally* slots;  // one for each job
  int size;
  Job jobs[kJobs];
  Dim dims[kDims];
};

// A launch costs more as its parameters grow, and most launches carry one op's outputs.
using SmallBatch = Batch<4, 8>;
using LargeBatch = Batch<72, 64>;
static_assert(sizeof(LargeBatch) <= 4096, "the limit on a kernel's parameters");

}  // namespace anomaly::scan
