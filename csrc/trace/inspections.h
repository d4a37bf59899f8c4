// The last few times that the program looked at a suspect value (isfinite, a comparison, item), or
// an op refused one. They tell whether an exception was about that value.
#pragma once

#include "trace/ledger.h"
#include "trace/thread.h"

namespace anomaly::trace {

struct Inspection {
  StackPtr stack;
  Values values;
};

// The ledger is open for all of these.
void note_inspection(Ledger& ledger, const Call& call, IValues results);
void note_refusal(Ledger& ledger, const Call& call);
std::vector<Inspection> recent_inspections();  // newest first
void forget_inspections();

// The tensor of the last item() that gave NaN, so that the trail survives a trip through Python.
ValuePtr last_nan_taken_as_number();

}  // namespace anomaly::trace
