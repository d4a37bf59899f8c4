// Slots on a mock CUDA device: the self-check, the streams, and the ways back to torch's own ops.

#include "device/slots.h"

#include <ATen/ops/full.h>
#include <c10/core/StreamGuard.h>

#include <cmath>

#include "mock_torch.h"
#include "samples.h"
#include "toolkit.h"

namespace anomaly::device {
namespace {

const c10::Device kDevice(c10::kCUDA, 1);

mock::Driver& driver = mock::driver();
std::vector<std::string> warnings;

Slots slots_with(const std::function<void(Config&)>& change = [](Config&) {}) {
  const scan::KernelSource source = kernel_names_only();
  Config config;
  config.nvrtc_path = setting("NVRTC");
  config.torch_cuda_path = "";  // to dlopen, this program
  config.kernel_source = source.kernel;
  config.bits_source = source.bits;
  config.warn = [](const std::string& text) { warnings.push_back(text); };
  config.is_capturing = [] {
    const c10::impl::VirtualGuardImpl cuda(c10::kCUDA);
    return mock::driver_stream(cuda.getStream(cuda.getDevice())).capturing;
  };
  change(config);
  configure([config] { return config; });
  return Slots(kDevice);
}

at::Tensor three_of(double value) {
  return at::full({3}, value, at::kFloat).to(kDevice);
}

void expect_read(Slots& slots, const std::vector<scan::Tally>& wanted) {
  const std::vector<Reading> readings = slots.read();
  EXPECT(readings.size() == wanted.size() && slots.size() == 0, readings.size());
  for (size_t i = 0; i < wanted.size(); ++i) EXPECT_TALLY(readings[i].tally, wanted[i], i);
}

void expect_one_warning(const char* part) {
  EXPECT(warnings.size() == 1, warnings.size());
  EXPECT(check::contains(warnings[0], part), warnings[0]);
}

void expect_aten(Slots& slots) {
  for (int round = 0; round < 2; ++round) {
    slots.scan({three_of(NAN), three_of(-HUGE_VAL), three_of(-2)}, /*measure=*/true);
    expect_read(slots, {{1, 0, 0, 0}, {0, 0, 1, 0}, {0, 0, 0, 2}});
  }
  EXPECT(slots.method() == std::string("aten"));
}

TEST(the_kernel_passes_its_self_check_and_counts) {
  Slots slots = slots_with();
  EXPECT(slots.method() == std::string("cuda") && warnings.empty(), warnings.at(0));
  EXPECT(driver.calls["cuLaunchKernel"] == 2 && slots.size() == 0 && host_reads() == 0);

  const at::Tensor bad = three_of(NAN), good = three_of(-2);
  slots.scan({bad, good}, /*measure=*/false);
  EXPECT(bad.use_count() == 1 && bad.storage().use_count() == 1);
  expect_read(slots, {{3, 0, 0, 0}, {0, 0, 0, 2}});
  expect_read(slots, {});
  EXPECT(host_reads() == 1);
}

TEST(one_wait_covers_every_stream) {
  Slots slots = slots_with();
  slots.method();
  const at::Tensor values[] = {three_of(NAN), three_of(HUGE_VAL), three_of(5)};
  for (const at::Tensor& tensor : values) {
    const c10::StreamGuard on_stream(mock::new_torch_stream(kDevice.index()));
    slots.scan(tensor, /*measure=*/false);
    EXPECT(driver.streams.back().work.size() == 1 && driver.streams.back().done == 0);
  }
  const int waits = driver.calls["cuStreamSynchronize"];
  expect_read(slots, {{3, 0, 0, 0}, {0, 3, 0, 0}, {0, 0, 0, 5}});
  EXPECT(driver.calls["cuStreamSynchronize"] == waits + 1);
}

TEST(a_capture_is_seen_on_either_path) {
  for (const bool force_aten : {false, true}) {
    Slots slots = slots_with([&](Config& config) { config.force_aten = force_aten; });
    const c10::Stream side = mock::new_torch_stream(kDevice.index());
    bool& capturing = mock::driver_stream(side).capturing;
    const at::Tensor tensor = three_of(1);
    {
      const c10::StreamGuard on_side(side);
      capturing = true;
      EXPECT(slots.capturing());
      slots.method();
      capturing = false;
      EXPECT(!slots.capturing());
      slots.scan(tensor, /*measure=*/false);
    }
    capturing = true;
    EXPECT(slots.capturing(), "a read would wait for the captured stream");
    capturing = false;
    expect_read(slots, {{0, 0, 0, 1}});
  }
  EXPECT(!driver.capture_disturbed && warnings.empty());
}

TEST(a_wrong_kernel_is_caught) {
  driver.drops_launches = true;
  Slots slots = slots_with(), others(kDevice);
  expect_aten(slots);
  expect_aten(others);
  expect_one_warning("disagrees with torch");
}

TEST(a_failed_compile_falls_back) {
  Slots slots = slots_with([](Config& config) { config.kernel_source = "oops"; });
  expect_aten(slots);
  expect_one_warning("NVRTC could not compile");
}

TEST(a_failed_driver_falls_back) {
  for (const char* name : {"cuInit", "cuMemcpyDtoHAsync_v2"}) {
    warnings.clear();
    driver.failing = name;
    Slots slots = slots_with();
    expect_aten(slots);
    expect_one_warning(name);
  }
}

TEST(without_nvrtc_the_driver_is_left_alone) {
  Slots slots = slots_with([](Config& config) { config.nvrtc_path = ""; });
  expect_aten(slots);
  EXPECT(driver.calls.empty() && warnings.empty());
}

TEST(a_launch_that_fails_later_loses_nothing) {
  Slots slots = slots_with();
  const at::Tensor first = three_of(NAN), second = three_of(HUGE_VAL);
  slots.scan(first, /*measure=*/true);
  driver.failing = "cuLaunchKernel";
  slots.scan(second, /*measure=*/true);
  expect_read(slots, {{3, 0, 0, 0}, {0, 1, 0, 0}});
  expect_one_warning("cuLaunchKernel");
}

TEST(a_device_that_lacks_an_op_is_reported_and_uses_no_slot) {
  mock::failing_op = "aten::aminmax";
  Slots slots = slots_with([](Config& config) { config.force_aten = true; });
  const std::string error = check::error_of([&] { slots.scan(three_of(1), /*measure=*/false); });
  EXPECT(check::contains(error, "mock failure") && slots.size() == 0, error);
  expect_one_warning("may miss NaN and Inf");
}

TEST(too_many_tensors_are_refused) {
  Slots slots = slots_with();
  const std::vector tensors(slots.room() + 1, three_of(1));
  EXPECT(check::contains(check::error_of([&] { slots.scan(tensors, false); }), "no room"));
  EXPECT(slots.size() == 0);
}

}  // namespace
}  // namespace anomaly::device
