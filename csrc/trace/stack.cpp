#include "trace/stack.h"

#include <c10/util/flat_hash_map.h>

#include <atomic>
#include <deque>
#include <string>
#include <string_view>

#include "trace/mutex.h"
#include "trace/site.h"

namespace anomaly::trace {
namespace {

// Code made by `eval`, or a module made in `forward`, gives a new stack each time. Past this size
// the table starts again, and the nodes keep the stacks that they use.
constexpr size_t kMaxInternedFrames = 1 << 20;
constexpr size_t kMaxInternedStacks = 1 << 15;
constexpr size_t kMaxModulesSearched = 256;

struct StackTable {
  ska::flat_hash_map<uint64_t, StackPtr> by_hash;
  size_t frames = 0;
  size_t sweep_at = 256;
};
using Stacks = Shared<StackTable>;

// References that wait for a thread with the GIL.
struct DeadFrames {
  std::vector<Frame> frames;
  DeadFrames* next;
};
std::atomic<DeadFrames*> dead_frames{nullptr};

PyCodeObject* module_call_code = nullptr;

// Without the GIL this can be stale, but not for an object that this thread is running a method of.
PyObject* referent(PyObject* weak) {
  return reinterpret_cast<PyWeakReference*>(weak)->wr_object;
}

uint64_t hash_of_live_stack() {
  uint64_t hash = 0;
  auto mix = [&](uintptr_t word) {
    hash = (hash ^ word) * 0x9E3779B97F4A7C15;
    hash ^= hash >> 32;
  };
  for_each_frame([&](const LiveFrame& frame) {
    mix(frame.position());
    if (frame.code() == module_call_code) mix(reinterpret_cast<uintptr_t>(frame.self()));
  });
  return hash;
}

// The hash holds addresses. Those of code cannot be reused while we hold it; a module's can.
bool owners_live(const Stack& stack) {
  if (!stack.outermost_module && !stack.scaler) return true;
  for (const Frame& frame : stack.frames) {
    if (frame.owner && referent(frame.owner) == Py_None) return false;
  }
  return true;
}

bool same_scaler(const Stack& stack) {
  bool same = true;
  size_t depth = 0;
  for_each_frame([&](const LiveFrame& frame) {
    if (stack.frames[depth++].owner == stack.scaler) same = frame.self() == referent(stack.scaler);
  });
  return same;
}

// By name, so that the sharded scaler and other libraries' count too.
bool is_scale_method(PyCodeObject* code) {
  constexpr std::string_view suffix = "GradScaler.scale";
  if (code->co_argcount == 0 || !PyUnicode_IS_ASCII(code->co_qualname)) return false;
  std::string_view name = PyUnicode_AsUTF8(code->co_qualname);
  return name.size() >= suffix.size() && name.substr(name.size() - suffix.size()) == suffix;
}

// Breadth first, through the `_modules` dictionaries alone, so that no Python code runs.
const char* name_within(PyObject* parent, PyObject* child) {
  std::deque<std::pair<PyObject*, std::string>> open{{parent, ""}};
  for (size_t visited = 0; !open.empty() && visited < kMaxModulesSearched;
       open.pop_front(), ++visited) {
    const auto& [module, prefix] = open.front();
    PyObject* attributes = PyObject_GenericGetDict(module, nullptr);
    PyObject* children = attributes ? PyDict_GetItemString(attributes, "_modules") : nullptr;
    Py_XDECREF(attributes);
    PyErr_Clear();
    PyObject *key, *each;
    for (Py_ssize_t at = 0;
         children && PyDict_Check(children) && PyDict_Next(children, &at, &key, &each);) {
      const char* name = PyUnicode_Check(key) ? PyUnicode_AsUTF8(key) : nullptr;
      if (name && each == child) return intern(prefix + name);
      if (name) open.emplace_back(each, prefix + name + ".");
    }
  }
  return nullptr;
}

void name_modules(Stack& stack) {
  Frame* callee = nullptr;
  for (Frame& frame : stack.frames) {
    if (frame.code != module_call_code || !frame.owner) continue;
    if (callee) callee->name = name_within(referent(frame.owner), referent(callee->owner));
    callee = &frame;
  }
}

StackPtr copy_live_stack() {
  auto stack = std::make_shared<Stack>();
  for_each_frame([&](const LiveFrame& live) {
    Frame frame{live.code(), live.offset(), nullptr};
    Py_INCREF(frame.code);
    bool is_module = frame.code == module_call_code;
    if ((is_module || is_scale_method(frame.code)) && live.self()) {
      frame.owner = PyWeakref_NewRef(live.self(), nullptr);
      if (!frame.owner) PyErr_Clear();
      (is_module ? stack->outermost_module : stack->scaler) = frame.owner;
    }
    stack->frames.push_back(frame);
  });
  stack->frames.shrink_to_fit();
  name_modules(*stack);
  return stack;
}

// A stack whose module has died, or whose code only we hold, cannot be met again.
bool can_recur(const Stack& stack) {
  for (const Frame& frame : stack.frames) {
    if (Py_REFCNT(frame.code) == 1) return false;
  }
  return owners_live(stack);
}

void sweep(StackTable& table) {
  table.frames = 0;
  for (auto entry = table.by_hash.begin(); entry != table.by_hash.end();) {
    if (can_recur(*entry->second)) {
      table.frames += entry->second->frames.size();
      ++entry;
    } else {
      entry = table.by_hash.erase(entry);
    }
  }
  table.sweep_at = 2 * table.by_hash.size() + 256;
}

StackPtr intern_live_stack(uint64_t hash) {
  Gil gil;
  release_dead_stacks();
  StackPtr stack = copy_live_stack();
  auto table = Stacks::lock();
  if (table->by_hash.size() >= table->sweep_at) sweep(*table);
  if (table->frames > kMaxInternedFrames || table->by_hash.size() > kMaxInternedStacks) *table = {};
  StackPtr& entry = table->by_hash[hash];
  if (!entry) table->frames += stack->frames.size();
  return entry = stack;
}

}  // namespace

Stack::~Stack() {
  auto* dead = new DeadFrames{std::move(frames), dead_frames.load()};
  while (!dead_frames.compare_exchange_weak(dead->next, dead)) {
  }
}

StackPtr capture_stack() {
  uint64_t hash = hash_of_live_stack();
  {
    auto table = Stacks::lock();
    auto found = table->by_hash.find(hash);
    if (found != table->by_hash.end()) {
      const Stack& stack = *found->second;
      if (owners_live(stack) && (!stack.scaler || same_scaler(stack))) return found->second;
    }
  }
  return intern_live_stack(hash);
}

int module_depth() {
  int depth = 0;
  for_each_frame([&](const LiveFrame& frame) { depth += frame.code() == module_call_code; });
  return depth;
}

void set_module_call_code(PyObject* code) {
  Py_INCREF(code);
  module_call_code = reinterpret_cast<PyCodeObject*>(code);
}

bool is_module_call(PyFrameObject* frame) {
  PyCodeObject* code = PyFrame_GetCode(frame);
  Py_DECREF(code);
  return code == module_call_code;
}

PyObject* calling_module() {
  PyObject* module = nullptr;
  for_each_frame([&](const LiveFrame& frame) {
    if (!module && frame.code() == module_call_code) module = frame.self();
  });
  return module;
}

std::vector<PyObject*> outermost_modules() {
  std::vector<PyObject*> modules;
  auto table = Stacks::lock();
  for (const auto& [hash, stack] : table->by_hash) {
    if (stack->outermost_module) modules.push_back(stack->outermost_module);
  }
  return modules;
}

void release_dead_stacks() {
  for (DeadFrames* dead = dead_frames.exchange(nullptr); dead;) {
    for (const Frame& frame : dead->frames) {
      Py_DECREF(frame.code);
      Py_XDECREF(frame.owner);
    }
    delete std::exchange(dead, dead->next);
  }
}

size_t interned_stacks() {
  return Stacks::lock()->by_hash.size();
}

}  // namespace anomaly::trace
