#include "trace/ledger.h"

#include "trace/blame.h"
#include "trace/failure.h"

namespace anomaly::trace {
namespace {

constexpr size_t kMaxValuesInStorage = 64;
constexpr size_t kMaxWaitingEvents = 1 << 15;
constexpr size_t kSpoiledBetweenSweeps = 1024;

}  // namespace

ValuePtr Ledger::value_of(const at::Tensor& plain, const scan::Tally& tally) {
  auto value = std::make_shared<Value>();
  value->sample.emplace(plain, memory.now());
  value->tally = tally;
  value->scanned = true;
  return value;
}

ValuePtr Ledger::defer(const at::Tensor& plain, bool measure) {
  ValuePtr value = value_of(plain, {});
  value->scanned = false;
  Lane& lane = lane_of(plain.device());
  lane.queued.push_back(plain);
  lane.values.push_back(value);
  lane.measure |= measure;
  has_queued_ = true;
  return value;
}

bool Ledger::is_capturing(const at::Tensor& plain) {
  return !plain.is_cpu() && lane_of(plain.device()).slots.capturing();
}

Ledger::Lane& Ledger::lane_of(c10::Device device) {
  for (Lane& lane : lanes_) {
    if (lane.device == device) return lane;
  }
  return lanes_.emplace_back(device);
}

void Ledger::post(Event&& event) {
  bool scanned = std::all_of(event.outputs.begin(), event.outputs.end(),
                             [](const ValuePtr& output) { return output->scanned; });
  if (scanned && events_.empty()) return judge(event, /*live=*/true);
  if (!mode.prompt) event.running = nullptr;
  events_.push_back(std::move(event));
  has_queued_ = true;
}

void Ledger::close() noexcept {
  guarded([&] {
    has_queued_ = false;
    bool filled = false;
    for (Lane& lane : lanes_) filled |= launch(lane);
    if (mode.prompt || filled || events_.size() >= kMaxWaitingEvents) settle(mode.prompt);
  });
  if (!events_.empty() && mode.prompt) {
    for (Event& event : events_) event.running = nullptr;
  }
}

// Returns whether the slots ran out, and were read to make room.
bool Ledger::launch(Lane& lane) {
  std::vector<at::Tensor> queued = std::exchange(lane.queued, {});
  bool measure = std::exchange(lane.measure, false), filled = false;
  for (c10::ArrayRef<at::Tensor> left = queued; !left.empty();) {
    if (lane.slots.room() == 0) {
      read_slots(lane);
      filled = true;
    }
    size_t count = std::min(left.size(), lane.slots.room());
    try {
      lane.slots.scan(left.slice(0, count), measure);
    } catch (const std::exception&) {  // out of memory, say: that must not end the run
      auto first = lane.values.begin() + lane.slots.size();
      std::for_each(first, first + count, [](const ValuePtr& value) {
        value->scanned = true;
        count_unchecked("failed scan");
      });
      lane.values.erase(first, first + count);
    }
    left = left.slice(count);
  }
  return filled;
}

void Ledger::read_slots(Lane& lane) {
  std::vector<device::Reading> readings = lane.slots.read();
  for (size_t i = 0; i < readings.size(); ++i) {
    Value& value = *lane.values[i];
    value.tally = readings[i].tally;
    value.counted = readings[i].counted;
    value.scanned = true;
  }
  lane.values.erase(lane.values.begin(), lane.values.begin() + readings.size());
}

void Ledger::settle(bool live) {
  if (events_.empty()) return;
  for (Lane& lane : lanes_) {
    if (lane.slots.capturing()) return;
  }
  for (Lane& lane : lanes_) {
    launch(lane);
    read_slots(lane);
  }
  for (const Event& event : std::exchange(events_, {})) judge(event, live);
  if (!live) memory.sweep();
}

void Ledger::judge(const Event& event, bool live) {
  Blamed blamed = blame(event, memory, live);
  if (mode.any_accident && !accident_) accident_ = blamed.accident;
  for (const ValuePtr& value : blamed.spoiled) {
    const WeakStorage& storage = value->sample->storage;
    if (!spoiled_.emplace(storage._unsafe_get_target(), storage).second) continue;
    if (spoiled_.size() % kSpoiledBetweenSweeps != 0) continue;
    for (auto at = spoiled_.begin(); at != spoiled_.end();) {
      at = at->second.expired() ? spoiled_.erase(at) : std::next(at);
    }
  }
}

void Ledger::merge_values(Memory::Entry& entry) {
  Values& values = entry.values;
  if (values.size() <= kMaxValuesInStorage) return;
  auto newer = values.begin() + kMaxValuesInStorage / 2;
  auto merged = std::make_shared<Value>();
  merged->scanned = true;
  Event event;
  event.flow = Flow::Look;
  event.carried.assign(values.begin(), newer);
  event.outputs = {merged};
  values.erase(values.begin() + 1, newer);
  values.front() = merged;
  post(std::move(event));
}

std::vector<c10::intrusive_ptr<c10::StorageImpl>> Ledger::take_spoiled() {
  std::vector<c10::intrusive_ptr<c10::StorageImpl>> alive;
  if (spoiled_.empty()) return alive;
  for (const auto& [address, weak] : std::exchange(spoiled_, {})) {
    if (auto storage = weak.lock()) alive.push_back(std::move(storage));
  }
  return alive;
}

}  // namespace anomaly::trace
