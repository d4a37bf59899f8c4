// What we keep about an autograd node. It is one of the node's post hooks, so that it lives and
// dies with the node and sees what the node returns. AccumulateGrad never gets one: with a post
// hook it would steal a gradient that is shared.
#pragma once

#include "trace/value.h"

namespace anomaly::trace {

// The forward call that created a node.
struct Creation {
  const char* op = "";
  StackPtr stack;  // null if it was not traced
  SitePtr within;  // the backward function that was running
  Sources sources;
  bool pointwise = false;
  bool composite = false;  // it made several nodes, which saved inner results that we never saw
  bool built_in = false;   // its backward is one of torch's formulas, and calls no Python
  bool opaque = false;     // a custom Function, which may have written its results by unseen means
  bool ignored = false;
};

class Record final : public torch::autograd::FunctionPostHook, public Creation {
 public:
  using Gradients = torch::autograd::variable_list;

  explicit Record(Creation creation) : Creation(std::move(creation)) {}

  Gradients operator()(const Gradients& returned, const Gradients& given) override;
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs&) const override {}

  Site forward_site(Actor actor) const { return {op, actor, stack, within}; }
  Site node_site(compat::Node& node) const;
  // Whether its forward op or its last run gave a non-finite value by accident. The ledger is open.
  bool gave_accident() const;

  Values returned_suspects;  // from its last run; under the ledger's lock
};

Record* find_record(compat::Node& node);
Record* find_or_claim_record(compat::Node& node);
// For a node that is about to run, and may be older than the mode.
Record& ensure_record(compat::Node& node);

// Gives a record to each node behind `tensor` that this thread made from `first_sequence_nr` on.
void adopt_nodes(const at::Tensor& tensor, uint64_t first_sequence_nr, const Creation& creation);

// No op shows us the node of a custom Function, so its creation waits until the node turns up.
void expect_node(uint64_t sequence_nr, Creation creation);

}  // namespace anomaly::trace
