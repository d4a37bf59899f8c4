#include "device/aten_slots.h"

#include <ATen/ops/amax.h>
#include <ATen/ops/aminmax.h>
#include <ATen/ops/empty.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/SmallVector.h>

#include <algorithm>
#include <cmath>
#include <iterator>

#include "device/self_check.h"
#include "device/unseen.h"
#include "device/views.h"
#include "scan/layout.h"

namespace anomaly::device {
namespace {

// A slot is a row of cells. Each holds one reduction in the tensor's own dtype, which saves a
// conversion kernel, and needs no float64 from a device that has none.
enum Cell { kMaxOrNan, kMin, kMax, kFiniteMin, kFiniteMax, kCells };
constexpr int64_t kCellBytes = 8;
constexpr int64_t kSlotBytes = kCells * kCellBytes;

// A bare tensor over another's memory: no history, lazy negation or subclass comes along.
at::Tensor alias_of(const at::Tensor& base, at::ScalarType dtype, int64_t byte_offset,
                    c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  const c10::DispatchKeySet keys(c10::computeDispatchKey(dtype, at::kStrided, base.device()));
  at::Tensor alias = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(base.storage()), keys,
                                                              c10::scalarTypeToTypeMeta(dtype));
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides,
                                                     byte_offset / alias.element_size());
  return alias;
}

// The tensor's values, as real numbers of a dtype that torch can reduce.
at::Tensor reducible_values(const at::Tensor& tensor) {
  const scan::Layout layout(view_of(tensor));
  const auto outermost_first = [&layout](const int64_t* values) {
    return c10::SmallVector<int64_t, 5>(std::make_reverse_iterator(values + layout.dims),
                                        std::make_reverse_iterator(values));
  };
  const at::Tensor values =
      alias_of(tensor, c10::toRealValueType(tensor.scalar_type()),
               tensor.storage_offset() * tensor.element_size(), outermost_first(layout.sizes),
               outermost_first(layout.strides));
  return values.element_size() == 1 ? values.to(at::kBFloat16) : values;  // it holds any float8
}

Reading reading_of(const char* slot, scan::Format format, bool measured) {
  const auto cell = [&](Cell which) { return scan::decode(slot + which * kCellBytes, format); };
  const double largest = std::max(std::abs(cell(measured ? kFiniteMin : kMin)),
                                  std::abs(cell(measured ? kFiniteMax : kMax)));
  return {{std::isnan(cell(kMaxOrNan)), cell(kMax) == HUGE_VAL, cell(kMin) == -HUGE_VAL, largest},
          /*counted=*/false};
}

}  // namespace

AtenSlots::AtenSlots(c10::Device device, size_t capacity) {
  const Unseen unseen;
  bytes_ = at::empty({int64_t(capacity) * kSlotBytes}, at::device(device).dtype(at::kByte));
  // Work queued on this stream may still use the recycled memory, and other streams will write it.
  bytes_.narrow(0, 0, 1).cpu();
  filled_.reserve(capacity);
}

void AtenSlots::check() {
  const auto emptied = c10::make_scope_exit([this] { filled_.clear(); });
  self_check(bytes_.device(), {at::kFloat, at::kHalf}, [this](c10::ArrayRef<at::Tensor> tensors) {
    std::vector<Reading> readings;
    scan(tensors, /*measure=*/true);
    read(readings);
    return readings;
  });
}

void AtenSlots::scan(c10::ArrayRef<at::Tensor> tensors, bool measure) {
  const Unseen unseen;
  const size_t before = size();
  try {
    for (const at::Tensor& tensor : tensors) filled_.push_back(fill(size(), tensor, measure));
  } catch (...) {
    filled_.resize(before);
    throw;
  }
}

AtenSlots::Filled AtenSlots::fill(size_t slot, const at::Tensor& tensor, bool measure) {
  const at::Tensor values = reducible_values(tensor);
  const auto cell = [&](Cell which) {
    return alias_of(bytes_, values.scalar_type(), slot * kSlotBytes + which * kCellBytes, {}, {});
  };
  const auto store_range = [&](const at::Tensor& source, Cell min, Cell max) {
    at::Tensor low = cell(min), high = cell(max);
    at::aminmax_out(low, high, source);
  };

  at::Tensor max_or_nan = cell(kMaxOrNan);
  at::amax_out(max_or_nan, values);
  // One NaN makes every reduction NaN, so an Inf beside it shows only once the NaN is gone.
  at::Tensor cleaned = values.nan_to_num(0, HUGE_VAL, -HUGE_VAL);
  store_range(cleaned, kMin, kMax);
  if (measure) store_range(cleaned.nan_to_num_(0, 0, 0), kFiniteMin, kFiniteMax);
  return {*format_of(values.scalar_type()), measure};
}

void AtenSlots::read(std::vector<Reading>& readings) {
  const Unseen unseen;
  const at::Tensor host = bytes_.narrow(0, 0, size() * kSlotBytes).cpu();
  const char* slot = static_cast<const char*>(host.const_data_ptr());
  for (const Filled& filled : filled_) {
    readings.push_back(reading_of(slot, filled.format, filled.measured));
    slot += kSlotBytes;
  }
  filled_.clear();
}

}  // namespace anomaly::device
