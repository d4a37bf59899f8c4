// The kernel through the real NVRTC, as on a user's machine.

#include "scan/nvrtc.h"

#include <cstdio>
#include <vector>

#include "scan/bits.h"
#include "toolkit.h"

namespace anomaly::scan {
namespace {

KernelImage compile_for(int arch) {
  return compile_kernel(setting("NVRTC"), kernel_source(), arch);
}

// The numbers that the assembler's report puts before `unit`, one for each kernel.
std::vector<int> reported(const std::string& log, const std::string& unit) {
  std::vector<int> numbers;
  for (size_t end = 0; (end = log.find(" " + unit, end + 1)) != std::string::npos;) {
    numbers.push_back(std::stoi(log.substr(log.rfind(' ', end - 1))));
  }
  EXPECT(numbers.size() == 2, unit, " in\n", log);
  return numbers;
}

TEST(every_architecture_compiles_without_spills) {
  for (const int arch : {75, 80, 86, 89, 90, 100, 120}) {
    const KernelImage image = compile_for(arch);
    EXPECT(!image.is_ptx && image.code.starts_with("\177ELF"), "sm_", arch);
    EXPECT(!check::contains(image.log, "warning"), image.log);
    for (const char* waste : {"bytes spill stores", "bytes spill loads", "bytes stack frame"}) {
      EXPECT(reported(image.log, waste) == std::vector<int>(2, 0), image.log);
    }
    // With more, fewer than 1024 threads fit a multiprocessor, and too few loads are in flight.
    const std::vector<int> registers = reported(image.log, "registers");
    EXPECT(registers[0] <= 64 && registers[1] <= 64, image.log);
    std::printf("       sm_%d: %d and %d registers\n", arch, registers[0], registers[1]);
  }
}

TEST(a_newer_device_gets_ptx_that_takes_the_host_s_batches) {
  const KernelImage image = compile_for(990);
  EXPECT(image.is_ptx);
  EXPECT(check::contains(image.code, check::text("small_param_0[", sizeof(SmallBatch), "]")));
  EXPECT(check::contains(image.code, check::text("large_param_0[", sizeof(LargeBatch), "]")));
  EXPECT(check::contains(image.code, "ld.global.nc.v4."), "no 16-byte loads");
}

TEST(failures_give_their_reasons) {
  EXPECT(check::contains(check::error_of([] { compile_for(20); }), "no longer supports sm_20"));
  EXPECT(check::contains(check::error_of([] { compile_kernel("libabsent.so", {}, 90); }),
                         "libabsent.so"));
  const auto compile_nonsense = [] { compile_kernel(setting("NVRTC"), {"int x = oops;", ""}, 90); };
  EXPECT(check::contains(check::error_of(compile_nonsense), "\"oops\" is undefined"));
}

}  // namespace
}  // namespace anomaly::scan
