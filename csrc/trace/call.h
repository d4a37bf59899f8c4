// An outermost op, from its start to its end: its nodes get records, and what it wrote is entered
// in the ledger.
#pragma once

#include "trace/thread.h"

namespace anomaly::trace {

void begin_call(Call& call, const at::RecordFunction& record);
void end_call(Thread& thread, Call& call, const at::RecordFunction& record);

// The forward of a custom Function hides nothing: the ops inside it are outermost.
void begin_function(Thread& thread, const at::RecordFunction& record);

// TorchScript and C++ Functions make a node with no record of any kind, just before their first op.
void expect_unannounced_nodes(Thread& thread, uint64_t next_sequence_nr);

}  // namespace anomaly::trace
