// What torch asks of a device type: generators, a guard with one stream, and hooks.
#pragma once

#include <new>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/HPUHooksInterface.h>
#include <ATen/detail/MPSHooksInterface.h>
#include <ATen/detail/XPUHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "counters.h"
#include "memory.h"

namespace simulator {

// Wraps a CPU generator of its own. Sharing torch's default one would hide resume faults.
struct DeviceGenerator final : c10::GeneratorImpl {
  explicit DeviceGenerator(at::Generator source)
      : GeneratorImpl(kCard, c10::DispatchKeySet(c10::DispatchKey::HPU)), host(std::move(source)) {}

  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed); }
  void set_offset(uint64_t offset) override { host.set_offset(offset); }
  uint64_t get_offset() const override { return host.get_offset(); }
  uint64_t current_seed() const override { return host.current_seed(); }
  uint64_t seed() override { return host.seed(); }
  void set_state(const c10::TensorImpl& state) override {
    host.unsafeGetGeneratorImpl()->set_state(state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return host.unsafeGetGeneratorImpl()->get_state();
  }
  DeviceGenerator* clone_impl() const override { return new DeviceGenerator(host.clone()); }

  at::Generator host;
};

inline at::Generator new_generator() {
  return at::make_generator<DeviceGenerator>(at::detail::createCPUGenerator());
}

inline at::Generator& default_generator() {
  static auto* instance = new at::Generator(new_generator());
  return *instance;
}

inline at::Generator& host_side(const at::Generator& generator) {
  TORCH_CHECK(generator.device().is_hpu(), "Expected an 'hpu' generator but found '",
              generator.device().type(), "'");
  return generator.get<DeviceGenerator>()->host;
}

// Operators finish before they return, so events and streams are always complete.
struct DeviceGuard final : c10::impl::DeviceGuardImplInterface {
  static c10::Stream only_stream() { return c10::Stream(c10::Stream::DEFAULT, kCard); }

  c10::DeviceType type() const override { return c10::kHPU; }
  c10::Device exchangeDevice(c10::Device) const override { return kCard; }
  c10::Device getDevice() const override { return kCard; }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  c10::DeviceIndex deviceCount() const noexcept override { return has_card ? 1 : 0; }
  c10::Stream getStream(c10::Device) const override { return only_stream(); }
  c10::Stream getDefaultStream(c10::Device) const override { return only_stream(); }
  c10::Stream getNewStream(c10::Device, int) const override { return only_stream(); }
  c10::Stream getStreamFromGlobalPool(c10::Device, bool) const override { return only_stream(); }
  c10::Stream exchangeStream(c10::Stream) const override { return only_stream(); }
  bool queryStream(const c10::Stream&) const override { return true; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override { counters().record_host_read(); }
  void synchronizeStream(const c10::Stream&) const override { counters().record_host_read(); }
  void synchronizeDevice(c10::DeviceIndex) const override { counters().record_host_read(); }
};

// Torch allows one built-in accelerator, and PyPI's build has CUDA where Intel's has none.
// It has already cached these stateless hooks, so they are replaced where they stand.
template <typename Hooks>
void hide_accelerator(const Hooks& hooks) {
  if (hooks.isBuilt()) new (const_cast<Hooks*>(&hooks)) Hooks();
}

inline void hide_other_accelerators() {
  hide_accelerator(at::detail::getCUDAHooks());
  hide_accelerator(at::detail::getXPUHooks());
  hide_accelerator(at::detail::getMPSHooks());
}

}  // namespace simulator

namespace at {

// Torch looks this class up by name, once. A load after that look-up comes too late.
struct HPUHooks final : HPUHooksInterface {
  explicit HPUHooks(HPUHooksArgs) {}

  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return simulator::has_card; }
  bool hasHPU() const override { return simulator::has_card; }
  bool hasPrimaryContext(DeviceIndex) const override { return simulator::has_card; }
  DeviceIndex deviceCount() const override { return simulator::has_card ? 1 : 0; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  Device getDeviceFromPtr(void*) const override { return simulator::kCard; }
  bool isPinnedPtr(const void* data) const override {
    return simulator::PinnedAllocator::get()->owns(data);
  }
  Allocator* getPinnedMemoryAllocator() const override { return simulator::PinnedAllocator::get(); }
  const Generator& getDefaultGenerator(DeviceIndex) const override {
    return simulator::default_generator();
  }
  Generator getNewGenerator(DeviceIndex) const override { return simulator::new_generator(); }
};

inline void register_hpu_hooks() { REGISTER_HPU_HOOKS(HPUHooks) }

}  // namespace at
