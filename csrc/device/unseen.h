// Sends this thread's ops straight to the backend for a scope, whatever the user has switched on:
// autograd, autocast, functorch, functionalization, the tracer or a TorchDispatchMode.
#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>

namespace anomaly::device {

class Unseen {
  c10::impl::ForceDispatchKeyGuard keys_{c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
                                         c10::default_excluded_set |
                                             c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                             c10::python_ks};
};

}  // namespace anomaly::device
