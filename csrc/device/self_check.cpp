#include "device/self_check.h"

#include <ATen/ops/linspace.h>

#include <cmath>
#include <stdexcept>

#include "device/unseen.h"

namespace anomaly::device {
namespace {

at::Tensor planted_values(at::ScalarType dtype) {
  constexpr int64_t kRows = 130, kColumns = 128;  // more than one block's worth, in any dtype
  const at::Tensor values = at::linspace(-3, 2, kRows * kColumns, at::kFloat);
  values.slice(0, 1, std::nullopt, 97).fill_(std::nan(""));
  values.slice(0, 2, std::nullopt, 389).fill_(HUGE_VAL);
  values.slice(0, 3, std::nullopt, 1021).fill_(-HUGE_VAL);
  return values.view({kRows, kColumns}).to(dtype);
}

// One for each of the kernel's ways through memory, and a clean one.
std::vector<at::Tensor> telling_views(const at::Tensor& matrix) {
  return {matrix.flatten().slice(0, 1, -2), matrix.slice(1, 0, 32), matrix.slice(1, 1, 100, 3),
          matrix.slice(0, 0, 1).slice(1, 4, 90)};
}

scan::Tally tally_by_torch(const at::Tensor& tensor) {
  const at::Tensor values = tensor.to(at::kDouble);
  const auto count = [](const at::Tensor& mask) { return uint64_t(mask.sum().item().toLong()); };
  return {count(values.isnan()), count(values.isposinf()), count(values.isneginf()),
          values.nan_to_num(0, 0, 0).abs().max().item().toDouble()};
}

bool agrees(const Reading& reading, const scan::Tally& wanted) {
  const auto as_read = [&](uint64_t count) { return reading.counted ? count : count > 0; };
  const scan::Tally& got = reading.tally;
  return got.nan == as_read(wanted.nan) && got.positive_inf == as_read(wanted.positive_inf) &&
         got.negative_inf == as_read(wanted.negative_inf) && got.largest == wanted.largest;
}

void expect_tallies(const std::vector<Reading>& readings, c10::ArrayRef<at::Tensor> on_host) {
  for (size_t i = 0; i < on_host.size(); ++i) {
    if (!agrees(readings.at(i), tally_by_torch(on_host[i]))) {
      throw std::runtime_error(c10::str("it disagrees with torch on a ", on_host[i].scalar_type(),
                                        " tensor with strides ", on_host[i].strides()));
    }
  }
}

}  // namespace

void self_check(c10::Device device, c10::ArrayRef<at::ScalarType> dtypes,
                const ScanAndRead& scan_and_read) {
  const Unseen unseen;
  std::vector<at::Tensor> on_host, on_device;
  for (const at::ScalarType dtype : dtypes) {
    const at::Tensor planted = planted_values(dtype);
    for (const at::Tensor& view : telling_views(planted)) on_host.push_back(view);
    // A blocking copy would be an error under torch.cuda.set_sync_debug_mode().
    const at::Tensor copy = planted.to(device, dtype, /*non_blocking=*/true);
    for (const at::Tensor& view : telling_views(copy)) on_device.push_back(view);
  }
  // A large batch and a small one are different kernels, and the second must find empty slots.
  expect_tallies(scan_and_read(on_device), on_host);
  expect_tallies(scan_and_read(on_device.front()), on_host.front());
}

}  // namespace anomaly::device
