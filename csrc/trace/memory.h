// What is known of each storage: that it is clean, which values lie in it, or who may write to it
// unseen. Knowing nothing is always safe, and costs a scan. The caller holds the ledger's lock.
#pragma once

#include "trace/value.h"

#include <c10/util/flat_hash_map.h>

namespace anomaly::trace {

class Memory {
 public:
  struct Entry {
    explicit Entry(WeakStorage storage) : storage(std::move(storage)) {}

    WeakStorage storage;  // so that its address, the key, is not reused
    const void* data = nullptr;
    uint64_t written = 0;  // the tick of the last write
    // Wherever `values` do not lie, the storage holds finite numbers of this type.
    at::ScalarType clean_as = at::ScalarType::Undefined;
    uint64_t clean_since = 0;
    Values values;  // oldest first
    SitePtr unseen_writer;
    Sources unseen_sources;  // what that writer was given
  };

  uint64_t now() const { return tick_; }
  // While the mode was off, anything may have been written.
  void distrust_all() { trusted_since_ = ++tick_; }

  Entry* find(const at::Tensor& plain);
  bool known_clean(const at::Tensor& plain);
  // The value for exactly these bytes, if nothing was written since.
  ValuePtr current(const at::Tensor& plain);
  Values overlapping(const at::Tensor& plain);

  // `value` is null for finite numbers. Each returns the entry, valid until the next call.
  Entry& wrote(const at::Tensor& plain, const ValuePtr& value);
  Entry& saw(const at::Tensor& plain, const ValuePtr& value);
  // It was overwritten with finite numbers, or with something that we will not look at.
  void forget(const at::Tensor& plain, bool finite);
  void expect_unseen_write(const at::Tensor& plain, SitePtr writer, Sources sources,
                           bool keeps_values);

  // The tensor on the CPU, or an undefined one if it has been freed or written to.
  at::Tensor recall(const Sample& sample) const;

  // Drops dead storages, and values that turned out clean.
  void sweep();
  size_t size() const { return entries_.size(); }

  // Whether any storage may hold a value. Needs no lock.
  static bool has_suspects() { return has_suspects_.load(std::memory_order_relaxed); }

 private:
  Entry& entry_for(const at::Tensor& plain);
  bool trusts(const Entry& entry, const at::Tensor& plain) const;
  void keep(Entry& entry, const at::Tensor& plain, const ValuePtr& value);

  ska::flat_hash_map<const c10::StorageImpl*, Entry> entries_;
  size_t sweep_at_ = 0;
  uint64_t tick_ = 1;
  uint64_t trusted_since_ = 0;
  static inline std::atomic<bool> has_suspects_{false};
};

}  // namespace anomaly::trace
