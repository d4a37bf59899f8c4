#include "trace/blame.h"

#include <cstring>

#include "trace/evidence.h"
#include "trace/mode.h"

namespace anomaly::trace {
namespace {

uint64_t origins_made = 0;

bool on_purpose(const Trail& trail) {
  return trail.source <= Source::Constant;
}

// An input's trail, as a candidate for explaining an output.
struct Parent {
  const Trail* trail = nullptr;
  Kind kind = kNaN;
  int operand = -1;
};

// Blames one kind in one output.
class Inquiry {
 public:
  Inquiry(const Event& event, const Memory& memory, bool live, const Value& output, Kind kind)
      : event_(event), memory_(memory), live_(live), output_(output), kind_(kind) {}

  Trail run() {
    if (const Trail* carried = carried_trail()) return *carried;
    if (event_.flow == Flow::Look) return stranger();

    Parent same = best_parent({kind_});
    if (same.trail && same.trail->source != Source::Accident && made_nan_of_its_own()) same = {};
    if (same.trail && (kind_ == kNaN || !on_purpose(*same.trail))) return follow(same);

    Parent inf = infinite_parent();
    if (inf.trail && !on_purpose(*inf.trail)) return follow(inf);
    if (same.trail) return follow(same);
    if (inf.trail && kind_ != kNaN && event_.pointwise) {  // a mask, negated
      return begin(inf.trail->source, inf.trail->writer);
    }
    return begin(fault_source(), inf.trail ? inf.trail->writer : nullptr);
  }

  bool began_here() const { return began_here_; }
  bool changed_an_accident() const { return changed_an_accident_; }

 private:
  const Trail* carried_trail() const {
    const Trail* best = nullptr;
    for (const ValuePtr& value : event_.carried) {
      const Trail& trail = value->trails[kind_];
      if (value->has(kind_) && (!best || trail.source > best->source)) best = &trail;
    }
    return best;
  }

  Trail stranger() {
    Trail trail;
    trail.source = event_.stranger;
    trail.writer = event_.writer;
    bool literal = event_.writer && event_.writer->actor == Actor::Literal;
    // Among other numbers, NaN and +Inf are likelier to be data than a sentinel or a mask.
    bool typed_in = literal && (kind_ == kNegativeInf || output_.sample->sizes.empty() ||
                                (kind_ == kPositiveInf && output_.tally.largest == 0));
    bool additive_mask = event_.stranger == Source::Outside && output_.kinds == bit(kNegativeInf) &&
                         output_.tally.largest == 0 &&
                         !(event_.writer && event_.writer->actor == Actor::Collective);
    if (typed_in || additive_mask) trail.source = Source::Constant;
    return trail;
  }

  // Compiled code hands back its masks along with its results, and we cannot tell them apart.
  Source fault_source() const {
    bool may_be_mask = event_.site.actor == Actor::Region && kind_ == kNegativeInf;
    return may_be_mask ? Source::Constant : Source::Accident;
  }

  // -Inf comes last: beside +Inf it is usually an innocent mask.
  Parent infinite_parent() {
    if (kind_ == kNaN) return best_parent({kPositiveInf, kNegativeInf}, /*must_line_up=*/true);
    if (event_.flow != Flow::Compute) return {};
    return best_parent({kind_ == kPositiveInf ? kNegativeInf : kPositiveInf}, true);
  }

  // The most suspect trail of these kinds. Where the elements can tell, only among the inputs that
  // are bad at the output's first bad element.
  Parent best_parent(std::initializer_list<Kind> kinds, bool must_line_up = false) {
    c10::SmallVector<Parent, 4> parents;
    for (Kind kind : kinds) {
      for (size_t i = 0; i < event_.inputs.size(); ++i) {
        const Operand& input = event_.inputs[i];
        if (input.shows(kind)) parents.push_back({&input.value->trails[kind], kind, int(i)});
      }
    }
    auto top = std::min_element(parents.begin(), parents.end(),
                                [&](auto& a, auto& b) { return outranks(a, b); });
    if (top == parents.end()) return {};
    bool rivals = std::any_of(parents.begin(), parents.end(), [&](const Parent& other) {
      return other.trail->source == Source::Accident && other.trail->origin != top->trail->origin;
    });
    if (!must_line_up && !rivals) return *top;

    Parent best;
    for (const Parent& parent : parents) {
      if (lines_up(parent) && (!best.trail || outranks(parent, best))) best = parent;
    }
    return best.trail || must_line_up ? best : *top;
  }

