#include "trace/effects.h"

#include "trace/arguments.h"
#include "trace/backward.h"
#include "trace/inspections.h"
#include "trace/outputs.h"
#include "trace/pass.h"
#include "trace/reading.h"
#include "trace/tripwire.h"
#include "trace/unseen_writes.h"

namespace anomaly::trace {
namespace {

std::optional<double> as_number(const c10::IValue& item) {
  if (item.isDouble()) return item.toDouble();
  if (item.isInt()) return static_cast<double>(item.toInt());
  if (item.isComplexDouble()) return std::abs(item.toComplexDouble());
  if (!item.isTensor()) return std::nullopt;
  const at::Tensor& tensor = item.toTensor();
  if (!tensor.defined() || !tensor.unsafeGetTensorImpl()->is_wrapped_number() ||
      !is_plain(tensor)) {
    return std::nullopt;
  }
  if (tensor.scalar_type() == at::kDouble) return *tensor.const_data_ptr<double>();
  if (tensor.scalar_type() == at::kLong)
    return static_cast<double>(*tensor.const_data_ptr<int64_t>());
  return std::nullopt;
}

// The order of a norm may be infinite, and is no value.
bool is_norm_order(std::string_view name) {
  return name == "p" || name == "ord" || name == "norm_type";
}

// One op, or one tensor's share of a _foreach_ op.
class Lane {
 public:
  Lane(const Call& call, size_t lane, LazyLedger& ledger)
      : call_(call),
        facts_(*call.facts),
        lane_(facts_.in_lanes ? lane : kAllLanes),
        ledger_(ledger) {
    if (!call.writes) return;
    for (size_t i = 0; i < call.arguments.size(); ++i) {
      if (!facts_.arguments[i].written) continue;
      for_each_plain_in(call.arguments[i],
                        [&](const at::Tensor& plain) { written_.push_back(plain); });
    }
  }

  void read_before_overwrite(std::vector<Call::Before>& before) {
    for_each_input([&](const at::Tensor& plain) {
      if (!is_scannable(plain) || !is_overwritten(plain)) return;
      if (is_small_and_clean(plain)) return;
      if (ValuePtr value = read(*ledger_, plain)) {
        before.push_back({storage_of(plain), extent_of(plain), std::move(value)});
      }
    });
  }

  // Returns whether the op gave or changed any floating-point tensor.
  bool enter(Thread& thread, IValues results, std::vector<Operand>* sources) {
    Outputs outputs;
    bool gave_floats = collect(results, outputs);
    if (outputs.empty()) return gave_floats;
    if (!outputs.all_clean()) {
      post(thread, outputs, sources);
      return true;
    }
    if (sources && Memory::has_suspects()) {
      for_each_input([&](const at::Tensor& plain) {
        if (!is_overwritten(plain)) append_suspects(*ledger_, "", plain, *sources);
      });
    }
    outputs.remember_clean(ledger_);
    return true;
  }

 private:
  template <typename Visit>
  void for_each_plain_in(const c10::IValue& value, Visit&& visit) const {
    for_each_tensor(value, lane_, call_.lanes,
                    [&](const at::Tensor& tensor) { for_each_plain(tensor, visit); });
  }

  template <typename Visit>
  void for_each_input(Visit&& visit) const {
    for (size_t i = 0; i < call_.arguments.size(); ++i) {
      if (facts_.arguments[i].read) for_each_plain_in(call_.arguments[i], visit);
    }
  }

  static bool is_small_and_clean(const at::Tensor& plain) {
    return !is_deferred(plain) && !is_worth_remembering(plain) &&
           !kinds_of(device::scan_now(plain));
  }

  bool is_overwritten(const at::Tensor& plain) const {
    return std::any_of(written_.begin(), written_.end(), [&](const at::Tensor& written) {
      return storage_of(written) == storage_of(plain);
    });
  }

