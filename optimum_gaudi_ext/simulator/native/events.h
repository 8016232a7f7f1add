// Tells Python what the device has just counted, while the stack still shows who asked for it.
#pragma once

#include <atomic>
#include <string>

#include <ATen/core/dispatch/Dispatcher.h>

namespace simulator {

inline std::atomic<bool> has_listener = false;

// The kinds are those of `Event` in events.py. Call it with no lock held: it takes the GIL.
inline void announce(const char* kind, const std::string& name = "") {
  if (!has_listener) return;
  static const auto listener =
      c10::Dispatcher::singleton().findSchemaOrThrow("gaudi_simulator::announce", "");
  torch::jit::Stack stack{std::string(kind), name};
  listener.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
}

}  // namespace simulator
