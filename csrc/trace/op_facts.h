// What an operator does to its arguments, worked out once from its schema and its name.
#pragma once

#include <vector>

#include "trace/event.h"

namespace anomaly::trace {

enum class Role : uint8_t {
  Compute,     // its results are scanned, unless they are views
  Bookkeep,    // changes no values
  Fill,        // writes finite values whatever it is given
  Allocate,    // leaves garbage, for something else to overwrite
  Lift,        // hands over a tensor made from Python's numbers
  Collective,  // writes at some later time, with what other ranks hold
};

struct ArgumentFacts {
  const char* name;
  bool read;     // its values can reach the results
  bool written;  // also if the schema fails to say so
};

struct OpFacts {
  const char* name;  // interned
  const char* overload;
  Role role = Role::Compute;
  Flow flow = Flow::Compute;
  bool custom = false;  // not ATen's: the ops inside it are traced as well
  bool pointwise = false;
  bool in_lanes = false;  // _foreach_ and fused: the i-th result depends on each list's i-th tensor
  bool writes = false;
  bool many_ops = false;  // it calls so many that it pays to have torch record none
  bool may_alias = false;
  bool is_view = false;  // of a plain tensor, always
  int non_blocking_flag = -1;
  int training_flag = -1;  // the argument that must be true for it to write
  std::vector<ArgumentFacts> arguments;
  size_t results = 0;
};

using IValues = c10::ArrayRef<c10::IValue>;

// A boxed call shows its caller's whole stack, with the op's own values at the end.
inline IValues last_of(const c10::IValue* values, size_t size, size_t own) {
  return size < own ? IValues() : IValues(values + size - own, own);
}

inline IValues arguments_of(const at::RecordFunction& record, const OpFacts& facts) {
  return last_of(record.inputs().data(), record.inputs().size(), facts.arguments.size());
}

// Empty if the op threw.
inline IValues results_of(const at::RecordFunction& record, const OpFacts& facts) {
  return last_of(record.outputs().data(), record.outputs().size(), facts.results);
}

// Whether a backward function only moves its gradients about, or puts zeros in their place.
bool only_selects(const compat::Node& node);

// Null for a record that is no operator. Any thread; the facts live for ever.
const OpFacts* facts_of(const at::RecordFunction& record);

}  // namespace anomaly::trace
