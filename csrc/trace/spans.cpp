#include "trace/spans.h"

#include "trace/arguments.h"
#include "trace/backward.h"
#include "trace/outputs.h"
#include "trace/reading.h"
#include "trace/tripwire.h"

namespace anomaly::trace {
namespace {

void append_read(Ledger& ledger, const char* name, const at::Tensor& tensor,
                 std::vector<Operand>& operands) {
  for (ValuePtr& value : read_parts(ledger, tensor))
    operands.push_back({name, value->sample, value});
}

}  // namespace

Step::Step(at::TensorList parameters, const std::vector<std::vector<at::Tensor>>& state)
    : before_(parameters.size()) {
  OpenLedger ledger;
  for (size_t i = 0; i < parameters.size(); ++i) {
    Before& before = before_[i];
    before.had_gradient = compat::gradient_of(parameters[i]).defined();
    append_read(*ledger, "parameter", parameters[i], before.operands);
    before.parts = before.operands.size();
    if (i >= state.size()) continue;
    for (const at::Tensor& tensor : state[i])
      append_read(*ledger, "state", tensor, before.operands);
  }
}

Kinds Step::kinds_before(size_t position) const {
  const Before& before = before_[position];
  Kinds kinds = 0;
  for (size_t i = 0; i < before.parts; ++i) kinds |= before.operands[i].value->kinds;
  return kinds;
}

Findings Step::finish(std::string_view name, at::TensorList parameters, bool ops_were_traced) {
  Thread& thread = *this_thread();
  LazyLedger ledger;
  Findings findings;
  std::optional<Site> site;
  for (size_t i = 0; i < std::min(parameters.size(), before_.size()); ++i) {
    const at::Tensor& gradient = compat::gradient_of(parameters[i]);
    if (!gradient.defined() && !before_[i].had_gradient && !parameters[i].requires_grad()) continue;
    // Scanned even if its ops were traced: some optimizers have kernels that we cannot see.
    Outputs outputs;
    for_each_scannable(parameters[i], [&](const at::Tensor& plain) { outputs.add(plain, true); });
    if (outputs.all_clean()) {
      outputs.remember_clean(ledger);
      continue;
    }
    Event event;
    event.inputs = before_[i].operands;
    for (const at::Tensor& plain : scannable_parts(gradient)) {
      event.inputs.push_back({"grad", Sample(plain, ledger->memory.now()), read(*ledger, plain)});
    }
    if (!site) site = site_here(thread, intern(name), Actor::Step);
    event.site = *site;
    event.pointwise = true;
    event.ignored = thread.is_ignoring();
    for (ValuePtr& value : outputs.post(*ledger, std::move(event), ops_were_traced)) {
      if (value) findings.push_back({"parameter", std::move(value), parameters[i], nullptr, i});
    }
  }
  ledger->settle(mode.prompt);
  for (Finding& finding : findings) finding.kinds = ~kinds_before(finding.position);
  drop_clean(findings);
  return findings;
}

Region::Region(at::TensorList inputs) {
  OpenLedger ledger;
  for (const at::Tensor& input : inputs) append_read(*ledger, "input", input, inputs_);
}

void Region::finish(at::TensorList results, at::TensorList mutated) {
  Thread& thread = *this_thread();
  Outputs outputs;
  for (const at::Tensor& tensor : results) {
    for_each_scannable(tensor, [&](const at::Tensor& plain) { outputs.add(plain, false); });
  }
  for (const at::Tensor& tensor : mutated) {
    for_each_scannable(tensor, [&](const at::Tensor& plain) { outputs.add(plain, true); });
  }
  LazyLedger ledger;
  if (outputs.all_clean()) return outputs.remember_clean(ledger);
  Event event;
  event.site = site_here(thread, "compiled region", Actor::Region);
  event.inputs = std::move(inputs_);
  event.ignored = thread.is_ignoring();
  watch_inference(thread, *event.site.stack);
  outputs.post(*ledger, std::move(event), /*keep_trails=*/false);
}

}  // namespace anomaly::trace
