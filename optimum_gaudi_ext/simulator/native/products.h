// Matrix products of 16-bit floats, computed in fp32 and rounded once. On a processor with no bf16
// instructions, torch's own kernels for them are too slow to train a real model.
#pragma once

#include <optional>

#include "accounting.h"
#include "twins.h"

namespace simulator {

inline bool is_attention(const c10::OperatorHandle& op) {
  return is_one_of(op, {"aten::_scaled_dot_product_flash_attention_for_cpu",
                        "aten::_scaled_dot_product_flash_attention_for_cpu_backward"});
}

inline bool is_product(const c10::OperatorHandle& op) {
  if (op.operator_name().overload_name.starts_with("dtype")) return false;  // Names its own.
  return is_attention(op) ||
         is_one_of(op, {"aten::mm", "aten::addmm", "aten::addmm_", "aten::bmm", "aten::baddbmm",
                        "aten::baddbmm_", "aten::addbmm", "aten::addbmm_", "aten::convolution",
                        "aten::convolution_backward"});
}

// The dtype of a product's operands, if it has 16 bits.
inline std::optional<at::ScalarType> narrow_dtype(const c10::OperatorHandle& op,
                                                  Arguments arguments) {
  if (!is_product(op)) return std::nullopt;
  const auto dtype = arguments[0].toTensor().scalar_type();
  if (dtype != at::kBFloat16 && dtype != at::kHalf) return std::nullopt;
  // A mix of dtypes must still fail. Attention has checked its own, and keeps sums in fp32.
  bool mixed = false;
  each_tensor(arguments, [&](const at::Tensor& tensor) { mixed |= tensor.scalar_type() != dtype; });
  if (mixed && !is_attention(op)) return std::nullopt;
  return dtype;
}

inline void run_in_fp32(const c10::OperatorHandle& op, c10::DispatchKeySet kernel,
                        at::ScalarType narrow, torch::jit::Stack* stack) {
  const auto& parameters = op.schema().arguments();
  const size_t first = stack->size() - parameters.size();
  at::Tensor destination;  // Of an in-place or `out=` form.
  for (size_t i = 0; i < parameters.size(); ++i) {
    auto& value = (*stack)[first + i];
    if (!value.isTensor() || !value.toTensor().defined()) continue;
    if (is_written(parameters[i])) destination = value.toTensor();
    value = value.toTensor().to(at::kFloat);
  }
  op.redispatchBoxed(kernel, stack);
  for (size_t i = first; i < stack->size(); ++i) {
    const at::Tensor wide = (*stack)[i].toTensor();
    if (!wide.defined() || op.schema().returns()[i - first].name() == "logsumexp") continue;
    (*stack)[i] =
        destination.defined() ? destination.resize_(wide.sizes()).copy_(wide) : wide.to(narrow);
  }
}

}  // namespace simulator
