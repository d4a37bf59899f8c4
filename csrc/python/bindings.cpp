// The module that anomaly/_native/_C.pyi describes. Whatever may wait for a device lets the GIL go.

#include "python/exporter.h"
#include "python/host.h"
#include "python/watch.h"
#include "scan/cpu.h"
#include "trace/failure.h"
#include "trace/inspections.h"
#include "trace/observer.h"
#include "trace/reading.h"
#include "trace/spans.h"
#include "trace/tally.h"
#include "trace/tripwire.h"

namespace anomaly::python {
namespace {

using namespace trace;

// Runs `work` on the open ledger, without the GIL. If it fails, the result is empty.
template <typename Work>
auto with_ledger(Work work) {
  decltype(work(std::declval<Ledger&>())) result{};
  py::gil_scoped_release released;
  guarded([&] { result = work(*OpenLedger()); });
  return result;
}

class BackwardPass {
 public:
  BackwardPass(py::handle roots, py::handle gradients, bool accumulates)
      : pass_(std::make_shared<Pass>(accumulates)) {
    if (!mode.scanning) return;
    guarded([&] { pass_->begin(*OpenLedger(), tensors_in(roots), tensors_in(gradients)); });
  }

  void enter() { scope_.emplace(compat::pass_key(), pass_); }
  void exit(const py::args&) { scope_.reset(); }

  py::list finish(py::handle results) {
    std::vector<at::Tensor> tensors = tensors_in(results);
    return Exporter().findings(with_ledger([&](Ledger& ledger) {
      Findings findings = pass_->finish(ledger, tensors);
      forget_inspections();
      return findings;
    }));
  }

  py::object failed() const { return Exporter().site(pass_->failed); }
  bool scaled() const { return pass_->scale_call != nullptr; }

 private:
  std::shared_ptr<Pass> pass_;
  std::optional<c10::DebugInfoGuard> scope_;
};

class OptimizerStep {
 public:
  OptimizerStep(py::handle parameters, py::handle state, bool as_a_whole) {
    std::vector<std::vector<at::Tensor>> state_tensors;
    for (py::handle of_one : state) state_tensors.push_back(tensors_in(of_one));
    guarded([&] { step_.emplace(tensors_in(parameters), state_tensors); });
    muted_ = as_a_whole && mute_optimizer_step();
  }

  py::list finish(const std::string& name, py::handle parameters) {
    if (muted_) unmute();
    std::vector<at::Tensor> tensors = tensors_in(parameters);
    return Exporter().findings(with_ledger([&](Ledger&) {
      return step_ ? step_->finish(intern(name), tensors, !muted_) : Findings();
    }));
  }

 private:
  std::optional<Step> step_;
  bool muted_;
};

class CompiledRegion {
 public:
  explicit CompiledRegion(py::handle inputs) : muted_(mute()) {
    if (muted_ && mode.scanning) guarded([&] { region_.emplace(tensors_in(inputs)); });
  }

  void finish(py::handle results, py::handle mutated) {
    if (muted_) unmute();
    if (!region_) return;
    guarded([&] {
      region_->finish(tensors_in(results), tensors_in(mutated));
      report_accident();
    });
  }

