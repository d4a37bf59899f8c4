// The RecordFunction callback, which exists only while the mode is on. It sorts what torch shows it
// into ops, backward functions and custom Functions, and passes over all that is nested in an op.
#pragma once

namespace anomaly::trace {

// These need the GIL.
void install_observer();
void remove_observer();
bool is_observer_installed();

// Hides this thread's ops from us, for something that is scanned as a whole. Others who listen,
// such as the profiler, still see them.
// With `many_ops`, torch is told to record none if we are the only listener, which costs as much as
// three records. Returns false if it was muted already.
bool mute(bool many_ops = true);
void unmute();
// The same, but the end of the optimizer's step unmutes too, in case that throws.
bool mute_optimizer_step();

}  // namespace anomaly::trace
