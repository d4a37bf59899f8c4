// What a tensor holds at this moment, and where that came from. The ledger is open.
#pragma once

#include "trace/ledger.h"

namespace anomaly::trace {

enum class Trust : bool { Nothing, Memory };

// Before a tensor is called bad. Off the CPU, a fresh look would mean one more wait.
inline Trust trust_for_verdict(const at::Tensor& tensor) {
  return is_deferred(tensor) && mode.scanning ? Trust::Memory : Trust::Nothing;
}

// Null if `plain` is clean. Scans it only if `trust` leaves no other way to know.
ValuePtr read(Ledger& ledger, const at::Tensor& plain, Trust trust = Trust::Memory);

// The same, but also null if there is no reason to suspect it.
ValuePtr read_if_suspect(Ledger& ledger, const at::Tensor& plain);

// The suspect values in any tensor.
Values read_parts(Ledger& ledger, const at::Tensor& tensor, Trust trust = Trust::Memory);

// Appends an operand for each part of `tensor` that there is reason to suspect.
void append_suspects(Ledger& ledger, const char* name, const at::Tensor& tensor,
                     std::vector<Operand>& operands);

// A number that an op was given. One that is not finite counts as written on purpose at `site`.
Operand number_operand(const char* name, double number, const Site& site);

}  // namespace anomaly::trace
