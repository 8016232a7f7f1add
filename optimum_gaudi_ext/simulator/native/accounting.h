// Which operator calls are device work, and which make the host wait.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <string_view>

#include <ATen/core/dispatch/Dispatcher.h>

#include "counters.h"
#include "twins.h"

namespace simulator {

using Arguments = c10::ArrayRef<c10::IValue>;

inline bool is_one_of(const c10::OperatorHandle& op, std::initializer_list<std::string_view> names) {
  return std::find(names.begin(), names.end(), op.operator_name().name) != names.end();
}

inline bool is_written(const c10::Argument& parameter) {
  return parameter.alias_info() != nullptr && parameter.alias_info()->isWrite();
}

inline bool has_boolean_mask(const c10::IValue& indices) {
  bool found = false;
  each_tensor(indices, [&](const at::Tensor& index) {
    found |= index.is_hpu() && (index.dtype() == at::kBool || index.dtype() == at::kByte);
  });
  return found;
}

inline bool makes_host_wait(const c10::OperatorHandle& op, Arguments arguments) {
  if (is_one_of(op, {"aten::index"})) return has_boolean_mask(arguments[1]);
  if (is_one_of(op, {"aten::_index_put_impl_"})) {
    // One value under a mask is a masked fill, which needs no positions.
    return has_boolean_mask(arguments[1]) && arguments[2].toTensor().numel() > 1;
  }
  if (is_one_of(op, {"aten::repeat_interleave"})) return arguments[1].isNone();
  // The `out=` forms of these carry no tag.
  if (is_one_of(op, {"aten::nonzero", "aten::masked_select"})) return true;
  return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
}

inline size_t signature(const c10::OperatorHandle& op, Arguments arguments) {
  size_t hash = std::hash<c10::OperatorName>()(op.operator_name());
  each_tensor(arguments, [&](const at::Tensor& tensor) {
    hash = c10::hash_combine(hash, static_cast<size_t>(tensor.scalar_type()));
    hash = c10::hash_combine(hash, tensor.dim());
    for (int64_t size : tensor.sizes()) hash = c10::hash_combine(hash, size);
  });
  return hash;
}

inline void count(const c10::OperatorHandle& op, Arguments arguments) {
  if (is_one_of(op, {"aten::empty", "aten::empty_strided", "aten::resize_", "aten::set_",
                     "aten::is_set_to", "aten::_fused_sdp_choice"})) {
    return;
  }
  const auto& name = op.operator_name().name;
  if (is_one_of(op, {"aten::_local_scalar_dense"})) return counters().record_host_read(name);
  if (is_one_of(op, {"aten::copy_"})) {
    if (arguments[0].toTensor().is_cpu()) return counters().record_host_read(name);
    if (arguments[1].toTensor().is_cpu()) return;  // An upload.
  }
  counters().record_operator(signature(op, arguments), name);
  if (!makes_host_wait(op, arguments)) return;
  const bool gives_a_value = op.hasTag(at::Tag::data_dependent_output);
  counters().record_host_read(name, gives_a_value ? "host_read" : "dynamic_shape");
}

}  // namespace simulator
