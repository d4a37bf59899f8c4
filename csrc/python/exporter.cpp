#include "python/exporter.h"

#include <torch/csrc/DynamicTypes.h>

#include "trace/evidence.h"

namespace anomaly::python {
namespace {

using namespace trace;

constexpr const char* kKindNames[] = {"NaN", "+Inf", "-Inf"};
constexpr const char* kSourceNames[] = {"ignored", "constant", "outside", "untraced", "accident"};
constexpr const char* kActorNames[] = {"op",         "node",     "sum",     "function",
                                       "step",       "region",   "literal", "allocation",
                                       "collective", "transfer", "capture"};

template <typename... Fields>
py::object make(const char* type, Fields&&... fields) {
  static py::handle records = py::module_::import("anomaly._native.records").release();
  return records.attr(type)(std::forward<Fields>(fields)...);
}

py::object or_none(PyObject* borrowed) {
  return borrowed ? py::reinterpret_borrow<py::object>(borrowed) : py::none();
}

template <typename Numbers>
py::object tuple_or_none(const std::optional<Numbers>& numbers) {
  return numbers ? py::object(py::tuple(py::cast(*numbers))) : py::none();
}

py::tuple names_of(Kinds kinds) {
  py::list names;
  for (Kind kind : kAllKinds) {
    if (kinds & bit(kind)) names.append(kKindNames[kind]);
  }
  return names;
}

py::dict counts_of(const scan::Tally& tally, bool counted) {
  py::dict counts;
  const unsigned long long by_kind[] = {tally.nan, tally.positive_inf, tally.negative_inf};
  for (Kind kind : kAllKinds) {
    if (by_kind[kind]) counts[kKindNames[kind]] = counted ? py::cast(by_kind[kind]) : py::none();
  }
  return counts;
}

py::object export_sample(const std::optional<Sample>& sample) {
  if (!sample) return py::none();
  auto address = reinterpret_cast<uintptr_t>(sample->storage._unsafe_get_target());
  return make("Sample", or_none(reinterpret_cast<PyObject*>(torch::getTHPDtype(sample->dtype))),
              py::tuple(py::cast(at::IntArrayRef(sample->sizes).vec())), sample->device.str(),
              py::make_tuple(address, sample->extent.begin, sample->extent.end));
}

py::object examine_origin(Origin& origin) {
  OpenLedger ledger;
  examine(origin, ledger->memory);
  py::list operands;
  for (const Evidence& operand : origin.operands) {
    operands.append(make("Evidence", operand.name, export_sample(operand.sample),
                         names_of(operand.kinds), operand.value, operand.largest,
                         py::tuple(py::cast(operand.values)), tuple_or_none(operand.index),
                         counts_of(operand.tally.value_or(scan::Tally{}), true),
                         tuple_or_none(operand.last_index)));
  }
  return make("Scene", export_sample(origin.output), counts_of(origin.tally, origin.counted),
              tuple_or_none(origin.index), py::tuple(operands), tuple_or_none(origin.last_index));
}

py::object examine_value(const Value& value, Kinds kinds) {
  OpenLedger ledger;
  at::Tensor tensor = value.sample ? ledger->memory.recall(*value.sample) : at::Tensor();
  auto index = tensor.defined() ? first_of_kind(tensor, kinds) : std::nullopt;
  py::dict counts =
      index ? counts_of(device::scan_now(tensor), true) : counts_of(value.tally, value.counted);
  return make("Scene", export_sample(value.sample), counts, tuple_or_none(index), py::tuple(),
              tuple_or_none(index ? last_of_kind(tensor, kinds) : std::nullopt));
}

}  // namespace

template <typename Pointer, typename Convert>
py::object Exporter::once(const Pointer& pointer, Convert convert) {
  if (!pointer) return py::none();
  if (auto found = done_.find(pointer.get()); found != done_.end()) return found->second;
  py::object converted = convert();
  return done_[pointer.get()] = converted;
}

py::object Exporter::stack(const StackPtr& stack) {
  if (!stack) return py::tuple();
  return once(stack, [&] {
    py::tuple frames(stack->frames.size());
    size_t position = stack->frames.size();
    for (const Frame& frame : stack->frames) {
      frames[--position] = make("Call", or_none(reinterpret_cast<PyObject*>(frame.code)),
                                frame.offset, or_none(frame.owner), frame.name);
    }
    return frames;
  });
}

py::object Exporter::site(const Site& from) {
  const StackPtr& scaled = from.scale_call ? from.scale_call : from.stack;
  compat::WeakNode node = from.node;
  return make("Site", from.name, kActorNames[static_cast<int>(from.actor)], stack(from.stack),
              site(from.within), or_none(scaled ? scaled->scaler : nullptr), stack(from.pass_call),
              from.actor == Actor::Node
                  ? py::object(py::cpp_function([node] { return wrap(node.lock()); }))
                  : py::none());
}

py::object Exporter::site(const SitePtr& from) {
  return once(from, [&] { return site(*from); });
}

py::object Exporter::origin(const std::shared_ptr<Origin>& from) {
  return once(from, [&] {
    std::optional<int> culprit;
    if (from->culprit >= 0) culprit = from->culprit;
    return make("Origin", site(from->site), kKindNames[from->kind], from->order, from->pointwise,
                culprit, py::cpp_function([from] { return examine_origin(*from); }));
  });
}

py::object Exporter::hop(const std::shared_ptr<const Hop>& from) {
  return once(from, [&] {
    return make("Hop", site(from->site), kKindNames[from->kind], names_of(from->from),
                from->cut_before, hop(from->previous));
  });
}

py::object Exporter::value(const ValuePtr& from, Kinds kinds) {
  py::list trails;
  for (Kind kind : kAllKinds) {
    if (!(from->kinds & kinds & bit(kind))) continue;
    const Trail& trail = from->trails[kind];
    trails.append(make("Trail", kKindNames[kind], kSourceNames[static_cast<int>(trail.source)],
                       trail.computed, origin(trail.origin), site(trail.writer), hop(trail.last),
                       trail.cut));
  }
  return make("Value", py::tuple(trails),
              py::cpp_function([from, kinds] { return examine_value(*from, kinds); }));
}

py::list Exporter::values(const Values& from) {
  py::list converted;
  for (const ValuePtr& each : from) {
    if (!each->pending && each->kinds) converted.append(value(each));
  }
  return converted;
}

py::list Exporter::findings(const Findings& from) {
  py::list converted;
  for (const Finding& finding : from) {
    converted.append(make("Finding", finding.victim, value(finding.value, finding.kinds),
                          finding.owner, site(finding.function), finding.position));
  }
  return converted;
}

}  // namespace anomaly::python
