// Walks over the tensors in an op's arguments and results, without copying the common kinds.
#pragma once

#include "trace/plain.h"

namespace anomaly::trace {

constexpr size_t kAllLanes = SIZE_MAX;

// Visits the value, or a list's items. Of a list with one item for each lane, only `lane`'s.
template <typename Visit>
void for_each_item(const c10::IValue& value, size_t lane, size_t lanes, Visit&& visit) {
  if (!value.isList()) return visit(value);
  c10::ArrayRef<c10::IValue> items = value.toListRef();
  if (lane != kAllLanes && items.size() == lanes) return visit(items[lane]);
  for (const c10::IValue& item : items) {
    if (!item.isList()) {
      visit(item);
      continue;
    }
    for (const c10::IValue& inner : item.toListRef()) visit(inner);
  }
}

template <typename Visit>
void for_each_tensor(const c10::IValue& value, size_t lane, size_t lanes, Visit&& visit) {
  for_each_item(value, lane, lanes, [&](const c10::IValue& item) {
    if (item.isTensor() && item.toTensor().defined()) visit(item.toTensor());
  });
}

template <typename Visit>
void for_each_tensor(const c10::IValue& value, Visit&& visit) {
  for_each_tensor(value, kAllLanes, 0, visit);
}

// The plain tensors of `tensor`, of any dtype, and of its forward-mode gradient.
template <typename Visit>
void for_each_plain(const at::Tensor& tensor, Visit&& visit) {
  if (!tensor.defined()) return;
  const at::Tensor* tangent = compat::tangent_of(tensor);
  if (!tangent && is_plain(tensor)) return visit(tensor);
  Tensors plains;
  append_plain(tensor, plains);
  if (tangent) append_plain(*tangent, plains);
  for (const at::Tensor& plain : plains) visit(plain);
}

template <typename Visit>
void for_each_scannable(const at::Tensor& tensor, Visit&& visit) {
  for_each_plain(tensor, [&](const at::Tensor& plain) {
    if (is_scannable(plain)) visit(plain);
  });
}

}  // namespace anomaly::trace
