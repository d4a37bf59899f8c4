// Tries a scan on tensors with planted values, before it is trusted with the user's.
#pragma once

#include "device/slots.h"

namespace anomaly::device {

using ScanAndRead = std::function<std::vector<Reading>(c10::ArrayRef<at::Tensor>)>;

// Throws unless every reading is what plain torch finds on the CPU. It draws no random numbers.
void self_check(c10::Device device, c10::ArrayRef<at::ScalarType> dtypes,
                const ScanAndRead& scan_and_read);

}  // namespace anomaly::device
