// The loops over adjacent values, in the vector types that GCC and Clang have for every processor.
//
// cpu.cpp includes this once for each instruction set, inside a namespace that defines
// kVectorBytes. A template would not do: a compiler picks its instructions where a function is
// defined, not where it is instantiated.

// Signed where magnitudes allow it, since x86 before AVX-512 compares only signed lanes.
template <class E>
using Lane = std::conditional_t<sizeof(typename E::Bits) == 1, typename E::Bits,
                                std::make_signed_t<typename E::Bits>>;

template <class E, int kBytes>
struct Vectors {
  typedef Lane<E> Vector __attribute__((vector_size(kBytes)));
  using Bits = typename E::Bits;
  using Halves = Vectors<E, kBytes / 2>;

  static constexpr int kLanes = kBytes / sizeof(Bits);

  static ANOMALY_PORTABLE Vector load(const void* data) {
    Vector vector;
    std::memcpy(&vector, data, kBytes);
    return vector;
  }

  static ANOMALY_PORTABLE Vector max(Vector a, Vector b) { return a > b ? a : b; }

  static ANOMALY_PORTABLE Vector magnitudes(const char* data) {
    const Vector bits = load(data);
    const Vector plain = bits & Lane<E>(E::kMagnitude);
    if constexpr (E::kMinusZeroIsNan) return bits == Lane<E>(E::kSign) ? bits : plain;
    return plain;
  }

  // Halves are built lane by lane: taking a vector's address would keep it out of registers.
  template <size_t... kLane>
  static ANOMALY_PORTABLE Bits max_of_halves(Vector vector, std::index_sequence<kLane...>) {
    using Half = typename Halves::Vector;
    return Halves::max_lane(
        Halves::max(Half{vector[kLane]...}, Half{vector[kLanes / 2 + kLane]...}));
  }

  static ANOMALY_PORTABLE Bits max_lane(Vector vector) {
    if constexpr (kBytes > 16) {
      return max_of_halves(vector, std::make_index_sequence<kLanes / 2>{});
    } else {
      Lane<E> top = 0;
      for (int lane = 0; lane < kLanes; ++lane) top = vector[lane] > top ? vector[lane] : top;
      return top;
    }
  }

  static ANOMALY_PORTABLE unsigned sum_lanes(Vector vector) {
    unsigned sum = 0;
    for (int lane = 0; lane < kLanes; ++lane) sum += vector[lane];
    return sum;
  }

  // The first look: the largest magnitude, finite or not. Seeing a value twice does no harm, so
  // the last vector overlaps the others where a scalar loop would take the remainder.
  static ANOMALY_PORTABLE Bits max_magnitude(const char* data, int64_t bytes) {
    if (bytes >= kBytes) {
      const char* const last = data + bytes - kBytes;
      Vector a = magnitudes(last), b = a, c = a, d = a;
      for (; last - data >= 4 * kBytes; data += 4 * kBytes) {
        a = max(a, magnitudes(data));
        b = max(b, magnitudes(data + kBytes));
        c = max(c, magnitudes(data + 2 * kBytes));
        d = max(d, magnitudes(data + 3 * kBytes));
      }
      for (; data < last; data += kBytes) a = max(a, magnitudes(data));
      return max_lane(max(max(a, b), max(c, d)));
    }
    if constexpr (kBytes > 16) {
      return Halves::max_magnitude(data, bytes);
    } else {
      Bits top = 0;
      for (int64_t at = 0; at < bytes; at += sizeof(Bits)) {
        top = std::max(top, E::magnitude(read<Bits>(data + at)));
      }
      return top;
    }
  }

  // The second look, at values that may not all be finite.
  static void count(const char* data, int64_t bytes, Counts<E>& counts) {
    constexpr int64_t kMaxRounds = sizeof(Bits) == 1 ? 255 : 32767;  // what one lane can count
    while (bytes >= kBytes) {
      Vector non_finite{}, positive_inf{}, negative_inf{}, largest{};
      for (int64_t left = std::min(bytes / kBytes, kMaxRounds); left > 0; --left) {
        const Vector magnitude = magnitudes(data);
        const auto bad = magnitude > Lane<E>(E::kLargestFinite);
        largest = max(largest, bad ? Vector{} : magnitude);
        non_finite -= Vector(bad);  // a true lane is -1
        if constexpr (E::kHasInf) {
          positive_inf -= Vector(load(data) == Lane<E>(E::kInf));
          negative_inf -= Vector(load(data) == Lane<E>(E::kInf | E::kSign));
        }
        data += kBytes;
        bytes -= kBytes;
      }
      counts.non_finite += sum_lanes(non_finite);
      counts.positive_inf += sum_lanes(positive_inf);
      counts.negative_inf += sum_lanes(negative_inf);
      counts.add_finite(max_lane(largest));
    }
    for (int64_t at = 0; at < bytes; at += sizeof(Bits)) counts.add(read<Bits>(data + at));
  }
};

template <class E>
void scan_run(const char* data, int64_t count, Counts<E>& counts) {
  using Widest = Vectors<E, kVectorBytes>;
  // Bad values come in crowds, as in a mask, so a bad block's successor skips the first look.
  bool expect_bad = false;
  for (int64_t left = count * sizeof(typename E::Bits); left > 0;) {
    const int64_t bytes = std::min(left, kBlockBytes);
    if (!expect_bad) {
      const auto top = Widest::max_magnitude(data, bytes);
      expect_bad = top > E::kLargestFinite;
      if (!expect_bad) counts.add_finite(top);
    }
    if (expect_bad) {
      const auto before = counts.non_finite;
      Widest::count(data, bytes, counts);
      expect_bad = counts.non_finite != before;
    }
    data += bytes;
    left -= bytes;
  }
}
