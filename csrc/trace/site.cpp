#include "trace/site.h"

#include <string>
#include <unordered_set>

#include "trace/mutex.h"

namespace anomaly::trace {
namespace {
using Names = Shared<std::unordered_set<std::string>>;
}

const char* intern(std::string_view text) {
  return Names::lock()->emplace(text).first->c_str();
}

}  // namespace anomaly::trace