 private:
  bool muted_;
  std::optional<Region> region_;
};

void switch_on(bool scanning, bool check_inf, bool any_accident, bool prompt) {
  if (!is_observer_installed()) reset_unchecked_counts();
  with_ledger([&](Ledger& ledger) {
    ledger.settle();  // under the options that its events were posted under
    if (!mode.scanning) ledger.memory.distrust_all();
    return true;
  });
  mode.scanning = scanning;
  mode.check_inf = check_inf;
  mode.any_accident = any_accident;
  mode.prompt = prompt;
  install_observer();
}

void switch_off() {
  remove_observer();
  mode.scanning = mode.any_accident = mode.prompt = false;
  with_ledger([](Ledger& ledger) {
    ledger.settle();
    ledger.memory.sweep();
    return true;
  });
  release_dead_stacks();
}

py::list values_in(py::handle items) {
  std::vector<at::Tensor> tensors = tensors_in(items);
  Values values = with_ledger([&](Ledger& ledger) {
    Values found;
    for (const at::Tensor& tensor : tensors) {
      // Off the CPU, a fresh look would mean one more wait.
      bool trusted = mode.scanning && (!tensor.is_cpu() || mode.defer_on_cpu);
      found.append(read_parts(ledger, tensor, trusted ? Trust::Memory : Trust::Nothing));
    }
    ledger.settle();
    return found;
  });
  return Exporter().values(values);
}

py::list inspections() {
  std::vector<Inspection> recent = with_ledger([](Ledger& ledger) {
    ledger.settle();
    return recent_inspections();
  });
  Exporter exporter;
  py::list converted;
  for (const Inspection& each : recent) {
    converted.append(py::make_tuple(exporter.stack(each.stack), exporter.values(each.values)));
  }
  return converted;
}

py::list take_accident() {
  ValuePtr accident = take_unheard_accident();
  return accident ? Exporter().findings({{"op", accident}}) : py::list();
}

std::vector<uintptr_t> take_spoiled() {
  std::vector<uintptr_t> addresses;
  for (const auto& storage : OpenLedger()->take_spoiled()) {
    addresses.push_back(reinterpret_cast<uintptr_t>(storage.get()));
  }
  return addresses;
}

py::list extents(const at::Tensor& tensor) {
  py::list found;
  for (const at::Tensor& plain : scannable_parts(tensor)) {
    Extent extent = extent_of(plain);
    found.append(
        py::make_tuple(reinterpret_cast<uintptr_t>(storage_of(plain)), extent.begin, extent.end));
  }
  return found;
}

py::object node_site(py::handle grad_fn) {
  compat::NodePtr node = node_in(grad_fn);
  const Record* record = node ? find_or_claim_record(*node) : nullptr;
  return record && record->stack ? Exporter().site(record->node_site(*node)) : py::none();
}

bool is_node_bad(py::handle grad_fn) {
  compat::NodePtr node = node_in(grad_fn);
  const Record* record = node ? find_record(*node) : nullptr;
  return record && with_ledger([&](Ledger& ledger) {
           ledger.settle();
           return record->gave_accident();
         });
}

py::list tally_each(py::handle items) {
  std::vector<at::Tensor> tensors = tensors_in(items);
  std::vector<scan::Tally> tallies = [&] {
    py::gil_scoped_release released;
    return tally(tensors);
  }();
  py::list rows;
  for (const scan::Tally& each : tallies) {
    rows.append(py::make_tuple(each.nan, each.positive_inf, each.negative_inf, each.largest));
  }
  return rows;
}

const char* scan_method(py::handle name) {
  c10::Device device(py::str(name).cast<std::string>());
  if (device.is_cpu() && !mode.defer_on_cpu) return scan::cpu_instruction_set();
  if (!device.is_cpu() && !device.has_index()) device.set_index(0);
  return OpenLedger()->scan_method(device);
}

py::dict sizes() {
  OpenLedger ledger;
  return py::dict(py::arg("storages") = ledger->memory.size(),
                  py::arg("events") = ledger->waiting_events(),
                  py::arg("frames") = interned_frames());
}

void bind_mode(py::module_& module) {
  module.def("connect",
             [](py::object module_call_code, py::object on_accident, py::object on_inference) {
               set_module_call_code(module_call_code.ptr());
               host.on_accident = on_accident.release().ptr();
               host.on_inference = on_inference.release().ptr();
             });
  module.def("defer_on_cpu", [](bool defer) { mode.defer_on_cpu = defer; });
  module.def("switch_on", switch_on);
  module.def("switch_off", switch_off);
  module.def("is_observing", is_observer_installed);
  module.def("set_ignoring", [](bool on) { return std::exchange(ignoring, on); });
  module.def("is_ignoring", [] { return ignoring; });
  module.def("take_failure", [] { return untold_failure.exchange(nullptr); });
}

void bind_spans(py::module_& module) {
  py::class_<BackwardPass>(module, "BackwardPass", py::module_local())
      .def(py::init<py::handle, py::handle, bool>())
      .def("__enter__", &BackwardPass::enter)
      .def("__exit__", &BackwardPass::exit)
      .def("finish", &BackwardPass::finish)
      .def("failed", &BackwardPass::failed)
      .def("scaled", &BackwardPass::scaled);
  py::class_<OptimizerStep>(module, "OptimizerStep", py::module_local())
      .def(py::init<py::handle, py::handle, bool>())
      .def("finish", &OptimizerStep::finish);
  py::class_<CompiledRegion>(module, "CompiledRegion", py::module_local())
      .def(py::init<py::handle>())
      .def("finish", &CompiledRegion::finish);
}

void bind_queries(py::module_& module) {
  module.def("settle", [] { with_ledger([](Ledger& ledger) { return ledger.settle(), true; }); });
  module.def("values_in", values_in);
  module.def("inspections", inspections);
  module.def("take_accident", take_accident);
  module.def("take_spoiled", take_spoiled);
  module.def("extents", extents);
  module.def("node_site", node_site);
  module.def("is_node_bad", is_node_bad);
  module.def("unchecked", unchecked_counts);
  module.def("sizes", sizes);
  module.def("stack", [] { return Exporter().stack(capture_stack()); });
  module.def("outermost_modules", [] {
    py::list references;
    for (PyObject* reference : outermost_modules()) references.append(py::handle(reference));
    return references;
  });
}

}  // namespace
}  // namespace anomaly::python

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  using namespace anomaly::python;
  connect_host();
  bind_mode(module);
  bind_spans(module);
  bind_queries(module);
  bind_watch(module);
  module.def("tally", tally_each);
  module.def("scan_method", scan_method);
  module.def("host_reads", anomaly::device::host_reads);
}
