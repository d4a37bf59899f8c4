// Looks inside tensors, which is slow, and is done only for an origin.
#pragma once

#include "trace/memory.h"

namespace anomaly::trace {

using Index = std::vector<int64_t>;

// These take plain CPU tensors.
std::optional<Index> first_of_kind(const at::Tensor& tensor, Kinds kinds);
std::optional<Index> last_of_kind(const at::Tensor& tensor, Kinds kinds);

// The element that broadcasts to `index` of a tensor of `sizes`, if there is one.
std::optional<double> element_at(const at::Tensor& tensor, at::IntArrayRef sizes,
                                 const Index& index);

// The first NaN of `output` at which none of `inputs` is NaN.
std::optional<Index> first_new_nan(const at::Tensor& output, at::ArrayRef<at::Tensor> inputs);

// Fills in the origin's index and its operands' values, from the tensors that are still there.
void examine(Origin& origin, const Memory& memory);

}  // namespace anomaly::trace
