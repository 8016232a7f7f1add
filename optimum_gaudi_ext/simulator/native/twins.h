// CPU twins of one operator's device tensors: the same bytes under the other label.
#pragma once

#include <utility>
#include <vector>

#include <ATen/core/Tensor.h>

#include "memory.h"

namespace simulator {

inline at::Tensor tensor_over(c10::Storage storage, c10::DispatchKey key, const at::Tensor& like) {
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage),
                                                         c10::DispatchKeySet(key), like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(),
                                                      like.storage_offset());
  tensor._set_neg(like.is_neg());
  return tensor;
}

class Twins {
 public:
  // One twin per storage, so that the CPU kernels' overlap checks still work.
  c10::Storage to_host(const c10::Storage& device) {
    for (const auto& pair : storages_) {
      if (pair.device.is_alias_of(device)) return pair.host;
    }
    c10::Storage host(c10::Storage::use_byte_size_t(), device.nbytes(),
                      c10::DataPtr(device.mutable_data(), c10::Device(c10::kCPU)),
                      c10::GetCPUAllocator(), device.resizable());
    storages_.push_back({device, host});
    return host;
  }

  at::Tensor to_host(const at::Tensor& device, bool written) {
    for (auto& pair : tensors_) {
      if (!pair.device.is_same(device)) continue;
      pair.written |= written;
      return pair.host;
    }
    auto host = tensor_over(to_host(device.storage()), c10::DispatchKey::CPU, device);
    tensors_.push_back({device, host, written});
    return host;
  }

  // A CPU tensor that the operator was allowed to take stays one if it is returned.
  void keep_on_host(const at::Tensor& host) { tensors_.push_back({host, host, false}); }

  // Carries over what `out=`, `resize_` and `set_` changed besides the bytes.
  void write_back() {
    for (auto& pair : storages_) {
      if (pair.host.data() == pair.device.data()) continue;
      pair.device.set_data_ptr_noswap(as_device_memory(pair.host));
      pair.device.set_nbytes(pair.host.nbytes());
    }
    for (auto& [device, host, written] : tensors_) {
      if (!written) continue;
      auto* impl = device.unsafeGetTensorImpl();
      auto storage = to_device(host.storage());
      if (!storage.is_alias_of(device.storage())) impl->set_storage_keep_dtype(std::move(storage));
      if (host.sizes() != device.sizes() || host.strides() != device.strides() ||
          host.storage_offset() != device.storage_offset()) {
        impl->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
      }
    }
  }

  at::Tensor to_device(const at::Tensor& host) {
    if (!host.defined()) return host;
    for (const auto& pair : tensors_) {
      if (pair.host.is_same(host)) return pair.device;
    }
    TORCH_CHECK(host.layout() == c10::kStrided, "The HPU has no ", host.layout(), " tensors.");
    TORCH_CHECK(!host.is_complex(), "The HPU has no complex tensors.");
    return tensor_over(to_device(host.storage()), c10::DispatchKey::HPU, host);
  }

 private:
  c10::Storage to_device(const c10::Storage& host) {
    for (const auto& pair : storages_) {
      if (pair.host.is_alias_of(host)) return pair.device;
    }
    c10::Storage device(c10::Storage::use_byte_size_t(), host.nbytes(), as_device_memory(host),
                        device_allocator(), /*resizable=*/true);
    storages_.push_back({device, host});
    return device;
  }

  struct StoragePair {
    c10::Storage device, host;
  };
  struct TensorPair {
    at::Tensor device, host;
    bool written;
  };
  std::vector<StoragePair> storages_;
  std::vector<TensorPair> tensors_;
};

// Replaces each tensor in a tensor, tensor list or optional-tensor list.
template <typename Function>
c10::IValue map_tensors(const c10::IValue& value, const Function& function) {
  if (value.isTensor()) return function(value.toTensor());
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList mapped(value.toList().elementType());
  for (const auto& item : value.toListRef()) mapped.push_back(map_tensors(item, function));
  return mapped;
}

template <typename Function>
void each_tensor(c10::ArrayRef<c10::IValue> values, const Function& function) {
  for (const auto& value : values) {
    if (value.isList()) each_tensor(value.toListRef(), function);
    if (value.isTensor() && value.toTensor().defined()) function(value.toTensor());
  }
}

}  // namespace simulator
