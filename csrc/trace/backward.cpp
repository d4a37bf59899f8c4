#include "trace/backward.h"

#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>

#include "trace/arguments.h"
#include "trace/observer.h"
#include "trace/outputs.h"
#include "trace/pass.h"
#include "trace/reading.h"
#include "trace/tripwire.h"

namespace anomaly::trace {
namespace {

constexpr size_t kMaxFormulaReads = 32;

bool is_passed_through(const at::Tensor& plain, const Record::Gradients& given) {
  return std::any_of(given.begin(), given.end(), [&](const at::Tensor& gradient) {
    return gradient.defined() && !is_wrapper(gradient) && storage_of(gradient) == storage_of(plain);
  });
}

bool is_selected_from_clean(LazyLedger& ledger, const Running& running, const at::Tensor& plain,
                            const Record::Gradients& given) {
  if (!is_worth_remembering(plain) || is_deferred(plain) || !only_selects(*running.node))
    return false;
  return std::all_of(given.begin(), given.end(), [&](const at::Tensor& gradient) {
    return !gradient.defined() || (is_plain(gradient) && gradient.dtype() == plain.dtype() &&
                                   ledger->memory.known_clean(gradient));
  });
}

// A composite op's inner results were never scanned. NaN in one began with that op.
ValuePtr read_inner_result(Ledger& ledger, const Record& record, const at::Tensor& plain) {
  scan::Tally tally = device::scan_now(plain);
  if (!tally.nan) return nullptr;
  Event event;
  event.site = record.forward_site(Actor::Op);
  event.ignored = record.ignored;
  if (record.sources) event.inputs = *record.sources;
  ValuePtr value = event.outputs.emplace_back(ledger.value_of(plain, tally));
  ledger.post(std::move(event));
  return value;
}

// Only on the CPU, and only when nothing else explains the node's result.
void append_saved(Ledger& ledger, const Running& running, std::vector<Operand>& operands) {
  for (const Saved& saved : host.saved_by(*running.node)) {
    for (const at::Tensor& plain : scannable_parts(saved.tensor)) {
      if (is_deferred(plain) || !ledger.memory.overlapping(plain).empty()) continue;
      bool inner = compat::node_of(plain) || std::string_view(saved.name).starts_with("result");
      ValuePtr value = inner && running.own->stack ? read_inner_result(ledger, *running.own, plain)
                                                   : read(ledger, plain, Trust::Nothing);
      if (!value) continue;
      if (inner && !running.own->stack) {
        for (Trail& trail : value->trails) trail.source = Source::Untraced;
      }
      operands.push_back({"", value->sample, value, 0, /*nan_only=*/inner && running.own->stack});
    }
  }
}

// In order of interest: the gradients, what the formula read, and what the forward call had.
std::vector<Operand> operands_of(Ledger& ledger, Running& running, const Record::Gradients& given,
                                 Kinds seen) {
  std::vector<Operand> operands;
  for (const at::Tensor& gradient : given) {
    for (const at::Tensor& plain : scannable_parts(gradient)) {
      operands.push_back({"grad", Sample(plain, ledger.memory.now()), read(ledger, plain)});
    }
  }
  auto append = [&](const Operand& more) {
    auto is_same = [&](const Operand& operand) { return operand.value == more.value; };
    if (more.value->suspect() && std::none_of(operands.begin(), operands.end(), is_same)) {
      operands.emplace_back(more).name = "";
    }
  };
  std::for_each(running.reads.begin(), running.reads.end(), append);
  if (seen & ~kinds_among(operands)) append_saved(ledger, running, operands);
  if (const Sources& sources = running.own->sources) {
    bool results_may_matter = running.own->composite || running.unpacked;
    for (const Operand& source : *sources) {
      if (!source.nan_only || results_may_matter) append(source);
    }
  }
  return operands;
}

void note_returned(Thread& thread, const ValuePtr& value, size_t position) {
  Running& running = thread.running.back();
  if (!value || !value->suspect()) return;
  running.own->returned_suspects.push_back(value);
  if (running.pass && !thread.is_ignoring()) {
    running.pass->note_returned(value, running_site(thread), position);
  }
}

void scan_returned(Thread& thread, const Record::Gradients& returned,
                   const Record::Gradients& given) {
  Running& running = thread.running.back();
  Record& record = *running.own;
  LazyLedger ledger;
  if (Memory::has_suspects()) {
    OpenLedger lock;
    record.returned_suspects.clear();
  }

  Outputs outputs;
  c10::SmallVector<size_t, 4> positions;
  for (size_t i = 0; i < returned.size(); ++i) {
    for_each_scannable(returned[i], [&](const at::Tensor& plain) {
      // A custom backward may have written to its input by means that we cannot see.
      if (!record.opaque && is_passed_through(plain, given)) {
        if (Memory::has_suspects()) note_returned(thread, read_if_suspect(*ledger, plain), i);
        return;
      }
      positions.push_back(i);
      if (is_selected_from_clean(ledger, running, plain, given)) {
        outputs.add_finite(plain, /*in_place=*/false);
      } else {
        outputs.add(plain, /*in_place=*/false);
      }
    });
  }
  if (outputs.all_clean()) return outputs.remember_clean(ledger);

  Event event;
  event.inputs = operands_of(*ledger, running, given, outputs.kinds_seen());
  event.site = *running_site(thread);
  event.pointwise = record.pointwise;
  event.ignored = thread.is_ignoring();
  event.running = running.node;
  Values values = outputs.post(*ledger, std::move(event), /*keep_trails=*/true);
  for (size_t i = 0; i < values.size(); ++i) note_returned(thread, values[i], positions[i]);
}

}  // namespace

void begin_node(Thread& thread, const at::RecordFunction& record) {
  compat::Node* node = torch::autograd::get_current_node().get();
  if (!node) return;
  thread.has_run_nodes = true;
  Record* own = compat::leaf_of(*node) ? nullptr : &ensure_record(*node);
  Pass* pass = Pass::current();
  if (own) thread.last_node_stack = own->stack;
  if (pass && own && own->stack && own->stack->scaler) {
    OpenLedger lock;
    pass->scale_call = own->stack;
  }
  thread.running.push_back(
      {&record, node, own, pass, innermost_frame(), std::uncaught_exceptions(), own != nullptr});
  // Its ops would tell us nothing: they can read no suspect, and make no node.
  if (own && own->built_in && !Memory::has_suspects() && !at::GradMode::is_enabled() &&
      !compat::has_pre_hooks(*node) && node->post_hooks().front().get() == own) {
    thread.running.back().muted = mute(/*many_ops=*/node->num_outputs() > 1);
  }
}

void end_node(Thread& thread) {
  auto pop = c10::make_scope_exit([&] { thread.running.pop_back(); });
  Running& running = thread.running.back();
  if (running.muted) unmute();
  Pass* pass = running.pass;
  if (!pass) return;
  if (std::uncaught_exceptions() > running.exceptions) {
    OpenLedger lock;
    if (!pass->failed) pass->failed = running_site(thread);
  } else if (!running.own && pass->accumulates && mode.scanning) {
    const at::Tensor& leaf = *compat::leaf_of(*running.node);
    // The engine has left the node's stream by now, and the gradient is being written on that.
    c10::OptionalStreamGuard on_stream(leaf.is_cpu() ? std::nullopt : running.node->stream());
    pass->note_leaf(*OpenLedger(), leaf);
  }
}

void node_returned(Record& record, const Record::Gradients& returned,
                   const Record::Gradients& given) {
  if (!mode.enabled.load(std::memory_order_relaxed)) return;
  Thread* thread = this_thread();
  if (!thread || thread->running.empty() || thread->running.back().own != &record) return;
  Running& running = thread->running.back();
  running.in_formula = false;
  if (std::exchange(running.muted, false)) unmute();
  if (!mode.scanning) return;
  scan_returned(*thread, returned, given);
  report_accident();
}

bool is_formula_op(Thread& thread, const at::RecordFunction& record) {
  if (thread.running.empty()) return false;
  Running& running = thread.running.back();
  if (!running.in_formula) return false;
  if (running.frame != innermost_frame()) {
    running.unpacked = true;
    return false;
  }
  if (running.node->retains_grad_hooks().empty()) return true;
  std::string_view name = record.name();  // retain_grad() keeps its copy with these
  return name != "aten::clone" && name != "aten::add";
}

void note_formula_reads(Running& running, IValues arguments) {
  OpenLedger ledger;
  for (const c10::IValue& argument : arguments) {
    for_each_tensor(argument, [&](const at::Tensor& tensor) {
      if (running.reads.size() < kMaxFormulaReads)
        append_suspects(*ledger, "", tensor, running.reads);
    });
  }
}

SitePtr running_site(Thread& thread) {
  if (thread.running.empty()) return nullptr;
  Running& running = thread.running.back();
  if (!running.site) {
    Site site = running.own ? running.own->node_site(*running.node)
                            : Site{"AccumulateGrad", Actor::Node, thread.last_node_stack};
    if (running.pass) {
      OpenLedger lock;
      site.scale_call = running.pass->scale_call;
      site.pass_call = running.pass->call;
    }
    running.site = std::make_shared<Site>(std::move(site));
  }
  return running.site;
}

Site site_here(Thread& thread, const char* name, Actor actor) {
  Site site{name, actor, capture_stack(), running_site(thread)};
  if (Pass* pass = Pass::current()) {
    OpenLedger lock;
    site.scale_call = pass->scale_call;
  }
  if (site.within && actor == Actor::Op && thread.running.back().frame == innermost_frame()) {
    site.actor = Actor::Sum;
  }
  return site;
}

}  // namespace anomaly::trace
