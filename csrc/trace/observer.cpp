#include "trace/observer.h"

#include <c10/util/ScopeExit.h>

#include "trace/backward.h"
#include "trace/call.h"
#include "trace/failure.h"
#include "trace/inspections.h"

namespace anomaly::trace {
namespace {

at::CallbackHandle handle = at::INVALID_CALLBACK_HANDLE;

// All that a nested op has to read. Records are matched by address, as a start may have no end on
// this thread, or an end no start.
struct Listener {
  const at::RecordFunction* opaque_op;
  const at::RecordFunction* optimizer_step;
  bool muted;
  bool muted_torch;
};
thread_local Listener listener{};

// Returns whether it did. Torch's switch is for all listeners, so it is ours only if we are alone.
bool silence_torch() {
  bool alone = at::isRecordFunctionEnabled() && !at::hasThreadLocalCallbacks() &&
               at::getStepCallbacks(at::RecordScope::FUNCTION).callbacks_.size() == 1;
  if (alone) at::enableRecordFunction(false);
  return alone;
}

bool is_plain_view(const at::RecordFunction& record, const OpFacts& facts) {
  if (!facts.is_view) return false;
  IValues arguments = arguments_of(record, facts);
  return !arguments.empty() && arguments[0].isTensor() &&
         !arguments[0].toTensor().key_set().has_any(keys::kNotPlain);
}

void open_call(Thread& thread, const at::RecordFunction& record, const OpFacts* facts) {
  uint64_t sequence_nr = at::sequence_number::peek();
  if (sequence_nr != thread.next_sequence_nr || thread.epoch != mode.epoch) {
    expect_unannounced_nodes(thread, sequence_nr);
  }
  Call& call =
      thread.depth < thread.calls.size() ? thread.calls[thread.depth] : thread.calls.emplace_back();
  ++thread.depth;
  call.record = &record;
  call.facts = facts;
  call.first_sequence_nr = sequence_nr;
  call.exceptions = std::uncaught_exceptions();
  call.transparent = call.writes = call.silenced_torch = false;
  bool in_formula = is_formula_op(thread, record);
  call.nodes_only = in_formula || is_plain_view(record, *facts);
  if (!call.nodes_only) {
    begin_call(call, record);
  } else if (in_formula && Memory::has_suspects() && mode.scanning) {
    note_formula_reads(thread.running.back(), arguments_of(record, *facts));
  }
  if (call.transparent) return;
  listener.opaque_op = &record;
  call.silenced_torch = facts->many_ops && silence_torch();
}

void close_call(Thread& thread, const at::RecordFunction& record) {
  Call& call = thread.calls[thread.depth - 1];
  if (call.silenced_torch) at::enableRecordFunction(true);
  auto pop = c10::make_scope_exit([&] {
    Busy busy;  // letting go of a tensor can run Python
    call.arguments.clear();
    call.before.clear();
    --thread.depth;
  });
  end_call(thread, call, record);
}

void begin_record(Thread& thread, const at::RecordFunction& record) {
  if (record.scope() == at::RecordScope::USER_SCOPE) {
    bool outermost_step =
        !listener.optimizer_step && compat::is_optimizer_step_record(record.name());
    if (outermost_step) listener.optimizer_step = &record;
  } else if (compat::is_engine_record(record.name())) {
    begin_node(thread, record);
  } else if (thread.is_background_worker()) {
    return;
  } else if (const OpFacts* facts = facts_of(record)) {
    open_call(thread, record, facts);
  } else if (record.seqNr() >= 0) {
    begin_function(thread, record);
  }
}

void end_record(Thread& thread, const at::RecordFunction& record) {
  if (thread.depth > 0 && thread.calls[thread.depth - 1].record == &record) {
    close_call(thread, record);
  } else if (!thread.running.empty() && thread.running.back().record == &record) {
    end_node(thread);
  } else if (!thread.functions.empty() && thread.functions.back().record == &record) {
    thread.functions.pop_back();
  } else if (listener.optimizer_step == &record) {
    listener.optimizer_step = nullptr;
    unmute();
  }
}

std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction& record) {
  if (listener.opaque_op || listener.muted || Busy::now()) return nullptr;
  if (Thread* thread = this_thread()) guarded([&] { begin_record(*thread, record); });
  return nullptr;
}

void on_end(const at::RecordFunction& record, at::ObserverContext*) {
  if (listener.opaque_op) {
    if (listener.opaque_op != &record) return;
    listener.opaque_op = nullptr;
  }
  if (Thread* thread = this_thread()) guarded([&] { end_record(*thread, record); });
}

}  // namespace

void install_observer() {
  if (is_observer_installed()) return;
  ++mode.epoch;
  handle =
      at::addGlobalCallback(at::RecordFunctionCallback(on_start, on_end)
                                .needsInputs(true)
                                .needsOutputs(true)
                                .scopes({at::RecordScope::FUNCTION, at::RecordScope::USER_SCOPE}));
  mode.enabled = true;
}

void remove_observer() {
  if (!is_observer_installed()) return;
  mode.enabled = false;
  at::removeCallback(std::exchange(handle, at::INVALID_CALLBACK_HANDLE));
}

bool is_observer_installed() {
  return handle != at::INVALID_CALLBACK_HANDLE;
}

bool mute(bool many_ops) {
  if (std::exchange(listener.muted, true)) return false;
  listener.muted_torch = many_ops && silence_torch();
  return true;
}

void unmute() {
  listener.muted = false;
  if (std::exchange(listener.muted_torch, false)) at::enableRecordFunction(true);
}

bool mute_optimizer_step() {
  return listener.optimizer_step && mute();
}

}  // namespace anomaly::trace
