// The only translation unit, since torch's headers take most of the build time.
// Python reaches the device through torch.ops.gaudi_simulator.

#include "autocast.h"
#include "device.h"
#include "kernel.h"

namespace simulator {

// The slow part of a load. No setting changes it and it shows no device, so forks can share it.
void register_operators() {
  static bool is_done = false;
  if (std::exchange(is_done, true)) return;
  register_kernels();
  new_library("_", c10::DispatchKey::AutocastHPU)->fallback(torch::CppFunction::makeFallthrough());
}

// Called from Python, because an exception in a static initialiser would abort the process.
void install(bool card, bool lazy, c10::Dict<std::string, int64_t> autocast_policies,
             at::Generator random_source) {
  at::register_hpu_hooks();
  has_card = card;
  counters().set_lazy(lazy);
  host_side(default_generator()) = std::move(random_source);
  hide_other_accelerators();
  c10::SetAllocator(c10::kHPU, device_allocator());
  c10::impl::DeviceGuardImplRegistrar(c10::kHPU, new DeviceGuard);
  register_operators();
  register_autocast(autocast_policies);
}

// The tensor's own bytes as a CPU tensor, uncounted. The caller keeps the tensor alive.
at::Tensor host_twin(const at::Tensor& tensor) { return Twins().to_host(tensor, false); }

TORCH_LIBRARY(gaudi_simulator, m) {
  m.def("register_operators", &register_operators);
  m.def("install", &install);
  m.def("host_twin", &host_twin);
  m.def("cut_graph", [] { counters().cut_graph(); });
  m.def("record_host_read", [] { counters().record_host_read(); });
  m.def("announce(str kind, str name) -> ()");  // Python gives it its kernel.
  m.def("start_announcing", [] { has_listener = true; });
  m.def("watch", [](std::string name) { counters().watch(std::move(name)); });
  m.def("counts", [] { return counters().read(); });
  m.def("memory", [] { return std::vector<int64_t>{bytes_in_use, peak_bytes, allocations, frees}; });
  m.def("reset_peak_memory", [] { peak_bytes = bytes_in_use.load(); });
}

}  // namespace simulator
