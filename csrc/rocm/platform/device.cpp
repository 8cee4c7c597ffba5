#include "platform/device.h"

#include <map>
#include <memory>
#include <mutex>

#include "platform/launch_list.h"
#include "platform/launch_log.h"

namespace vllm_rocm {
namespace {

bool is_built(const std::string& name) {
  return (" " + std::string(built_archs()) + " ").find(" " + name + " ") != std::string::npos;
}

Device describe(int index) {
  const vendor::Facts facts = vendor::query(index);
  Device device{index, facts.arch_name.substr(0, facts.arch_name.find(':')), std::nullopt};
  const Arch* arch = find_arch(device.arch_name);
  if (arch && is_built(device.arch_name)) {
    device.arch = *arch;
    device.arch->compute_units = facts.multiprocessors * arch->cus_per_multiprocessor;
  }
  return device;
}

// Some HIP releases load a library's code for no card once they meet a card that it has none for.
std::string unbuilt_cards_advice() try {
  const int count = vendor::device_count();
  for (int index = 0; index < count; ++index) {
    if (const Device& device = device_at(index); !device.arch && device.arch_name.starts_with("gfx")) {
      return concat(". GPU ", index, " is ", device.arch_name,
                    ", which vllm_rocm was not built for, and that can stop ",
                    "its kernels on the others too. Add it to PYTORCH_ROCM_ARCH, or hide it with HIP_VISIBLE_DEVICES");
    }
  }
  return "";
} catch (const std::runtime_error&) {
  return "";  // The launch's own error matters more.
}

class DeviceScope {
 public:
  explicit DeviceScope(int device) : before_(vendor::current_device()), switched_(before_ != device) {
    if (switched_) {
      vendor::set_device(device);
    }
  }
  ~DeviceScope() {
    try {
      if (switched_) {
        vendor::set_device(before_);
      }
    } catch (const std::exception&) {
      // Only a broken context fails here, and the next call on it reports that.
    }
  }

 private:
  int before_;
  bool switched_;
};

}  // namespace

const char* built_archs() { return VLLM_ROCM_ARCHS; }

const Device& device_at(int index) {
  static std::mutex mutex;
  static std::map<int, Device> devices;
  const std::lock_guard lock(mutex);
  const auto known = devices.find(index);
  return known != devices.end() ? known->second : devices.emplace(index, describe(index)).first->second;
}

void launch_entry(const void* entry, const Geometry& geometry, const Queue& queue, void** arguments) {
  const DeviceScope scope(queue.device);
  try {
    vendor::launch(entry, grid_of(geometry), geometry, queue.stream, arguments);
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(error.what() + unbuilt_cards_advice());
  }
}

Graph::Graph(const LaunchList& launches) : launches_(launches) {
  const DeviceScope scope(launches.at(0).queue.device);
  const std::unique_ptr<void, decltype(&vendor::delete_graph)> graph(vendor::new_graph(), vendor::delete_graph);
  void* node = nullptr;
  for (const RecordedLaunch& launch : launches) {
    const auto blocks = static_cast<uint32_t>(launch.geometry.blocks);
    const void* arguments[] = {launch.args.data(), &blocks};
    node = vendor::add_node(graph.get(), node, launch.entry, grid_of(launch.geometry), launch.geometry,
                            const_cast<void**>(arguments));
  }
  executable_ = vendor::instantiate(graph.get());
}

Graph::~Graph() { vendor::delete_executable(executable_); }

void Graph::start(void* stream) const {
  LaunchLog& log = launch_log();
  if (log.mode != LogMode::kRecordWithoutRunning) {
    const DeviceScope scope(launches_[0].queue.device);
    vendor::start_executable(executable_, stream);
  }
  if (log.mode != LogMode::kOff) {
    for (const RecordedLaunch& launch : launches_) {
      log.add(*launch.kernel, launch.geometry, -1);
    }
  }
}

}  // namespace vllm_rocm
