// Host memory that is labelled `hpu:0`, and pinned memory for the data loader.
#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include <c10/core/CPUAllocator.h>
#include <c10/core/Storage.h>
#include <c10/core/impl/alloc_cpu.h>

namespace simulator {

inline const c10::Device kCard(c10::kHPU, 0);
inline std::atomic<bool> has_card{false};
inline std::atomic<int64_t> bytes_in_use{0}, peak_bytes{0}, allocations{0}, frees{0};

struct Block {
  c10::Storage host;
  int64_t bytes;
};

inline void release_block(void* context) {
  auto* block = static_cast<Block*>(context);
  bytes_in_use -= block->bytes;
  ++frees;
  delete block;
}

// The bytes of a CPU storage as device memory. The result keeps that storage alive.
inline c10::DataPtr as_device_memory(const c10::Storage& host) {
  TORCH_CHECK(has_card, "The simulated host has no Gaudi card to acquire.");
  auto* block = new Block{host, static_cast<int64_t>(host.nbytes())};
  const int64_t in_use = bytes_in_use += block->bytes;
  int64_t peak = peak_bytes;
  while (in_use > peak && !peak_bytes.compare_exchange_weak(peak, in_use)) {
  }
  ++allocations;
  return {host.mutable_data(), block, &release_block, kCard};
}

struct DeviceAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    return as_device_memory(
        c10::Storage(c10::Storage::use_byte_size_t(), bytes, c10::GetCPUAllocator()));
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

inline DeviceAllocator* device_allocator() {
  static auto* instance = new DeviceAllocator;
  return instance;
}

class PinnedAllocator final : public c10::Allocator {
 public:
  static PinnedAllocator* get() {
    static auto* instance = new PinnedAllocator;
    return instance;
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    std::lock_guard lock(mutex_);
    if (data != nullptr) sizes_[static_cast<const char*>(data)] = bytes;
    return {data, data, &release, c10::Device(c10::kCPU)};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  bool owns(const void* data) {
    const auto* address = static_cast<const char*>(data);
    std::lock_guard lock(mutex_);
    auto block = sizes_.upper_bound(address);
    if (block == sizes_.begin()) return false;
    --block;
    return address < block->first + block->second;
  }

 private:
  static void release(void* data) {
    {
      std::lock_guard lock(get()->mutex_);
      get()->sizes_.erase(static_cast<const char*>(data));
    }
    c10::free_cpu(data);
  }

  std::mutex mutex_;
  std::map<const char*, size_t> sizes_;
};

}  // namespace simulator
