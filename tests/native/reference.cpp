#include "reference.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace anomaly::scan {
namespace {

void walk(const View& view, int dim, int64_t element, const std::function<void(int64_t)>& visit) {
  if (dim < view.dims) {
    for (int64_t i = 0; i < view.sizes[dim]; ++i) {
      walk(view, dim + 1, element + i * view.strides[dim], visit);
    }
    return;
  }
  const int parts = view.complex ? 2 : 1;
  for (int part = 0; part < parts; ++part) {
    visit((element * parts + part) * facts_of(view.format).bytes);
  }
}

}  // namespace

double FormatFacts::value(uint64_t bits) const {
  if (bits == nan || (format == Format::Float8E4M3FN && bits == (nan | sign()))) return NAN;
  if (format == Format::Float8E8M0FNU) return std::ldexp(1, int(bits) - bias);

  const uint64_t one = uint64_t{1} << mantissa_bits;
  const uint64_t mantissa = bits % one;
  const int exponent = bits / one % (1 << exponent_bits);
  const double direction = bits & sign() ? -1 : 1;
  if (inf && exponent == (1 << exponent_bits) - 1) return mantissa ? NAN : direction * HUGE_VAL;
  if (exponent == 0) return direction * std::ldexp(mantissa, 1 - bias - mantissa_bits);
  return direction * std::ldexp(one + mantissa, exponent - bias - mantissa_bits);
}

void for_each_value(const View& view, const std::function<void(int64_t)>& visit) {
  walk(view, 0, 0, visit);
}

Tally reference_tally(const View& view) {
  const FormatFacts& facts = facts_of(view.format);
  Tally tally{};
  for_each_value(view, [&](int64_t offset) {
    uint64_t bits = 0;
    std::memcpy(&bits, static_cast<const char*>(view.data) + offset, facts.bytes);
    const double value = facts.value(bits);
    tally.nan += std::isnan(value);
    tally.positive_inf += value == HUGE_VAL;
    tally.negative_inf += value == -HUGE_VAL;
    tally.largest =
        std::max(tally.largest, std::abs(std::isfinite(value) ? value : facts.value(0)));
  });
  return tally;
}

bool operator==(const Tally& a, const Tally& b) {
  return a.nan == b.nan && a.positive_inf == b.positive_inf && a.negative_inf == b.negative_inf &&
         a.largest == b.largest;
}

std::ostream& operator<<(std::ostream& out, const Tally& tally) {
  return out << "{" << tally.nan << " NaN, " << tally.positive_inf << " +Inf, "
             << tally.negative_inf << " -Inf, largest " << tally.largest << "}";
}

std::ostream& operator<<(std::ostream& out, const View& view) {
  out << (view.complex ? "complex " : "") << facts_of(view.format).name << " at " << view.data;
  for (int dim = 0; dim < view.dims; ++dim) {
    out << " [" << view.sizes[dim] << " by " << view.strides[dim] << "]";
  }
  return out;
}

}  // namespace anomaly::scan
