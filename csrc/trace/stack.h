// Python stacks, interned: capturing one that was seen before is a walk and a look-up, with no GIL,
// no allocation and no text. A stack keeps its code objects alive, and nothing else.
#pragma once

#include "trace/interpreter.h"

#include <memory>
#include <vector>

namespace anomaly::trace {

struct Frame {
  PyCodeObject* code;
  int offset;       // in bytes, as frame.f_lasti
  PyObject* owner;  // a weak reference to the module that is being called or the scaler; or null
  const char* name = nullptr;  // of that module within the one that called it, in case they die
};

// May be destroyed on any thread, without the GIL.
struct Stack {
  ~Stack();

  std::vector<Frame> frames;  // innermost first
  PyObject* outermost_module = nullptr;
  PyObject* scaler = nullptr;  // set inside GradScaler.scale
};

using StackPtr = std::shared_ptr<const Stack>;

StackPtr capture_stack();

// How many module calls this thread is inside.
int module_depth();

// These need the GIL.
void set_module_call_code(PyObject* code);
bool is_module_call(PyFrameObject* frame);
PyObject* calling_module();                  // borrowed: the innermost, or null
std::vector<PyObject*> outermost_modules();  // borrowed weak references, with repeats
void release_dead_stacks();

size_t interned_stacks();

}  // namespace anomaly::trace
