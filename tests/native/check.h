// A small test runner. Each test runs in a process of its own, so none sees another's state.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace check {

bool add_test(const char* name, void (*body)());

[[noreturn]] void fail(const char* file, int line, const std::string& message);

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  ((out << parts), ...);
  return out.str();
}

inline bool contains(const std::string& whole, const std::string& part) {
  return whole.find(part) != std::string::npos;
}

// What `body` throws, or "" if it returns.
template <class Body>
std::string error_of(const Body& body) {
  try {
    body();
  } catch (const std::exception& error) {
    return error.what();
  }
  return "";
}

}  // namespace check

#define TEST(name)                                               \
  static void name();                                            \
  static const bool name##_added = check::add_test(#name, name); \
  static void name()

// Anything after the condition is printed if it fails.
#define EXPECT(condition, ...)                   \
  ((condition) ? void()                          \
               : check::fail(__FILE__, __LINE__, \
                             check::text(#condition __VA_OPT__(, ": ", ) __VA_ARGS__)))