  // A backward function's inputs are in order of interest already: gradients, then saved tensors.
  bool outranks(const Parent& a, const Parent& b) const {
    if (a.trail->source != b.trail->source) return a.trail->source > b.trail->source;
    if (event_.site.actor == Actor::Node) return a.operand < b.operand;
    if (a.kind != b.kind) return a.kind < b.kind;
    return a.trail->origin && b.trail->origin && a.trail->origin->order < b.trail->origin->order;
  }

  bool elements_can_tell() const { return live_ && event_.pointwise; }

  // True also where there is no telling.
  bool lines_up(const Parent& parent) {
    const Operand& operand = event_.inputs[parent.operand];
    if (!elements_can_tell() || !operand.sample) return true;
    at::Tensor input = memory_.recall(*operand.sample), output = memory_.recall(*output_.sample);
    if (!input.defined() || !output.defined() || input.is_complex()) return true;
    if (!index_) index_ = first_of_kind(output, bit(kind_));
    auto element = index_ ? element_at(input, output.sizes(), *index_) : std::nullopt;
    return !element || kinds_of(*element) == bit(parent.kind);
  }

  // Missing labels must not hide the NaN that an op makes beside them.
  bool made_nan_of_its_own() {
    if (kind_ != kNaN || !elements_can_tell() || event_.flow == Flow::Copy) return false;
    Tensors inputs;
    for (const Operand& operand : event_.inputs) {
      if (!operand.value || !operand.value->has(kNaN)) continue;
      if (!operand.sample) return false;
      inputs.push_back(memory_.recall(*operand.sample));
      if (!inputs.back().defined()) return false;
      const Value& value = *operand.value;
      bool same_share = value.tally.nan * c10::multiply_integers(output_.sample->sizes) ==
                        output_.tally.nan * c10::multiply_integers(value.sample->sizes);
      if (same_share) return false;
    }
    at::Tensor output = memory_.recall(*output_.sample);
    auto index = output.defined() ? first_new_nan(output, inputs) : std::nullopt;
    if (index) index_ = index;
    return index.has_value();
  }

  Trail follow(const Parent& parent) {
    Trail trail = *parent.trail;
    bool computes = event_.flow != Flow::Copy;
    trail.computed |= computes;
    changed_an_accident_ = trail.source == Source::Accident && parent.kind != kind_;
    if (event_.ignored && trail.source != Source::Accident) trail.source = Source::Ignored;
    if (trail.origin) {
      add_hop(trail, parent.kind != kind_);
    } else if (computes || !on_purpose(trail)) {
      trail.origin = make_origin(parent.operand, /*examine_now=*/!on_purpose(trail));
    }
    return trail;
  }

  void add_hop(Trail& trail, bool changes_kind) const {
    if (trail.hops >= (changes_kind ? kPathLimit : kPathHead)) {
      ++trail.cut;
      return;
    }
    Kinds from = kinds_among(event_.inputs);
    trail.last = std::make_shared<Hop>(
        Hop{event_.site, kind_, from, std::exchange(trail.cut, 0), std::move(trail.last)});
    ++trail.hops;
  }

  Trail begin(Source source, SitePtr writer) {
    Trail trail;
    trail.source = event_.ignored ? Source::Ignored : source;
    trail.computed = true;
    trail.writer = std::move(writer);
    began_here_ = trail.source == Source::Accident;
    trail.origin = make_origin(-1, /*examine_now=*/began_here_);
    return trail;
  }

