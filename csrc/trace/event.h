// One entry of the ledger: something that turned inputs into outputs, to be blamed once their scans
// are known.
#pragma once

#include "trace/value.h"

namespace anomaly::trace {

enum class Flow : uint8_t {
  Compute,
  Add,   // cannot turn one Inf into the other
  Copy,  // moves or selects values, and makes no new one
  Look,  // no op: a scan of memory as we found it
};

struct Event {
  Site site;
  Flow flow = Flow::Compute;
  bool pointwise = false;
  bool in_place = false;
  bool ignored = false;
  std::vector<Operand> inputs;
  Values outputs;
  // What was already known of the output's memory. A kind found there keeps its trail.
  Values carried;
  // For a look: what to think of a kind that nothing explains, and who may have written it.
  Source stranger = Source::Outside;
  SitePtr writer;
  compat::Node* running = nullptr;  // valid only until the event is posted
};

}  // namespace anomaly::trace
