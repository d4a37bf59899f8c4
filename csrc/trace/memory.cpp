#include "trace/memory.h"

#include "device/unseen.h"
#include "trace/mode.h"

namespace anomaly::trace {
namespace {

constexpr size_t kEntriesBetweenSweeps = 256;

WeakStorage weak_storage_of(const at::Tensor& plain) {
  return plain.unsafeGetTensorImpl()->unsafe_storage().getWeakStorageImpl();
}

template <typename Predicate>
void erase_values(Values& values, Predicate predicate) {
  values.erase(std::remove_if(values.begin(), values.end(), predicate), values.end());
}

bool covers_storage(const at::Tensor& plain, const Extent& extent) {
  return extent.covers({0, static_cast<int64_t>(storage_of(plain)->nbytes())});
}

bool same_elements(const Sample& sample, const at::Tensor& plain, const Extent& extent) {
  if (sample.dtype != plain.scalar_type()) return false;
  if (sample.extent.begin != extent.begin || sample.extent.end != extent.end) return false;
  if (sample.extent.dense && extent.dense) return true;
  return plain.sizes() == at::IntArrayRef(sample.sizes) &&
         plain.strides() == at::IntArrayRef(sample.strides);
}

bool may_overlap(const Value& value, const Extent& extent) {
  return value.suspect() && (!value.sample || value.sample->extent.overlaps(extent));
}

void forget_writer(Memory::Entry& entry) {
  entry.unseen_writer = nullptr;
  entry.unseen_sources = nullptr;
}

void drop_replaced(Memory::Entry& entry, const at::Tensor& plain, const Extent& extent) {
  if (covers_storage(plain, extent)) return entry.values.clear();
  erase_values(entry.values, [&](const ValuePtr& old) {
    return old->sample &&
           (extent.covers(old->sample->extent) || same_elements(*old->sample, plain, extent));
  });
}

}  // namespace

Sample::Sample(const at::Tensor& plain, uint64_t tick)
    : storage(weak_storage_of(plain)),
      dtype(plain.scalar_type()),
      device(plain.device()),
      offset(plain.storage_offset()),
      sizes(plain.sizes()),
      strides(plain.strides()),
      extent(extent_of(plain)),
      tick(tick) {}

Memory::Entry* Memory::find(const at::Tensor& plain) {
  auto found = entries_.find(storage_of(plain));
  return found == entries_.end() ? nullptr : &found->second;
}

Memory::Entry& Memory::entry_for(const at::Tensor& plain) {
  Entry* entry = find(plain);
  if (!entry) {
    if (entries_.size() >= sweep_at_) sweep();
    entry = &entries_.emplace(storage_of(plain), Entry(weak_storage_of(plain))).first->second;
  }
  if (const void* data = storage_of(plain)->data(); entry->data != data) {  // it was resized
    entry->data = data;
    entry->clean_as = at::ScalarType::Undefined;
  }
  return *entry;
}

// A storage that cannot be resized is shared with numpy or the like, which write as they please.
bool Memory::trusts(const Entry& entry, const at::Tensor& plain) const {
  const c10::StorageImpl& storage = *storage_of(plain);
  return !entry.unseen_writer && storage.resizable() && entry.data == storage.data();
}

bool Memory::known_clean(const at::Tensor& plain) {
  Entry* entry = find(plain);
  if (!entry || entry->clean_as != plain.scalar_type() || entry->clean_since < trusted_since_ ||
      !trusts(*entry, plain)) {
    return false;
  }
  return entry->values.empty() || overlapping(plain).empty();
}

ValuePtr Memory::current(const at::Tensor& plain) {
  Entry* entry = find(plain);
  if (!entry || !trusts(*entry, plain)) return nullptr;
  Extent extent = extent_of(plain);
  for (const ValuePtr& value : entry->values) {
    if (value->sample && value->sample->tick >= std::max(entry->written, trusted_since_) &&
        same_elements(*value->sample, plain, extent)) {
      return value;
    }
  }
  return nullptr;
}

Values Memory::overlapping(const at::Tensor& plain) {
  Values newest_first;
  if (Entry* entry = find(plain); entry && !entry->values.empty()) {
    Extent extent = extent_of(plain);
    std::copy_if(entry->values.rbegin(), entry->values.rend(), std::back_inserter(newest_first),
                 [&](const ValuePtr& value) { return may_overlap(*value, extent); });
  }
  return newest_first;
}

void Memory::keep(Entry& entry, const at::Tensor& plain, const ValuePtr& value) {
  Extent extent = extent_of(plain);
  drop_replaced(entry, plain, extent);
  if (covers_storage(plain, extent)) {
    entry.clean_as = plain.scalar_type();
    entry.clean_since = tick_;
  } else if (entry.clean_as != plain.scalar_type()) {
    entry.clean_as = at::ScalarType::Undefined;
  }
  if (value) {
    entry.values.push_back(value);
    has_suspects_ = true;
  }
}

Memory::Entry& Memory::wrote(const at::Tensor& plain, const ValuePtr& value) {
  Entry& entry = entry_for(plain);
  entry.written = ++tick_;
  if (value) value->sample->tick = tick_;
  if (entry.unseen_writer && covers_storage(plain, extent_of(plain))) forget_writer(entry);
  keep(entry, plain, value);
  return entry;
}

Memory::Entry& Memory::saw(const at::Tensor& plain, const ValuePtr& value) {
  Entry& entry = entry_for(plain);
  bool written_once = entry.unseen_writer && entry.unseen_writer->actor == Actor::Literal;
  if (written_once && covers_storage(plain, extent_of(plain))) forget_writer(entry);
  keep(entry, plain, value);
  return entry;
}

void Memory::forget(const at::Tensor& plain, bool finite) {
  if (!find(plain)) return;
  Entry& entry = wrote(plain, nullptr);
  if (!finite) entry.clean_as = at::ScalarType::Undefined;
}

void Memory::expect_unseen_write(const at::Tensor& plain, SitePtr writer, Sources sources,
                                 bool keeps_values) {
  Entry& entry = entry_for(plain);
  entry.written = ++tick_;
  entry.clean_as = at::ScalarType::Undefined;
  entry.unseen_writer = std::move(writer);
  entry.unseen_sources = std::move(sources);
  if (!keeps_values) drop_replaced(entry, plain, extent_of(plain));
}

at::Tensor Memory::recall(const Sample& sample) const {
  auto storage = sample.storage.lock();
  if (!storage || static_cast<int64_t>(storage->nbytes()) < sample.extent.end) return {};
  auto found = entries_.find(storage.get());
  if (sample.tick < trusted_since_) return {};
  if (found != entries_.end() && found->second.written > sample.tick) return {};

  Busy busy;
  device::Unseen unseen;
  at::Tensor tensor = plain_over(c10::Storage(std::move(storage)), sample.dtype, sample.sizes,
                                 sample.strides, sample.offset);
  return tensor.is_cpu() ? tensor : tensor.cpu();
}

void Memory::sweep() {
  bool suspects = false;
  for (auto at = entries_.begin(); at != entries_.end();) {
    Entry& entry = at->second;
    if (entry.storage.expired()) {
      at = entries_.erase(at);
      continue;
    }
    erase_values(entry.values, [](const ValuePtr& value) { return !value->suspect(); });
    suspects |= !entry.values.empty();
    ++at;
  }
  has_suspects_ = suspects;
  sweep_at_ = 2 * entries_.size() + kEntriesBetweenSweeps;
}

}  // namespace anomaly::trace
