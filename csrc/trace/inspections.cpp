#include "trace/inspections.h"

#include "trace/arguments.h"
#include "trace/reading.h"

namespace anomaly::trace {
namespace {

constexpr size_t kMaxInspections = 16;

struct InspectionLog {
  std::deque<Inspection> recent;
  ValuePtr nan_taken;
};
using Log = Shared<InspectionLog>;

template <typename Read>
Values read_arguments(const Call& call, Read read_one) {
  Values values;
  for (const c10::IValue& argument : call.arguments) {
    for_each_tensor(argument, [&](const at::Tensor& tensor) {
      for_each_scannable(tensor, [&](const at::Tensor& plain) {
        if (ValuePtr value = read_one(plain)) values.push_back(std::move(value));
      });
    });
  }
  return values;
}

void log_inspection(Values values) {
  Inspection inspection{capture_stack(), std::move(values)};
  auto log = Log::lock();
  log->recent.push_front(std::move(inspection));
  if (log->recent.size() > kMaxInspections) log->recent.pop_back();
}

}  // namespace

void note_inspection(Ledger& ledger, const Call& call, IValues results) {
  Values values = read_arguments(call, [&](auto& plain) { return read_if_suspect(ledger, plain); });
  if (values.empty()) return;
  if (results.size() == 1 && results[0].isDouble() && std::isnan(results[0].toDouble())) {
    Log::lock()->nan_taken = values[0];
  }
  log_inspection(std::move(values));
}

void note_refusal(Ledger& ledger, const Call& call) {
  Values values = read_arguments(call, [&](auto& plain) { return read(ledger, plain); });
  log_inspection(std::move(values));
}

std::vector<Inspection> recent_inspections() {
  auto log = Log::lock();
  return {log->recent.begin(), log->recent.end()};
}

void forget_inspections() {
  auto log = Log::lock();
  log->recent.clear();
  log->nan_taken = nullptr;
}

ValuePtr last_nan_taken_as_number() {
  return Log::lock()->nan_taken;
}

}  // namespace anomaly::trace
