// The ledger: events wait here for their scans, and are blamed in order once those are known. A CPU
// scan is known at once. A device's is known when the ledger settles, which is the only wait.
#pragma once

#include <deque>

#include "device/slots.h"
#include "trace/event.h"
#include "trace/memory.h"
#include "trace/mode.h"
#include "trace/mutex.h"

namespace anomaly::trace {

inline bool is_deferred(const at::Tensor& plain) {
  return !plain.is_cpu() || mode.defer_on_cpu.load(std::memory_order_relaxed);
}

// Below this size, scanning again costs less than remembering the answer.
inline bool is_worth_remembering(const at::Tensor& plain) {
  return plain.numel() * plain.itemsize() > 8192;
}

class Ledger {
 public:
  Memory memory;

  // A pending value for what `plain` holds now, to be an output of the next event posted.
  ValuePtr value_of(const at::Tensor& plain, const scan::Tally& tally);
  ValuePtr defer(const at::Tensor& plain, bool measure);
  // While a CUDA graph is being captured, nothing may be deferred.
  bool is_capturing(const at::Tensor& plain);

  void post(Event&& event);
  void settle(bool live = false);

  // Keeps the number of values in one storage bounded.
  void merge_values(Memory::Entry& entry);

  // Storages that got a value which is harm in a module's buffer, since the last call.
  std::vector<c10::intrusive_ptr<c10::StorageImpl>> take_spoiled();
  // For raise_on="any": the first accident on this thread since the last call.
  static ValuePtr take_accident() { return std::move(accident_); }

  const char* scan_method(c10::Device device) { return lane_of(device).slots.method(); }
  size_t waiting_events() const { return events_.size(); }

 private:
  friend class OpenLedger;

  struct Lane {
    explicit Lane(c10::Device device) : device(device), slots(device) {}

    c10::Device device;
    device::Slots slots;
    std::vector<at::Tensor> queued;  // for the next launch
    std::vector<ValuePtr> values;    // those in the slots, then those queued
    bool measure = false;
  };

  Lane& lane_of(c10::Device device);
  void close() noexcept;
  bool launch(Lane& lane);
  void read_slots(Lane& lane);
  void judge(const Event& event, bool live);

  std::deque<Lane> lanes_;
  int times_open_ = 0;
  bool has_queued_ = false;
  std::vector<Event> events_;
  ska::flat_hash_map<const c10::StorageImpl*, WeakStorage> spoiled_;
  static inline thread_local ValuePtr accident_;
};

// Holds the ledger's lock. All that is deferred meanwhile shares one launch, when it closes.
class OpenLedger {
 public:
  OpenLedger() : access_(Shared<Ledger>::lock()) { ++access_->times_open_; }
  ~OpenLedger() {
    if (access_->has_queued_ && access_->times_open_ == 1) access_->close();
    --access_->times_open_;
  }
  Ledger* operator->() const { return &*access_; }
  Ledger& operator*() const { return *access_; }

 private:
  Shared<Ledger>::Access access_;
  Busy busy_;
};

// Opens the ledger only if it is needed, which for a small, healthy op on the CPU it is not.
class LazyLedger {
 public:
  Ledger* operator->() { return &**this; }
  Ledger& operator*() { return open_ ? **open_ : *open_.emplace(); }

 private:
  std::optional<OpenLedger> open_;
};

}  // namespace anomaly::trace
