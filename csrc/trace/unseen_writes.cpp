#include "trace/unseen_writes.h"

#include "trace/arguments.h"
#include "trace/backward.h"
#include "trace/pass.h"
#include "trace/reading.h"

namespace anomaly::trace {
namespace {

// The arguments that the op writes to, and its new results.
Tensors targets_of(const Call& call, IValues results) {
  Tensors targets;
  auto append = [&](const at::Tensor& tensor) {
    for_each_plain(tensor, [&](const at::Tensor& plain) {
      if (is_scannable(plain) || plain.scalar_type() == at::kByte) targets.push_back(plain);
    });
  };
  if (!call.writes) {
    for (const c10::IValue& result : results) for_each_tensor(result, append);
    return targets;
  }
  for (size_t i = 0; i < call.arguments.size(); ++i) {
    if (call.facts->arguments[i].written) for_each_tensor(call.arguments[i], append);
  }
  return targets;
}

// It scans nothing, since the sending has begun.
Sources suspects_sent(Ledger& ledger, const Call& call) {
  auto sent = std::make_shared<std::vector<Operand>>();
  for (size_t i = 0; i < call.arguments.size(); ++i) {
    const ArgumentFacts& argument = call.facts->arguments[i];
    if (!argument.read || argument.written) continue;
    for_each_tensor(call.arguments[i], [&](const at::Tensor& tensor) {
      for_each_plain(tensor, [&](const at::Tensor& plain) {
        for (ValuePtr& value : ledger.memory.overlapping(plain)) sent->push_back({"", {}, value});
      });
    });
  }
  return sent;
}

void expect_arrival(Thread& thread, const Call& call, const Tensors& targets, Actor actor) {
  OpenLedger ledger;
  if (Pass* pass = Pass::current()) pass->saw_collective |= actor == Actor::Collective;
  auto writer = std::make_shared<Site>(site_here(thread, call.facts->name, actor));
  Sources sent = suspects_sent(*ledger, call);
  for (const at::Tensor& plain : targets) {
    ledger->memory.expect_unseen_write(plain, writer, sent,
                                       /*keeps_values=*/actor == Actor::Collective);
  }
}

// Inside a custom Function, the writer is most likely that function's own kernel.
void expect_filling(Thread& thread, const Call& call, const at::Tensor& plain) {
  OpenLedger ledger;
  Site writer = site_here(thread, call.facts->name, Actor::Allocation);
  Sources sources;
  if (!thread.functions.empty()) {
    const Creation& function = thread.functions.back().creation;
    writer.name = function.op;
    writer.actor = Actor::Function;
    sources = function.sources;
  }
  ledger->memory.expect_unseen_write(plain, std::make_shared<Site>(std::move(writer)),
                                     std::move(sources), /*keeps_values=*/false);
}

void expect_literal(Thread& thread, const Call& call, const at::Tensor& plain) {
  if (!storage_of(plain)->resizable()) return;  // numpy's memory, which nobody typed in
  OpenLedger ledger;
  if (ledger->memory.current(plain)) return;
  auto writer = std::make_shared<Site>(site_here(thread, call.facts->name, Actor::Literal));
  ledger->memory.expect_unseen_write(plain, std::move(writer), nullptr, /*keeps_values=*/true);
}

}  // namespace

bool is_transfer(const Call& call, IValues results) {
  int flag = call.facts->non_blocking_flag;
  if (flag < 0 || results.empty() || !results[0].isTensor()) return false;
  const at::Tensor& result = results[0].toTensor();
  if (call.writes && result.scalar_type() == at::kByte) return Memory::has_suspects();
  if (!result.is_cpu() || !call.arguments[flag].toBool()) return false;
  bool from_device = false;
  for (const c10::IValue& argument : call.arguments) {
    for_each_tensor(argument, [&](const at::Tensor& tensor) { from_device |= !tensor.is_cpu(); });
  }
  return from_device;
}

void enter_unscanned(Thread& thread, const Call& call, IValues results) {
  Role role = call.facts->role;
  if (role == Role::Bookkeep || (role == Role::Fill && !call.writes)) return;
  Tensors targets = targets_of(call, results);
  if (role == Role::Collective) return expect_arrival(thread, call, targets, Actor::Collective);
  if (role == Role::Compute) return expect_arrival(thread, call, targets, Actor::Transfer);
  for (const at::Tensor& plain : targets) {
    // Zeros are not remembered as clean: it is what unseen kernels accumulate into.
    if (role == Role::Fill) OpenLedger()->memory.forget(plain, /*finite=*/false);
    if (role == Role::Allocate) expect_filling(thread, call, plain);
    if (role == Role::Lift) expect_literal(thread, call, plain);
  }
}

}  // namespace anomaly::trace
