// One outermost backward pass: what has to be judged when it ends. The engine carries it to its
// device threads and into nested passes.
#pragma once

#include "trace/ledger.h"

namespace anomaly::trace {

// A value that may have done harm. Python decides.
struct Finding {
  const char* victim;  // as in a report
  ValuePtr value;
  at::Tensor owner;  // the leaf or parameter, for its name
  SitePtr function;  // the backward function that returned it
  size_t position = 0;
  Kinds kinds = ~Kinds(0);  // those that count
};
using Findings = std::vector<Finding>;

class Pass : public c10::DebugInfoBase {
 public:
  static Pass* current() {
    return static_cast<Pass*>(c10::ThreadLocalDebugInfo::get(compat::pass_key()));
  }

  explicit Pass(bool accumulates) : accumulates(accumulates) {}

  const StackPtr call = capture_stack();
  const bool ignored = ignoring;
  const bool accumulates;  // backward(), not grad()

  // All that follows is under the ledger's lock.
  StackPtr scale_call;
  SitePtr failed;  // the innermost function that threw
  ValuePtr accident;
  bool saw_collective = false;
  // Reading what a node saved gives it a Python object, and torch frees such nodes recursively.
  int saved_reads_left = 1024;

  void begin(Ledger& ledger, at::TensorList roots, at::TensorList gradients);
  void note_returned(ValuePtr value, SitePtr function, size_t position);
  void note_leaf(Ledger& ledger, const at::Tensor& leaf);
  // Settles the ledger. The findings are non-finite, and the gravest come first.
  Findings finish(Ledger& ledger, at::TensorList results);

 private:
  struct Leaf {
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
    Values gradient;
  };

  Findings losses_, returned_;
  size_t prune_at_ = 64;
  std::vector<Leaf> leaves_;
};

void drop_clean(Findings& findings);

}  // namespace anomaly::trace
