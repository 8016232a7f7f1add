// What a card would wait for or compile, counted where no operator can slip past.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <unordered_set>
#include <utility>
#include <vector>

#include <c10/util/hash.h>

#include "events.h"

namespace simulator {

// Locked, not thread-local: the backward pass runs on another thread.
class Counters {
 public:
  void set_lazy(bool lazy) { lazy_ = lazy; }

  void record_operator(size_t signature, const std::string& name) {
    std::unique_lock lock(mutex_);
    ++operators_;
    const bool is_new = signatures_.insert(signature).second;
    if (lazy_) {
      ++pending_operators_;
      pending_graph_ = c10::hash_combine(pending_graph_, signature);
    } else {
      graphs_.insert(signature);  // Eager mode compiles each operator by itself.
    }
    const bool is_watched = watched_.contains(name);
    lock.unlock();
    if (is_watched && !is_new) announce("watched_operator", name);
    if (is_new) announce("new_operator", name);
    if (is_new && !lazy_) announce("new_graph");
  }

  void watch(std::string name) {
    std::lock_guard lock(mutex_);
    watched_.insert(std::move(name));
  }

  void record_host_read(const std::string& name = "synchronize", const char* kind = "host_read") {
    ++host_reads_;
    announce(kind, name);
    cut_graph();
  }

  void cut_graph() {
    if (close_graph()) announce("new_graph");
  }

  // In the order of the fields of `Counts` in counts.py.
  std::vector<int64_t> read() {
    std::lock_guard lock(mutex_);
    return {operators_, host_reads_, graph_cuts_, static_cast<int64_t>(graphs_.size()),
            pending_operators_};
  }

 private:
  // Returns whether the graph is a new one.
  bool close_graph() {
    std::lock_guard lock(mutex_);
    if (pending_operators_ == 0) return false;
    ++graph_cuts_;
    pending_operators_ = 0;
    return graphs_.insert(std::exchange(pending_graph_, 0)).second;
  }

  std::mutex mutex_;
  bool lazy_ = false;
  int64_t operators_ = 0, graph_cuts_ = 0, pending_operators_ = 0;
  std::atomic<int64_t> host_reads_ = 0;
  size_t pending_graph_ = 0;
  std::unordered_set<size_t> signatures_, graphs_;
  std::unordered_set<std::string> watched_;
};

// Singletons live on the heap and are never freed, as tensors outlive static destructors.
inline Counters& counters() {
  static auto* instance = new Counters;
  return *instance;
}

}  // namespace simulator
