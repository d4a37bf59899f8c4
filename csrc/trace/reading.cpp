#include "trace/reading.h"

#include "trace/record.h"

namespace anomaly::trace {
namespace {

// Blames what an unseen kernel wrote on the call that launched it, unless that was given it.
void attribute_to(Event& event, Site site, const Sources& sources) {
  event.site = std::move(site);
  event.flow = Flow::Compute;
  if (sources) event.inputs = *sources;
}

void attribute_by_writer(Event& event, const Memory::Entry& entry) {
  const SitePtr& writer = entry.unseen_writer;
  if (writer->actor == Actor::Function) return attribute_to(event, *writer, entry.unseen_sources);
  event.writer = writer;
  if (entry.unseen_sources) {
    for (const Operand& source : *entry.unseen_sources) event.carried.push_back(source.value);
  }
  // torch.tensor([...]) fills its memory, and then casts it before it says so.
  if (writer->actor == Actor::Allocation && writer->stack == capture_stack()) {
    auto literal = std::make_shared<Site>(*writer);
    literal->actor = Actor::Literal;
    event.writer = std::move(literal);
  }
}

// Returns whether the tensor's autograd history tells who made it.
bool attribute_by_node(Event& event, const at::Tensor& plain) {
  compat::Node* node = compat::node_of(plain.is_view() ? at::Tensor(plain._base()) : plain);
  if (!node) node = compat::node_of(plain);
  if (!node) return false;
  const Record* record = find_or_claim_record(*node);
  if (record && record->opaque) {
    attribute_to(event, record->forward_site(Actor::Function), record->sources);
    return true;
  }
  if (!record || !record->stack) event.stranger = Source::Untraced;
  return false;
}

Event look_at(Ledger& ledger, const at::Tensor& plain) {
  Event event;
  event.flow = Flow::Look;
  event.ignored = ignoring;
  event.carried = ledger.memory.overlapping(plain);
  if (attribute_by_node(event, plain)) return event;
  const Memory::Entry* entry = ledger.memory.find(plain);
  if (entry && entry->unseen_writer) attribute_by_writer(event, *entry);
  return event;
}

}  // namespace

ValuePtr read(Ledger& ledger, const at::Tensor& plain, Trust trust) {
  Memory& memory = ledger.memory;
  if (trust == Trust::Memory) {
    if (memory.known_clean(plain)) return nullptr;
    if (ValuePtr value = memory.current(plain)) return value->suspect() ? value : nullptr;
  }
  ValuePtr value;
  if (is_deferred(plain)) {
    if (ledger.is_capturing(plain)) return nullptr;
    value = ledger.defer(plain, /*measure=*/true);
  } else if (scan::Tally tally = device::scan_now(plain); kinds_of(tally)) {
    value = ledger.value_of(plain, tally);
  } else {
    if (is_worth_remembering(plain) || memory.find(plain)) memory.saw(plain, nullptr);
    return nullptr;
  }
  Event event = look_at(ledger, plain);
  event.outputs = {value};
  memory.saw(plain, value);
  ledger.post(std::move(event));
  ledger.merge_values(*memory.find(plain));
  return value;
}

ValuePtr read_if_suspect(Ledger& ledger, const at::Tensor& plain) {
  return ledger.memory.overlapping(plain).empty() ? nullptr : read(ledger, plain);
}

Values read_parts(Ledger& ledger, const at::Tensor& tensor, Trust trust) {
  Values values;
  for (const at::Tensor& plain : scannable_parts(tensor)) {
    if (ValuePtr value = read(ledger, plain, trust)) values.push_back(std::move(value));
  }
  return values;
}

void append_suspects(Ledger& ledger, const char* name, const at::Tensor& tensor,
                     std::vector<Operand>& operands) {
  for (const at::Tensor& plain : scannable_parts(tensor)) {
    ValuePtr value = read_if_suspect(ledger, plain);
    auto is_same = [&](const Operand& operand) { return operand.value == value; };
    if (!value || std::any_of(operands.begin(), operands.end(), is_same)) continue;
    operands.push_back({name, Sample(plain, ledger.memory.now()), std::move(value)});
  }
}

Operand number_operand(const char* name, double number, const Site& site) {
  Operand operand{name, std::nullopt, nullptr, number};
  if (Kinds kinds = kinds_of(number)) {
    operand.value = std::make_shared<Value>();
    operand.value->pending = false;
    operand.value->kinds = kinds;
    Trail constant;
    constant.source = Source::Constant;
    constant.writer = std::make_shared<Site>(site);
    operand.value->trails.fill(constant);
  }
  return operand;
}

}  // namespace anomaly::trace