  std::shared_ptr<Origin> make_origin(int culprit, bool examine_now) const {
    auto origin = std::make_shared<Origin>(Origin{event_.site,
                                                  kind_,
                                                  ++origins_made,
                                                  *output_.sample,
                                                  output_.tally,
                                                  output_.counted,
                                                  event_.pointwise,
                                                  {},
                                                  culprit,
                                                  false,
                                                  index_});
    for (const Operand& input : event_.inputs) {
      Evidence& evidence = origin->operands.emplace_back();
      evidence.name = input.name;
      evidence.sample = input.sample;
      if (!input.sample) evidence.value = input.number;
      if (input.value) evidence.kinds = input.value->kinds;
      if (input.value && input.sample && input.value->counted) {
        evidence.largest = input.value->tally.largest;
        evidence.tally = input.value->tally;
      }
    }
    if (live_ && examine_now) {
      if (event_.running) add_saved(*origin, *event_.running);
      examine(*origin, memory_);
    }
    return origin;
  }

  void add_saved(Origin& origin, compat::Node& node) const {
    for (const Saved& saved : host.saved_by(node)) {
      Evidence evidence;
      evidence.name = saved.name;
      if (!saved.tensor.defined()) {
        evidence.value = saved.number;
      } else {
        Tensors parts;
        append_plain(saved.tensor, parts);
        if (parts.size() != 1) continue;
        evidence.sample.emplace(parts[0], memory_.now());
      }
      origin.operands.push_back(std::move(evidence));
    }
  }

  const Event& event_;
  const Memory& memory_;
  bool live_;
  const Value& output_;
  Kind kind_;
  std::optional<Index> index_;
  bool began_here_ = false;
  bool changed_an_accident_ = false;
};

bool was_there_before(const Event& event, const Value& output, Kind kind) {
  return std::any_of(event.inputs.begin(), event.inputs.end(), [&](const Operand& input) {
    return input.value && input.value->has(kind) && input.sample &&
           input.sample->storage == output.sample->storage;
  });
}

// Buffers hold masks, sentinels and log-probabilities of zero too, so Inf gets the benefit of the
// doubt while a model is being built.
bool would_spoil_a_buffer(const Event& event, const Value& output, Kind kind) {
  if (event.flow == Flow::Look || event.ignored || event.site.actor == Actor::Node) return false;
  if (was_there_before(event, output, kind)) return false;
  const Trail& trail = output.trails[kind];
  if (on_purpose(trail)) {
    bool mixed_in = event.in_place && event.flow != Flow::Copy && trail.writer &&
                    trail.writer->stack != event.site.stack;
    return trail.source == Source::Constant && kind == kNaN && mixed_in;
  }
  if (!trail.computed) return false;
  if (kind == kNaN) return true;
  if (trail.source != Source::Accident) return false;
  bool log_of_zero =
      kind == kNegativeInf && std::strncmp(trail.origin->site.name, "aten::log", 9) == 0;
  bool in_use = event.in_place || (event.site.stack && event.site.stack->outermost_module);
  return in_use && !log_of_zero;
}

bool left_to_a_scaler(const Site& site) {
  return site.scale_call || (site.stack && site.stack->scaler);
}

}  // namespace

Blamed blame(const Event& event, const Memory& memory, bool live) {
  Blamed blamed;
  Kinds watched = mode.check_inf ? ~Kinds(0) : bit(kNaN);
  for (const ValuePtr& output : event.outputs) {
    output->pending = false;
    output->kinds = kinds_of(output->tally);
    if (!output->sample) {  // several values, merged
      for (const ValuePtr& part : event.carried) output->kinds |= part->kinds;
    }
    bool spoils = false;
    for (Kind kind : kAllKinds) {
      if (!output->has(kind)) continue;
      Inquiry inquiry(event, memory, live, *output, kind);
      const Trail& trail = output->trails[kind] = inquiry.run();
      if (!(watched & bit(kind))) continue;
      // With check_inf off, the first that we hear of an overflow is the NaN that it leads to.
      bool news = inquiry.began_here() || (!mode.check_inf && inquiry.changed_an_accident());
      if (news && !blamed.accident && !left_to_a_scaler(trail.origin->site))
        blamed.accident = output;
      spoils |= would_spoil_a_buffer(event, *output, kind);
    }
    if (spoils) blamed.spoiled.push_back(output);
  }
  return blamed;
}

}  // namespace anomaly::trace
