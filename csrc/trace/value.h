// What the ledger keeps about a tensor that is non-finite, or whose scan has not been read yet.
// None of it keeps a tensor's memory alive, and a value's size does not grow with its history.
#pragma once

#include "trace/plain.h"
#include "trace/site.h"

#include <array>
#include <cmath>
#include <optional>

namespace anomaly::trace {

enum Kind : uint8_t { kNaN, kPositiveInf, kNegativeInf };
constexpr std::array<Kind, 3> kAllKinds = {kNaN, kPositiveInf, kNegativeInf};

using Kinds = uint8_t;  // a set
constexpr Kinds bit(Kind kind) {
  return 1 << kind;
}

inline Kinds kinds_of(const scan::Tally& tally) {
  return (tally.nan ? bit(kNaN) : 0) | (tally.positive_inf ? bit(kPositiveInf) : 0) |
         (tally.negative_inf ? bit(kNegativeInf) : 0);
}

inline Kinds kinds_of(double number) {
  if (std::isfinite(number)) return 0;
  return bit(std::isnan(number) ? kNaN : number > 0 ? kPositiveInf : kNegativeInf);
}

using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

// Enough to look at a tensor again, if it is still there and unchanged.
struct Sample {
  Sample(const at::Tensor& plain, uint64_t tick);

  WeakStorage storage;
  at::ScalarType dtype;
  c10::Device device;
  int64_t offset;
  at::DimVector sizes, strides;
  Extent extent;
  uint64_t tick;  // the ledger's clock when it was taken
};

// What was found out about an origin's operand. A tensor's facts are missing if it was gone.
struct Evidence {
  const char* name;
  std::optional<Sample> sample;  // none for a number
  Kinds kinds = 0;
  std::optional<double> value;  // a number, or the element that lines up with the origin's index
  std::optional<double> largest;
  std::optional<scan::Tally> tally;
  std::vector<double> values;                             // all of them, if they are few
  std::optional<std::vector<int64_t>> index, last_index;  // of its own bad elements
};

struct Origin {
  Site site;
  Kind kind;
  uint64_t order;  // lower is earlier
  Sample output;
  scan::Tally tally;
  bool counted;
  bool pointwise;
  std::vector<Evidence> operands;
  int culprit = -1;  // the operand that brought the value in from outside
  bool examined = false;
  std::optional<std::vector<int64_t>> index;       // of the first element of `kind`
  std::optional<std::vector<int64_t>> last_index;  // of the last bad element
};

// One op on the path from an origin.
struct Hop {
  Site site;
  Kind kind;
  Kinds from;           // all that its inputs held
  uint64_t cut_before;  // ops left out between `previous` and this
  std::shared_ptr<const Hop> previous;
};

// In rising order of suspicion.
enum class Source : uint8_t { Ignored, Constant, Outside, Untraced, Accident };

// Where one kind of non-finite value in a tensor came from.
struct Trail {
  Source source = Source::Outside;
  bool computed = false;  // more was done to it than copying
  uint16_t hops = 0;
  uint64_t cut = 0;  // ops left out after `last`
  // For an accident, the op that made it. For a value from outside, the first op that read it. For
  // a constant, the op to name if it does harm as it is. Null until there is such an op.
  std::shared_ptr<Origin> origin;
  SitePtr writer;  // who wrote the constant, or the memory that we could not watch
  std::shared_ptr<const Hop> last;
};

struct Value {
  bool has(Kind kind) const { return kinds & bit(kind); }
  bool suspect() const { return pending || kinds; }

  std::optional<Sample> sample;  // none for a number, or for several values merged
  scan::Tally tally{};
  bool counted = true;
  bool scanned = false;  // `tally` is known
  bool pending = true;   // until its event has been blamed
  Kinds kinds = 0;
  std::array<Trail, 3> trails;  // by kind
};

using ValuePtr = std::shared_ptr<Value>;
using Values = c10::SmallVector<ValuePtr, 2>;

struct Operand {
  bool shows(Kind kind) const { return value && value->has(kind) && (kind == kNaN || !nan_only); }

  const char* name;
  std::optional<Sample> sample;  // none for a number
  ValuePtr value;                // null if it is clean
  double number = 0;
  bool nan_only = false;
};

inline Kinds kinds_among(const std::vector<Operand>& operands) {
  Kinds kinds = 0;
  for (const Operand& operand : operands) kinds |= operand.value ? operand.value->kinds : 0;
  return kinds;
}

// The suspect tensors of an earlier call, which may explain what comes of it later.
using Sources = std::shared_ptr<const std::vector<Operand>>;

}  // namespace anomaly::trace