  // Not only views: a composite op such as dropout may hand its argument back unannounced.
  bool is_view_of_argument(const at::Tensor& plain) const {
    const c10::StorageImpl* storage = storage_of(plain);
    bool found = false;
    for (const c10::IValue& argument : call_.arguments) {
      for_each_plain_in(argument,
                        [&](const at::Tensor& other) { found |= storage_of(other) == storage; });
      if (found) break;
    }
    return found;
  }

  // An op that only moves values about cannot spoil clean ones.
  bool needs_no_scan(const at::Tensor& output) {
    if (facts_.flow != Flow::Copy || call_.transparent || !call_.before.empty()) return false;
    if (!is_worth_remembering(output) && !is_deferred(output)) return false;
    if (is_deferred(output) && ledger_->is_capturing(output)) return false;
    constexpr double kFitsEveryFormat = 240;
    bool clean = true;
    for (size_t i = 0; clean && i < call_.arguments.size(); ++i) {
      if (!facts_.arguments[i].read) continue;
      for_each_item(call_.arguments[i], lane_, call_.lanes, [&](const c10::IValue& item) {
        if (std::optional<double> number = as_number(item)) {
          clean &=
              std::abs(*number) <= kFitsEveryFormat || (item.isInt() && output.itemsize() >= 4);
        } else if (item.isTensor()) {
          for_each_plain(item.toTensor(), [&](const at::Tensor& input) {
            clean = clean && is_clean_input(input, output);
          });
          clean &= !item.toTensor().defined() || is_plain(item.toTensor());
        }
      });
    }
    return clean;
  }

  bool is_clean_input(const at::Tensor& input, const at::Tensor& output) {
    if (!is_scannable(input)) return input.scalar_type() == at::kBool || output.itemsize() >= 4;
    if (input.scalar_type() != output.scalar_type()) return false;
    return is_overwritten(input) || ledger_->memory.known_clean(input) || is_small_and_clean(input);
  }

  // A wrapper's op hands back what a traced op has just made.
  bool is_entered_already(const at::Tensor& output) {
    return call_.transparent && !facts_.custom &&
           (ledger_->memory.known_clean(output) || ledger_->memory.current(output));
  }

  void add_output(Outputs& outputs, const at::Tensor& plain, bool in_place) {
    if (needs_no_scan(plain)) {
      outputs.add_finite(plain, in_place);
    } else if (in_place || !is_entered_already(plain)) {
      outputs.add(plain, in_place);
    }
  }

  // Not the views and copies that a compiler makes for its own use.
  bool is_computed_on_meta(const c10::IValue& result) const {
    return result.isTensor() && result.toTensor().defined() && result.toTensor().is_meta() &&
           facts_.flow != Flow::Copy;
  }

  bool collect(IValues results, Outputs& outputs) {
    bool gave_floats = false;
    for (const at::Tensor& plain : written_) {
      if (is_scannable(plain)) {
        add_output(outputs, plain, /*in_place=*/true);
      } else {
        ledger_->memory.forget(plain, /*finite=*/false);  // it may be a float tensor's bytes
      }
    }
    for (const c10::IValue& result : results) {
      if (is_computed_on_meta(result)) count_unchecked("meta");
      for_each_plain_in(result, [&](const at::Tensor& plain) {
        if (!is_scannable(plain)) return;
        gave_floats = true;
        if (!is_view_of_argument(plain)) add_output(outputs, plain, /*in_place=*/false);
      });
    }
    return gave_floats;
  }

  ValuePtr value_before(const at::Tensor& plain) const {
    Extent extent = extent_of(plain);
    for (const Call::Before& before : call_.before) {
      if (before.storage == storage_of(plain) && before.extent == extent) return before.value;
    }
    return nullptr;
  }

  Operand tensor_operand(const char* name, const at::Tensor& plain, Trust trust) {
    ValuePtr value;
    if (is_scannable(plain)) {
      value = is_overwritten(plain) ? value_before(plain) : read(*ledger_, plain, trust);
    }
    return {name, Sample(plain, ledger_->memory.now()), std::move(value)};
  }

