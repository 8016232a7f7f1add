// The device's one kernel: it runs the CPU's kernel on twins and relabels the results.
#pragma once

#include <optional>

#include <ATen/SDPBackend.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/library.h>

#include "accounting.h"
#include "device.h"
#include "products.h"
#include "twins.h"

namespace simulator {

inline const c10::DispatchKeySet kHostKernel(c10::DispatchKey::CPU);

inline bool returns_a_view(const c10::FunctionSchema& schema) {
  if (schema.returns().empty()) return false;
  const auto* alias = schema.returns()[0].alias_info();
  return alias != nullptr && !alias->isWrite();
}

inline bool is_generator(const c10::Argument& parameter) {
  auto type = parameter.type();
  if (auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
  return type->kind() == c10::TypeKind::GeneratorType;
}

inline c10::IValue to_host(const c10::OperatorHandle& op, const c10::Argument& parameter,
                           const c10::IValue& value, Twins& twins) {
  if (is_generator(parameter)) {
    return host_side(value.isNone() ? default_generator() : value.toGenerator());
  }
  if (value.isDevice()) {
    TORCH_CHECK(value.toDevice().index() <= 0, "A process has one card, hpu:0, whatever its rank, ",
                "but ", value.toDevice(), " was asked for.");
    return c10::Device(c10::kCPU);
  }
  if (value.isStorage()) {
    TORCH_CHECK(value.toStorage().device().is_hpu(), "An hpu tensor can't take a storage on ",
                value.toStorage().device(), ".");
    return twins.to_host(value.toStorage());
  }
  const bool written = is_written(parameter);
  return map_tensors(value, [&](const at::Tensor& tensor) {
    if (!tensor.defined()) return tensor;
    if (tensor.is_hpu()) {
      auto twin = twins.to_host(tensor, written);
      // The choice of attention kernel depends on which inputs need a gradient.
      if (tensor.requires_grad() && is_one_of(op, {"aten::_fused_sdp_choice"})) {
        c10::InferenceMode as_usual(false);
        twin.set_requires_grad(true);
      }
      return twin;
    }
    const bool allowed = (tensor.dim() == 0 && !written) || value.isOptionalTensorList() ||
                         is_one_of(op, {"aten::copy_"});
    TORCH_CHECK(allowed, "Expected all tensors to be on the same device, but ", op.operator_name(),
                " got '", parameter.name(), "' on ", tensor.device(), " beside tensors on hpu:0.");
    twins.keep_on_host(tensor);
    return tensor;
  });
}

// For random operators with no `generator` parameter, such as native_dropout.
class LentRandomState {
 public:
  LentRandomState() { exchange(); }
  ~LentRandomState() { exchange(); }

 private:
  static void exchange() {
    at::Generator host = at::detail::getDefaultCPUGenerator();
    const auto host_state = host.get_state();
    host.set_state(default_generator().get_state());
    default_generator().set_state(host_state);
  }
};

inline bool is_traced(Arguments arguments) {
  bool traced = false;
  each_tensor(arguments, [&](const at::Tensor& tensor) {
    traced |= tensor.key_set().has(c10::DispatchKey::Python) ||
              tensor.key_set().has(c10::DispatchKey::Functionalize);
  });
  return traced;
}

inline void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  // Views touch only metadata, and must share the device's storage.
  if (returns_a_view(schema)) return op.redispatchBoxed(kHostKernel, stack);

  const auto& parameters = schema.arguments();
  const size_t first = stack->size() - parameters.size();
  const Arguments arguments = torch::jit::last(*stack, parameters.size());
  // Attention asks this directly, also about the compiler's tensors, which hold no data.
  if (is_one_of(op, {"aten::_fused_sdp_choice"}) && is_traced(arguments)) {
    stack->resize(first);
    stack->emplace_back(static_cast<int64_t>(at::SDPBackend::math));
    return;
  }
  count(op, arguments);

  Twins twins;
  for (size_t i = 0; i < parameters.size(); ++i) {
    (*stack)[first + i] = to_host(op, parameters[i], (*stack)[first + i], twins);
  }
  {
    c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    at::AutoDispatchBelowADInplaceOrView no_autograd;
    std::optional<LentRandomState> lent;
    if (op.hasTag(at::Tag::nondeterministic_seeded) &&
        std::none_of(parameters.begin(), parameters.end(), is_generator)) {
      lent.emplace();
    }
    if (const auto narrow = narrow_dtype(op, arguments)) {
      run_in_fp32(op, kHostKernel, *narrow, stack);
    } else {
      op.redispatchBoxed(kHostKernel, stack);
    }
  }
  twins.write_back();
  for (size_t i = first; i < stack->size(); ++i) {
    (*stack)[i] = map_tensors((*stack)[i], [&](const at::Tensor& t) { return twins.to_device(t); });
  }
}

inline torch::Library* new_library(const char* name_space, c10::DispatchKey key) {
  return new torch::Library(torch::Library::IMPL, name_space, key, __FILE__, __LINE__);
}

inline void register_kernels() {
  const auto kernel = [] { return torch::CppFunction::makeFromBoxedFunction<&run_on_host>(); };
  new_library("_", c10::DispatchKey::HPU)->fallback(kernel());

  // A composite kernel outranks a fallback, so whatever the CPU runs whole is claimed by name.
  auto* aten = new_library("aten", c10::DispatchKey::HPU);
  aten->impl("record_stream", [](at::Tensor&, at::Stream) {});  // There is one stream.
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (!op || name.getNamespace() != "aten") continue;
    if (op->hasKernelForDispatchKey(c10::DispatchKey::CPU) ||
        (name.overload_name.empty() &&
         is_one_of(*op, {"aten::copy_", "aten::convolution", "aten::convolution_backward"}))) {
      aten->impl(c10::toString(name).c_str(), kernel());
    }
  }
}

}  // namespace simulator
