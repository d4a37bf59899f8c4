#include "trace/outputs.h"

namespace anomaly::trace {
namespace {

// A replay of the graph writes to this memory, and shows us no op.
void expect_replays(Ledger& ledger, const at::Tensor& plain, const Site& site) {
  auto writer = std::make_shared<Site>(site);
  writer->actor = Actor::Capture;
  ledger.memory.expect_unseen_write(plain, std::move(writer), nullptr, /*keeps_values=*/false);
  count_unchecked("CUDA graph capture");
}

}  // namespace

void Outputs::add(const at::Tensor& plain, bool in_place) {
  Written& written = written_.emplace_back(Written{plain, in_place, is_deferred(plain)});
  if (written.deferred) {
    deferred_ = true;
  } else {
    written.tally = device::scan_now(plain);
    kinds_ |= kinds_of(written.tally);
  }
}

void Outputs::remember_clean(LazyLedger& ledger) const {
  for (const Written& written : written_) {
    if (is_worth_remembering(written.plain) || is_deferred(written.plain)) {
      ledger->memory.wrote(written.plain, nullptr);
    } else if (written.in_place) {
      ledger->memory.forget(written.plain, /*finite=*/true);
    }
  }
}

Values Outputs::post(Ledger& ledger, Event&& event, bool keep_trails) const {
  Values values;
  for (const Written& written : written_) {
    const at::Tensor& plain = written.plain;
    ValuePtr& value = values.emplace_back();
    if (written.deferred && ledger.is_capturing(plain)) {
      expect_replays(ledger, plain, event.site);
      continue;
    }
    if (written.deferred) {
      value = ledger.defer(plain, /*measure=*/false);
    } else if (kinds_of(written.tally)) {
      value = ledger.value_of(plain, written.tally);
    }
    Values carried = value && keep_trails ? ledger.memory.overlapping(plain) : Values();
    ledger.memory.wrote(plain, value);
    if (!value) continue;
    event.in_place |= written.in_place;
    if (carried.empty()) {
      event.outputs.push_back(value);
    } else {
      Event alone = event;
      alone.outputs = {value};
      alone.carried = std::move(carried);
      ledger.post(std::move(alone));
    }
  }
  if (!event.outputs.empty()) ledger.post(std::move(event));
  for (const Written& written : written_) {
    if (Memory::Entry* entry = ledger.memory.find(written.plain)) ledger.merge_values(*entry);
  }
  return values;
}

}  // namespace anomaly::trace
