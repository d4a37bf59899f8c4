#include "trace/thread.h"

#include "trace/pass.h"

namespace anomaly::trace {

bool Thread::is_ignoring() const {
  if (ignoring || running.empty()) return ignoring;
  const Running& node = running.back();
  return (node.own && node.own->ignored) || (node.pass && node.pass->ignored);
}

Thread* this_thread() {
  static thread_local Thread* thread = nullptr;
  static thread_local bool exiting = false;
  struct Owner {
    ~Owner() {
      exiting = true;
      delete std::exchange(thread, nullptr);
    }
  };
  if (!thread && !exiting) {
    static thread_local Owner owner;
    thread = new Thread();
  }
  return thread;
}

}  // namespace anomaly::trace
