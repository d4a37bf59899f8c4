// The switches that the callbacks read, and the few things that only Python can do for them.
#pragma once

#include "torch_compat.h"
#include "trace/interpreter.h"

#include <atomic>
#include <string>
#include <vector>

namespace anomaly::trace {

struct Mode {
  std::atomic<bool> enabled{false};
  std::atomic<bool> scanning{false};      // false: only keep tracebacks
  std::atomic<bool> check_inf{true};      // Inf is always followed; this says if it is an anomaly
  std::atomic<bool> any_accident{false};  // raise_on="any"
  std::atomic<bool> defer_on_cpu{false};  // ANOMALY_SCAN=aten
  std::atomic<bool> prompt{false};  // wait for the device after each op, while its tensors exist
  std::atomic<uint64_t> epoch{0};   // how often it has been switched on
};
inline Mode mode;

struct Saved {
  const char* name;
  at::Tensor tensor;  // undefined for a number
  double number;
};

// Set once, when the extension is loaded. The functions take the GIL themselves and do not throw.
struct Host {
  // The tensors inside a subclass or a functorch wrapper, or nothing if it does not say.
  std::vector<at::Tensor> (*unwrap)(const at::Tensor&);
  // What a backward function saved, as far as it can be read with no side effect. The ledger is
  // open.
  std::vector<Saved> (*saved_by)(compat::Node&);
  PyObject* on_accident;   // called with no argument, and may raise
  PyObject* on_inference;  // called with the outermost module's frame and output, and may raise
};
inline Host host;

// Set while our own code runs on this thread, whose ops are not to be traced.
class Busy {
 public:
  Busy() : before_(std::exchange(now_, true)) {}
  ~Busy() { now_ = before_; }
  Busy(const Busy&) = delete;
  static bool now() { return now_; }

 private:
  static inline thread_local bool now_ = false;
  bool before_;
};

// Inside anomaly.ignore().
inline thread_local bool ignoring = false;

}  // namespace anomaly::trace
