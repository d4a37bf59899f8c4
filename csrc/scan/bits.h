// The bit logic that the CPU scan and the CUDA kernel share. It includes nothing, for NVRTC's sake.
#pragma once

namespace anomaly::scan {

enum class Format : unsigned char {
  Float16,
  BFloat16,
  Float32,
  Float64,
  Float8E4M3FN,
  Float8E5M2,
  Float8E4M3FNUZ,
  Float8E5M2FNUZ,
  Float8E8M0FNU,
};

// The result of a scan, and the layout of a ledger slot on a device. All zero bits mean "clean".
struct Tally {
  unsigned long long nan;
  unsigned long long positive_inf;
  unsigned long long negative_inf;
  double largest;  // the largest finite magnitude
};

}  // namespace anomaly::scan
