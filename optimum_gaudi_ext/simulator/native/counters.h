// What a card would wait for or compile, counted where no operator can slip past.
#pragma once

#include <cstdint>
#include <mutex>
#include <unordered_set>
#include <vector>

#include <c10/util/hash.h>

namespace simulator {

// Locked, not thread-local: the backward pass runs on another thread.
class Counters {
 public:
  void set_lazy(bool lazy) { lazy_ = lazy; }

  void record_operator(size_t signature) {
    std::lock_guard lock(mutex_);
    ++operators_;
    if (lazy_) {
      ++pending_operators_;
      pending_graph_ = c10::hash_combine(pending_graph_, signature);
    } else {
      graphs_.insert(signature);  // Eager mode compiles each operator by itself.
    }
  }

  void record_host_read() {
    std::lock_guard lock(mutex_);
    ++host_reads_;
    close_graph();
  }

  void cut_graph() {
    std::lock_guard lock(mutex_);
    close_graph();
  }

  // In the order of the fields of `Counts` in counts.py.
  std::vector<int64_t> read() {
    std::lock_guard lock(mutex_);
    return {operators_, host_reads_, graph_cuts_, static_cast<int64_t>(graphs_.size()),
            pending_operators_};
  }

 private:
  void close_graph() {
    if (pending_operators_ == 0) return;
    ++graph_cuts_;
    graphs_.insert(pending_graph_);
    pending_graph_ = 0;
    pending_operators_ = 0;
  }

  std::mutex mutex_;
  bool lazy_ = false;
  int64_t operators_ = 0, host_reads_ = 0, graph_cuts_ = 0, pending_operators_ = 0;
  size_t pending_graph_ = 0;
  std::unordered_set<size_t> graphs_;
};

// Singletons live on the heap and are never freed, as tensors outlive static destructors.
inline Counters& counters() {
  static auto* instance = new Counters;
  return *instance;
}

}  // namespace simulator
