#include "trace/pass.h"

#include "trace/reading.h"

namespace anomaly::trace {
namespace {

constexpr size_t kMaxReturnedNaNs = 16;

bool cannot_be_reported(const Finding& returned) {
  const Value& value = *returned.value;
  return !value.pending && (!value.has(kNaN) || value.trails[kNaN].source == Source::Ignored);
}

// Of those that are known, only the first few can matter.
void prune_returned(Findings& returned) {
  size_t known = 0;
  std::erase_if(returned, [&](const Finding& finding) {
    return cannot_be_reported(finding) || (!finding.value->pending && ++known > kMaxReturnedNaNs);
  });
}

}  // namespace

void drop_clean(Findings& findings) {
  std::erase_if(findings,
                [](const Finding& finding) { return !(finding.value->kinds & finding.kinds); });
}

void Pass::begin(Ledger& ledger, at::TensorList roots, at::TensorList gradients) {
  for (const at::Tensor& root : roots) {
    if (!accumulates || root.is_nested() || root.sym_numel().maybe_as_int() != 1) continue;
    for (ValuePtr& value : read_parts(ledger, root)) losses_.push_back({"loss", std::move(value)});
  }
  for (const at::Tensor& gradient : gradients) read_parts(ledger, gradient);
}

void Pass::note_returned(ValuePtr value, SitePtr function, size_t position) {
  returned_.push_back({"function", std::move(value), {}, std::move(function), position});
  if (returned_.size() < prune_at_) return;
  prune_returned(returned_);
  prune_at_ = 2 * returned_.size() + 64;
}

void Pass::note_leaf(Ledger& ledger, const at::Tensor& leaf) {
  leaves_.push_back({decltype(Leaf::tensor)(leaf.getIntrusivePtr()),
                     read_parts(ledger, compat::gradient_of(leaf))});
}

Findings Pass::finish(Ledger& ledger, at::TensorList results) {
  Findings findings;
  if (accident) findings.push_back({"op", accident});
  findings.insert(findings.end(), losses_.begin(), losses_.end());
  for (Leaf& leaf : leaves_) {
    if (leaf.gradient.empty() && !saw_collective) continue;
    auto alive = leaf.tensor.lock();
    if (!alive) continue;  // a reentrant checkpoint's stand-in, whose gradient went on from there
    at::Tensor tensor(std::move(alive));
    // An all-reduce, or a hook that mends gradients, may have come since.
    const at::Tensor& gradient = compat::gradient_of(tensor);
    if (gradient.defined())
      leaf.gradient = read_parts(ledger, gradient, trust_for_verdict(gradient));
    for (const ValuePtr& value : leaf.gradient) findings.push_back({"gradient", value, tensor});
  }
  for (size_t i = 0; i < results.size(); ++i) {
    for (ValuePtr& value : read_parts(ledger, results[i])) {
      findings.push_back({"result", std::move(value), {}, nullptr, i});
    }
  }
  ledger.settle();
  if (Memory::has_suspects()) ledger.memory.sweep();
  prune_returned(returned_);
  findings.insert(findings.end(), returned_.begin(), returned_.end());
  drop_clean(findings);
  return findings;
}

}  // namespace anomaly::trace
