#include "trace/call.h"

#include "trace/arguments.h"
#include "trace/backward.h"
#include "trace/effects.h"
#include "trace/reading.h"
#include "trace/tripwire.h"

namespace anomaly::trace {
namespace {

constexpr uint64_t kMaxUnannouncedNodes = 4;

Creation creation_here(Thread& thread, const char* op) {
  Creation creation{op, capture_stack(), running_site(thread)};
  creation.ignored = thread.is_ignoring();
  return creation;
}

void adopt_new_nodes(Thread& thread, const Call& call, const at::RecordFunction& record,
                     Sources sources) {
  Creation creation = creation_here(thread, call.facts->name);
  creation.pointwise = call.facts->pointwise;
  creation.composite = thread.next_sequence_nr - call.first_sequence_nr > 1;
  creation.built_in = !call.facts->custom && !compat::has_saved_tensor_hooks();
  creation.sources = std::move(sources);
  auto adopt = [&](const at::Tensor& tensor) {
    adopt_nodes(tensor, call.first_sequence_nr, creation);
  };
  for (const c10::IValue& result : results_of(record, *call.facts)) for_each_tensor(result, adopt);
  if (!call.writes) return;
  for (const c10::IValue& argument : call.arguments) for_each_tensor(argument, adopt);
}

size_t count_lanes(const Call& call) {
  for (const c10::IValue& argument : call.arguments) {
    if (argument.isList()) return argument.toListRef().size();
  }
  return 1;
}

}  // namespace

void begin_call(Call& call, const at::RecordFunction& record) {
  const OpFacts& facts = *call.facts;
  call.transparent = facts.custom;
  for (const c10::IValue& argument : arguments_of(record, facts)) {
    call.arguments.push_back(argument);
    for_each_tensor(argument, [&](const at::Tensor& tensor) {
      call.transparent |= is_wrapper(tensor) && !is_fake(tensor);
    });
  }
  call.writes = facts.writes && !call.arguments.empty() &&
                (facts.training_flag < 0 || call.arguments[facts.training_flag].toBool());
  call.lanes = facts.in_lanes ? count_lanes(call) : 1;
  if (call.writes && facts.role == Role::Compute && mode.scanning) read_before_overwrite(call);
}

void end_call(Thread& thread, Call& call, const at::RecordFunction& record) {
  thread.next_sequence_nr = at::sequence_number::peek();
  bool made_nodes = thread.next_sequence_nr != call.first_sequence_nr;
  Sources sources;
  if (!call.nodes_only && mode.scanning.load(std::memory_order_relaxed)) {
    sources = enter_effects(thread, call, results_of(record, *call.facts), made_nodes);
    report_accident();
  }
  if (made_nodes) adopt_new_nodes(thread, call, record, std::move(sources));
}

void begin_function(Thread& thread, const at::RecordFunction& record) {
  Creation creation = creation_here(thread, intern(record.name()));
  creation.opaque = true;
  std::vector<Operand> suspects;
  bool gets_node = false;
  LazyLedger ledger;
  for (const c10::IValue& argument : record.inputs()) {
    for_each_tensor(argument, [&](const at::Tensor& tensor) {
      gets_node |= tensor.requires_grad();
      if (compat::Node* node = compat::node_of(tensor)) find_or_claim_record(*node);
      if (!mode.scanning) return;
      for (ValuePtr& value : read_parts(*ledger, tensor)) {
        suspects.push_back({"input", value->sample, value});
      }
    });
  }
  if (!suspects.empty())
    creation.sources = std::make_shared<std::vector<Operand>>(std::move(suspects));
  if (gets_node && at::GradMode::is_enabled()) expect_node(record.seqNr(), creation);
  thread.next_sequence_nr = record.seqNr() + 1;
  thread.functions.push_back({&record, std::move(creation)});
}

void expect_unannounced_nodes(Thread& thread, uint64_t next_sequence_nr) {
  uint64_t first = std::exchange(thread.next_sequence_nr, next_sequence_nr);
  if (std::exchange(thread.epoch, mode.epoch) != mode.epoch || thread.depth > 0) return;
  if (next_sequence_nr - first > kMaxUnannouncedNodes) return;
  for (uint64_t each = first; each < next_sequence_nr; ++each) {
    expect_node(each, creation_here(thread, ""));
  }
}

}  // namespace anomaly::trace
