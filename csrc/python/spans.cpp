#include "python/spans.h"

#include "python/exporter.h"
#include "python/with_ledger.h"
#include "trace/inspections.h"
#include "trace/observer.h"
#include "trace/spans.h"
#include "trace/tripwire.h"

namespace anomaly::python {
namespace {

using namespace trace;

// Passes and steps are functions, not classes: registering an instance costs 1% of a small step.
py::tuple run_pass(py::handle engine, py::tuple args, py::dict kwargs, py::handle gradients,
                   bool accumulates, py::handle on_error) {
  auto pass = std::make_shared<Pass>(accumulates);
  bool scanning = mode.scanning;
  if (scanning)
    guarded([&] { pass->begin(*OpenLedger(), tensors_in(args[0]), tensors_in(gradients)); });

  py::object results;
  {
    c10::DebugInfoGuard in_pass(compat::pass_key(), pass);
    results =
        py::reinterpret_steal<py::object>(PyObject_Call(engine.ptr(), args.ptr(), kwargs.ptr()));
  }
  if (!results) {
    py::error_already_set error;
    if (pass->failed) on_error(error.value(), Exporter().site(pass->failed));
    throw error;
  }

  Findings findings;
  if (scanning) {
    std::vector<at::Tensor> tensors =
        results.is_none() ? std::vector<at::Tensor>() : tensors_in(results);
    findings = with_ledger([&](Ledger& ledger) {
      forget_inspections();
      return pass->finish(ledger, tensors);
    });
  }
  return py::make_tuple(results, Exporter().findings(findings), pass->scale_call != nullptr);
}

struct OpenStep {
  std::optional<Step> step;
  bool muted = false;
};

py::capsule begin_step(py::handle parameters, py::handle state, bool as_a_whole) {
  std::vector<std::vector<at::Tensor>> state_tensors;
  for (py::handle of_one : state) state_tensors.push_back(tensors_in(of_one));
  auto open = std::make_unique<OpenStep>();
  guarded([&] { open->step.emplace(tensors_in(parameters), state_tensors); });
  open->muted = as_a_whole && mute_optimizer_step();
  return py::capsule(open.release(), [](void* held) { delete static_cast<OpenStep*>(held); });
}

py::list finish_step(py::capsule held, std::string_view name, py::handle parameters) {
  OpenStep& open = *held.get_pointer<OpenStep>();
  if (open.muted) unmute();
  std::vector<at::Tensor> tensors = tensors_in(parameters);
  return Exporter().findings(with_ledger([&](Ledger&) {
    return open.step ? open.step->finish(name, tensors, !open.muted) : Findings();
  }));
}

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

}  // namespace

void bind_spans(py::module_& module) {
  module.def("run_pass", run_pass);
  module.def("begin_step", begin_step);
  module.def("finish_step", finish_step);
  py::class_<CompiledRegion>(module, "CompiledRegion", py::module_local())
      .def(py::init<py::handle>())
      .def("finish", &CompiledRegion::finish);
}

}  // namespace anomaly::python
