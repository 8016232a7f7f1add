// torch.autocast("hpu"), for the operator lists that the stand-in SDK read at load.
#pragma once

#include <string>
#include <unordered_map>

#include <ATen/autocast_mode.h>

#include "kernel.h"

namespace simulator {

// In the order of `Policy` in autocast.py.
enum class Policy : int64_t { kLower, kLowerFirstArgument, kFloat32, kWidest };

inline auto& autocast_policies() {
  static auto* instance = new std::unordered_map<std::string, Policy>;
  return *instance;
}

inline bool is_castable(const at::Tensor& tensor) {
  return tensor.defined() && tensor.is_hpu() && tensor.is_floating_point() &&
         tensor.scalar_type() != at::kDouble;
}

inline void run_with_casts(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastHPU);
  const Policy policy = autocast_policies().at(op.operator_name().name);
  const size_t size = op.schema().arguments().size(), first = stack->size() - size;

  auto dtype = policy == Policy::kFloat32 ? at::kFloat : at::autocast::get_autocast_dtype(at::kHPU);
  if (policy == Policy::kWidest) {
    each_tensor(torch::jit::last(*stack, size), [&](const at::Tensor& tensor) {
      if (is_castable(tensor) && tensor.scalar_type() == at::kFloat) dtype = at::kFloat;
    });
  }
  const size_t end = policy == Policy::kLowerFirstArgument ? first + 1 : stack->size();
  for (size_t i = first; i < end; ++i) {
    (*stack)[i] = map_tensors((*stack)[i], [&](const at::Tensor& tensor) {
      return is_castable(tensor) ? tensor.to(dtype) : tensor;
    });
  }
  op.callBoxed(stack);
}

inline void register_autocast(const c10::Dict<std::string, int64_t>& policies) {
  for (const auto& entry : policies) {
    autocast_policies()["aten::" + entry.key()] = static_cast<Policy>(entry.value());
  }
  auto* aten = new_library("aten", c10::DispatchKey::AutocastHPU);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    // A cast would send an in-place or `out=` result to a copy.
    if (!op || !autocast_policies().contains(name.name) || op->schema().is_mutable()) continue;
    aten->impl(c10::toString(name).c_str(),
               torch::CppFunction::makeFromBoxedFunction<&run_with_casts>());
  }
}

}  // namespace simulator
