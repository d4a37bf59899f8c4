// Stretches of work that are scanned as a whole: an optimizer's step, and code that a compiler
// made. Neither keeps a tensor, and both are used on one thread.
#pragma once

#include "trace/pass.h"

namespace anomaly::trace {

class Step {
 public:
  // `state` has each parameter's state tensors, or is empty if they need no look.
  Step(at::TensorList parameters, const std::vector<std::vector<at::Tensor>>& state);

  // Settles the ledger. Finds the parameters that hold a kind of value which they did not before.
  Findings finish(std::string_view name, at::TensorList parameters, bool ops_were_traced);

 private:
  struct Before {
    std::vector<Operand> operands;  // the parameter's parts, then its state
    size_t parts = 0;
    bool had_gradient = false;
  };

  Kinds kinds_before(size_t position) const;

  std::vector<Before> before_;
};

class Region {
 public:
  explicit Region(at::TensorList inputs);
  void finish(at::TensorList results, at::TensorList mutated);

 private:
  std::vector<Operand> inputs_;
};

}  // namespace anomaly::trace
