// A fault of ours must not end the user's run, nor pass in silence. It is kept for Python to tell.
#pragma once

#include <atomic>
#include <exception>

#include "trace/site.h"

namespace anomaly::trace {

inline std::atomic<const char*> untold_failure{nullptr};

template <typename Work>
void guarded(Work work) noexcept {
  try {
    work();
  } catch (const std::exception& error) {
    std::string_view text = error.what();
    if (!untold_failure) untold_failure = intern(text.substr(0, text.find('\n')));
  }
}

}  // namespace anomaly::trace
