#include "trace/op_facts.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <c10/util/flat_hash_map.h>

#include <map>
#include <string>

#include "trace/mutex.h"

namespace anomaly::trace {
namespace {

// Names are listed without their namespace, `_foreach_` and a last underscore.
constexpr std::string_view kBookkeeping =
    " resize resize_as set set_data requires_grad detach record_stream _coalesced retain_grad "
    "_backward _fw_primal _make_dual _unpack_dual _efficientzerotensor is_pinned is_same_size "
    "_has_compatible_shallow_copy_type result_type _has_same_storage_numel ";
constexpr std::string_view kViews =
    " alias as_strided chunk detach diagonal expand expand_as movedim mT narrow numpy_T permute "
    "select slice split split_with_sizes squeeze t transpose unbind unflatten unsqueeze view "
    "view_as ";
constexpr std::string_view kFills =
    " zeros zeros_like new_zeros zero ones ones_like new_ones eye rand rand_like randn randn_like ";
constexpr std::string_view kAllocations =
    " empty empty_like empty_strided empty_permuted new_empty new_empty_strided ";
constexpr std::string_view kCopies =
    " clone _to_copy copy type_as cat concat concatenate stack hstack vstack index index_select "
    "gather take take_along_dim embedding where masked_fill masked_select masked_scatter "
    "index_fill "
    "index_copy slice_scatter select_scatter fill fill_diagonal full full_like new_full "
    "scalar_tensor triu tril diag diag_embed pad constant_pad_nd pad_sequence repeat "
    "repeat_interleave tile flip roll maximum minimum fmax fmin max min amax amin aminmax clamp "
    "clip "
    "clamp_min clamp_max relu hardtanh topk sort max_pool1d max_pool2d max_pool3d im2col "
    "pixel_shuffle _pin_memory pin_memory ";
constexpr std::string_view kAdditions =
    " add sum mean cumsum index_put _index_put_impl scatter_add avg_pool2d dropout ";
constexpr std::string_view kUntaggedPointwise = " to _to_copy copy type_as kl_div dropout ";
// These use nothing of `self` but its shape and type.
constexpr std::string_view kIgnoringSelf =
    " copy fill zero full_like new_full normal uniform bernoulli exponential random cauchy "
    "log_normal geometric ";
constexpr std::string_view kUpdatingStatistics =
    " batch_norm native_batch_norm _batch_norm_impl_index cudnn_batch_norm miopen_batch_norm "
    "instance_norm batch_norm_update_stats batch_norm_gather_stats_with_counts ";

constexpr std::string_view kCallingManyOps =
    " batch_norm conv1d conv2d conv3d cosine_similarity cross_entropy_loss einsum group_norm gru "
    "gru_cell instance_norm kl_div layer_norm linear logsumexp lstm lstm_cell matmul mean rms_norm "
    "rnn_relu_cell rnn_tanh_cell scaled_dot_product_attention ";
constexpr std::string_view kSelectingNodes =
    " ReluBackward0 ThresholdBackward0 HardtanhBackward0 ClampBackward1 ClampMinBackward0 "
    "MaskedFillBackward0 SelectBackward0 SliceBackward0 SplitBackward0 SplitWithSizesBackward0 "
    "UnbindBackward0 ViewBackward0 UnsafeViewBackward0 ReshapeAliasBackward0 TriuBackward0 "
    "TrilBackward0 ConstantPadNdBackward0 FlipBackward0 RollBackward0 ";

bool is_listed(std::string_view list, std::string_view stem) {
  return list.find(" " + std::string(stem) + " ") != std::string_view::npos;
}

bool remove_prefix(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  return true;
}

bool has_tag(const c10::FunctionSchema& schema, at::Tag tag) {
  auto op = c10::Dispatcher::singleton().findOp(schema.operator_name());
  return op && op->hasTag(tag);
}

Role role_outside_aten(std::string_view name) {
  if (name.starts_with("profiler::") || name.ends_with("::wait_tensor")) return Role::Bookkeep;
  bool collective = name.starts_with("c10d::") || name.starts_with("_c10d_functional");
  return collective ? Role::Collective : Role::Compute;
}

Role role_in_aten(const c10::FunctionSchema& schema, std::string_view stem) {
  if (is_listed(kBookkeeping, stem) || has_tag(schema, at::Tag::inplace_view))
    return Role::Bookkeep;
  if (is_listed(kFills, stem)) return Role::Fill;
  if (is_listed(kAllocations, stem)) return Role::Allocate;
  return stem == "lift_fresh" ? Role::Lift : Role::Compute;
}

void add_arguments(OpFacts& facts, const c10::FunctionSchema& schema, std::string_view stem) {
  bool updates_statistics = is_listed(kUpdatingStatistics, stem);
  for (const c10::Argument& argument : schema.arguments()) {
    std::string_view name = argument.name();
    bool written = argument.alias_info() && argument.alias_info()->isWrite();
    bool read = !argument.is_out() && !(name == "self" && is_listed(kIgnoringSelf, stem)) &&
                !(name == "other" && stem.ends_with("_as")) && !(name == "other" && stem == "to");
    if (name == "non_blocking") facts.non_blocking_flag = facts.arguments.size();
    if (updates_statistics) {
      written |= name.starts_with("running_");
      if (name == "training" || name == "use_input_stats")
        facts.training_flag = facts.arguments.size();
    }
    if (facts.role == Role::Collective && schema.name().starts_with("c10d::")) {
      written = !name.starts_with("input");
      read = !name.starts_with("output");
    }
    facts.arguments.push_back({intern(name), read, written});
    facts.writes |= written;
  }
}

OpFacts work_out(const c10::FunctionSchema& schema) {
  OpFacts facts{intern(schema.name()), intern(schema.overload_name())};
  for (const c10::Argument& result : schema.returns()) {
    facts.may_alias |= result.alias_info() && !result.alias_info()->isWrite();
  }
  facts.results = schema.returns().size();
  std::string_view stem = facts.name;
  if (!remove_prefix(stem, "aten::")) {
    facts.role = role_outside_aten(stem);
    facts.custom = facts.role == Role::Compute;
    add_arguments(facts, schema, "?");
    return facts;
  }
  bool each = remove_prefix(stem, "_foreach_");
  if (stem.ends_with('_')) stem.remove_suffix(1);
  bool fused_update = stem.starts_with("_fused_ada") || stem == "_fused_sgd";
  facts.in_lanes = each || fused_update || stem.starts_with("_amp_foreach");
  facts.role = role_in_aten(schema, stem);
  facts.pointwise = (facts.in_lanes && stem != "norm" && stem != "max") ||
                    is_listed(kUntaggedPointwise, stem) || has_tag(schema, at::Tag::pointwise);
  facts.is_view = facts.may_alias && is_listed(kViews, stem);
  facts.many_ops = is_listed(kCallingManyOps, stem);
  bool plain_scatter = stem == "scatter" && !std::strstr(facts.overload, "reduce");
  if (facts.may_alias || plain_scatter || is_listed(kCopies, stem)) facts.flow = Flow::Copy;
  if (is_listed(kAdditions, stem)) facts.flow = Flow::Add;
  add_arguments(facts, schema, stem);
  return facts;
}

using KnownOps = Shared<std::map<std::string, OpFacts>>;

const OpFacts* look_up(const at::RecordFunction& record) {
  std::optional<c10::FunctionSchema> schema = record.operator_schema();
  if (!schema) return nullptr;
  std::string text = c10::toString(*schema);  // a custom op may be defined again, differently
  {
    auto known = KnownOps::lock();
    if (auto found = known->find(text); found != known->end()) return &found->second;
  }
  OpFacts facts = work_out(*schema);
  return &KnownOps::lock()->emplace(std::move(text), std::move(facts)).first->second;
}

// ATen's names live for ever, so the address of one stands for its schema.
bool still_describes(const OpFacts& facts, const at::RecordFunction& record) {
  return !facts.custom || (std::strcmp(facts.name, record.name()) == 0 &&
                           std::strcmp(facts.overload, record.overload_name()) == 0 &&
                           facts.arguments.size() <= record.inputs().size());
}

}  // namespace

bool only_selects(const compat::Node& node) {
  return is_listed(kSelectingNodes, node.name());
}

const OpFacts* facts_of(const at::RecordFunction& record) {
  static thread_local ska::flat_hash_map<const char*, const OpFacts*> by_name_address;
  const char* name = record.name();
  auto found = by_name_address.find(name);
  if (found != by_name_address.end() && still_describes(*found->second, record))
    return found->second;
  const OpFacts* facts = look_up(record);
  if (facts) by_name_address[name] = facts;
  return facts;
}

}  // namespace anomaly::trace
