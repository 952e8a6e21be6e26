// Loads cuDNN on demand, so that the module also works on a host without it.
#include "cuda/cudnn.h"

#ifndef PREFTUNE_HAS_CUDNN

namespace preftune::cuda {

std::unique_ptr<Cudnn> load_cudnn(std::string& reason) {
  reason = "this build has no cuDNN; tools/setup adds it when it builds for sm_90 or sm_100";
  return nullptr;
}

}  // namespace preftune::cuda

#else

#include <dlfcn.h>

#include <cstdlib>
#include <exception>
#include <filesystem>
#include <sstream>

#include "base/error.h"
#include "cuda/cudnn_library.h"
#include "cuda/status.h"

namespace preftune::cuda {
namespace {

constexpr size_t kOldestVersion = 91900;
// Whole tiles. The frontend does not align the parts of its workspace, and other lengths have given NaN gradients.
constexpr int kLengthUnit = 128;

std::string dotted(size_t version) {
  return fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

// The frontend's messages can list every engine that it has tried, a line each.
std::string one_short_line(const char* message) {
  constexpr size_t kMostCharacters = 400;
  std::istringstream words(message);
  std::string line;
  for (std::string word; words >> word;) line += (line.empty() ? "" : " ") + word;
  if (line.size() > kMostCharacters) return line.substr(0, kMostCharacters) + " [...]";
  if (line.ends_with('.')) line.pop_back();
  return line;
}

int current_architecture() {
  int device = 0;
  int major = 0;
  int minor = 0;
  check(cudaGetDevice(&device), "cudaGetDevice");
  check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device), "cudaDeviceGetAttribute");
  check(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device), "cudaDeviceGetAttribute");
  return major * 10 + minor;
}

void* open_library() {
  const char* chosen = std::getenv("PREFTUNE_CUDNN_LIBRARY");
  void* library = dlopen(chosen != nullptr && *chosen != '\0' ? chosen : "libcudnn.so.9", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    throw Error("cuDNN cannot be loaded ({}); put its folder on LD_LIBRARY_PATH, or name it in PREFTUNE_CUDNN_LIBRARY",
                dlerror());
  }
  return library;
}

// cuDNN finds NVRTC in these folders, as NVIDIA's wheels lay them out. But NVRTC has no run path to its own second
// library, and finds that only if it is loaded already.
void load_nvrtc_builtins(const void* cudnn_function) {
  Dl_info cudnn;
  if (dladdr(cudnn_function, &cudnn) == 0) return;
  const std::filesystem::path beside = std::filesystem::path(cudnn.dli_fname).parent_path();
  for (const char* folder : {".", "../../cu13/lib", "../../cuda_nvrtc/lib"}) {
    std::error_code absent;
    for (const auto& file : std::filesystem::directory_iterator(beside / folder, absent)) {
      if (file.path().filename().string().starts_with("libnvrtc-builtins.so.")) dlopen(file.path().c_str(), RTLD_NOW);
    }
  }
}

// cuDNN does not check all of this itself, and may then give wrong results.
void check_shape(const RaggedShape& shape) {
  if (shape.dtype != DType::kBf16 && shape.dtype != DType::kFp16) throw Error("it takes only bf16 and fp16");
  if (shape.sequences < 1 || shape.kv_heads < 1 || shape.heads < 1 || shape.head_size < 1) {
    throw Error("the shape is empty");
  }
  if (shape.longest < 1 || shape.longest % kLengthUnit != 0) {
    throw Error("the longest sequence has {} keys, which is no multiple of {}", shape.longest, kLengthUnit);
  }
  const auto check_stride = [&](int64_t stride) {
    if (stride < int64_t{shape.heads} * shape.head_size) throw Error("tokens overlap at a stride of {}", stride);
  };
  check_stride(shape.q_stride);
  check_stride(shape.out_stride);
  if (!shape.backward) return;
  check_stride(shape.q_gradient_stride);
  check_stride(shape.out_gradient_stride);
}

class Library final : public Cudnn {
 public:
  explicit Library(int architecture) : context_{.library = open_library(), .architecture = architecture} {
    version_ = find<decltype(cudnnGetVersion)>("cudnnGetVersion")();
    if (version_ < kOldestVersion) {
      throw Error("cuDNN {} is older than {}; name a later libcudnn.so.9 in PREFTUNE_CUDNN_LIBRARY", dotted(version_),
                  dotted(kOldestVersion));
    }
    destroy_ = find<decltype(cudnnDestroy)>("cudnnDestroy");
    load_nvrtc_builtins(reinterpret_cast<const void*>(destroy_));
    const cudnnStatus_t status = find<decltype(cudnnCreate)>("cudnnCreate")(&context_.handle);
    if (status != CUDNN_STATUS_SUCCESS) {
      throw Error("cuDNN {} cannot start ({}); see whether it is built for a later CUDA than the driver's",
                  dotted(version_), find<decltype(cudnnGetErrorString)>("cudnnGetErrorString")(status));
    }
  }
  Library(const Library&) = delete;
  Library& operator=(const Library&) = delete;
  ~Library() override { static_cast<void>(destroy_(context_.handle)); }  // It fails only after an earlier fault.

  std::string version() const override { return dotted(version_); }

  std::unique_ptr<CudnnPlan> plan(const RaggedShape& shape, std::string& reason) override try {
    check_shape(shape);
    return build_cudnn_plan(context_, shape);
  } catch (const std::exception& failure) {
    reason = fmt::format("cuDNN {} has no deterministic {} pass for {} heads of {} on sm_{}: {}", version(),
                         shape.backward ? "backward" : "forward", shape.heads, shape.head_size, context_.architecture,
                         one_short_line(failure.what()));
    return nullptr;
  }

 private:
  template <class Function>
  Function* find(const char* name) const {
    void* function = dlsym(context_.library, name);
    if (function == nullptr) throw Error("the library that should be cuDNN is not: {}", dlerror());
    return reinterpret_cast<Function*>(function);
  }

  CudnnContext context_;
  size_t version_ = 0;
  decltype(cudnnDestroy)* destroy_ = nullptr;
};

}  // namespace

std::unique_ptr<Cudnn> load_cudnn(std::string& reason) try {
  const int architecture = current_architecture();
  if (architecture / 10 != 9 && architecture / 10 != 10) {
    throw Error("cuDNN has no deterministic backward pass over ragged sequences on sm_{}", architecture);
  }
  return std::make_unique<Library>(architecture);
} catch (const std::exception& failure) {
  reason = failure.what();
  return nullptr;
}

}  // namespace preftune::cuda

#endif