  void add_number(Event& event, const char* name, double number) {
    if (is_norm_order(name)) return event.inputs.push_back({name, std::nullopt, nullptr, number});
    Operand& operand = event.inputs.emplace_back(number_operand(name, number, event.site));
    if (std::isnan(number) && event.flow != Flow::Copy) {
      if (ValuePtr taken = last_nan_taken_as_number()) operand.value = std::move(taken);
    }
    if (event.flow == Flow::Add && number < 0 && std::string_view(name) == "alpha") {
      event.flow = Flow::Compute;
    }
  }

  Kinds add_inputs(Event& event, Trust trust) {
    for (size_t i = 0; i < call_.arguments.size(); ++i) {
      const ArgumentFacts& argument = facts_.arguments[i];
      if (!argument.read || call_.arguments[i].isIntList()) continue;
      for_each_item(call_.arguments[i], lane_, call_.lanes, [&](const c10::IValue& item) {
        if (std::optional<double> number = as_number(item)) {
          add_number(event, argument.name, *number);
        } else if (item.isTensor()) {
          for_each_plain(item.toTensor(), [&](const at::Tensor& plain) {
            event.inputs.push_back(tensor_operand(argument.name, plain, trust));
          });
        }
      });
    }
    return kinds_among(event.inputs);
  }

  void post(Thread& thread, const Outputs& outputs, std::vector<Operand>* sources) {
    Ledger& ledger = *ledger_;
    Event event;
    event.site = site_here(thread, facts_.name, Actor::Op);
    event.flow = facts_.flow;
    event.pointwise = facts_.pointwise;
    event.ignored = thread.is_ignoring();
    if (outputs.kinds_seen() & ~add_inputs(event, Trust::Memory)) {
      // Before this op takes the blame: a kernel that we cannot see may have spoiled its input.
      event.inputs.clear();
      add_inputs(event, Trust::Nothing);
    }
    if (sources) {
      std::copy_if(event.inputs.begin(), event.inputs.end(), std::back_inserter(*sources),
                   [](const Operand& input) { return input.value != nullptr; });
    }
    StackPtr stack = event.site.stack;
    for (const ValuePtr& value : outputs.post(ledger, std::move(event), call_.transparent)) {
      if (!value) continue;
      // A formula need not use an infinite result: that of log(0) has no part in its gradient.
      if (sources) sources->push_back({"", value->sample, value, 0, /*nan_only=*/true});
      if (value->pending || value->has(kNaN)) watch_inference(thread, *stack);
    }
  }

  const Call& call_;
  const OpFacts& facts_;
  size_t lane_;
  LazyLedger& ledger_;
  Tensors written_;
};

Sources enter_computation(Thread& thread, const Call& call, IValues results, bool made_nodes) {
  LazyLedger ledger;
  std::vector<Operand> sources;
  bool gave_floats = false;
  for (size_t lane = 0; lane < call.lanes; ++lane) {
    gave_floats |= Lane(call, lane, ledger).enter(thread, results, made_nodes ? &sources : nullptr);
  }
  if (!gave_floats && Memory::has_suspects()) note_inspection(*ledger, call, results);
  if (sources.empty()) return nullptr;
  return std::make_shared<std::vector<Operand>>(std::move(sources));
}

}  // namespace

void read_before_overwrite(Call& call) {
  LazyLedger ledger;
  for (size_t lane = 0; lane < call.lanes; ++lane) {
    Lane(call, lane, ledger).read_before_overwrite(call.before);
  }
}

Sources enter_effects(Thread& thread, const Call& call, IValues results, bool made_nodes) {
  if (results.empty() && std::uncaught_exceptions() > call.exceptions) {
    note_refusal(*OpenLedger(), call);
  } else if (call.facts->role == Role::Compute && !is_transfer(call, results)) {
    return enter_computation(thread, call, results, made_nodes);
  } else {
    enter_unscanned(thread, call, results);
  }
  return nullptr;
}

}  // namespace anomaly::trace
