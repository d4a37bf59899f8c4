// The bit logic that the CPU scan and the CUDA kernel share. It includes nothing, for NVRTC's sake.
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

}  // namespace anomaly::scan
