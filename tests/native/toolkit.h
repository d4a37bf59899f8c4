// NVRTC and the kernel's source, from where the Makefile says they are.
#pragma once

#include <cstdlib>
#include <fstream>

#include "check.h"
#include "scan/nvrtc.h"

inline std::string setting(const char* name) {
  const char* const value = std::getenv(name);
  EXPECT(value && *value, name, " is not set");
  return value;
}

inline anomaly::scan::KernelSource kernel_source() {
  const auto read = [](const char* name) {
    std::ifstream file(setting("CSRC") + "/scan/" + name);
    EXPECT(file.is_open(), name);
    return check::text(file.rdbuf());
  };
  return {read("kernel.cu"), read("bits.h")};
}

// The mock driver runs the real kernel whatever it is given, and this compiles at once.
inline anomaly::scan::KernelSource kernel_names_only() {
  return {R"(extern "C" __global__ void anomaly_scan_small() {}
             extern "C" __global__ void anomaly_scan_large() {})",
          ""};
}
