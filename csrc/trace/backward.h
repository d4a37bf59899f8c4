// Follows the engine from node to node. A built-in formula counts as one op: the NaN that it makes
// and masks within itself is none of the user's business. Ops that hooks and custom backwards call
// from Python, and those that sum gradients, are traced one by one.
#pragma once

#include "trace/thread.h"

namespace anomaly::trace {

void begin_node(Thread& thread, const at::RecordFunction& record);
void end_node(Thread& thread);

void node_returned(Record& record, const Record::Gradients& returned,
                   const Record::Gradients& given);

bool is_formula_op(Thread& thread, const at::RecordFunction& record);
void note_formula_reads(Running& running, IValues arguments);

// The backward function that this thread is inside, or null.
SitePtr running_site(Thread& thread);

// The site of something that this thread is doing now.
Site site_here(Thread& thread, const char* name, Actor actor);

}  // namespace anomaly::trace
