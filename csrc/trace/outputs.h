// The tensors that one op, backward function, step or region wrote, on their way into the ledger.
#pragma once

#include "trace/ledger.h"

namespace anomaly::trace {

class Outputs {
 public:
  // Takes a scannable plain tensor, and scans it at once if it is on the CPU.
  void add(const at::Tensor& plain, bool in_place);
  // The same, for one that cannot hold anything but finite numbers.
  void add_finite(const at::Tensor& plain, bool in_place) { written_.push_back({plain, in_place}); }

  bool empty() const { return written_.empty(); }
  bool all_clean() const { return !kinds_ && !deferred_; }
  Kinds kinds_seen() const { return kinds_; }

  // For all_clean().
  void remember_clean(LazyLedger& ledger) const;

  // Gives `event` its outputs and posts it. With `keep_trails`, what the ledger already knows of
  // their memory stands: the ops that wrote it were traced. Returns one value, or null, for each.
  Values post(Ledger& ledger, Event&& event, bool keep_trails) const;

 private:
  struct Written {
    at::Tensor plain;
    bool in_place;
    bool deferred = false;
    scan::Tally tally{};
  };

  c10::SmallVector<Written, 3> written_;
  Kinds kinds_ = 0;
  bool deferred_ = false;
};

}  // namespace anomaly::trace
