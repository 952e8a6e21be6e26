#include "cudnn/deviceless_cudnn.h"

#include <cudnn.h>
#include <dlfcn.h>

#include <bit>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <utility>

namespace preftune::cuda {
namespace {

using Descriptor = cudnnBackendDescriptor_t;
using Attributes = std::map<cudnnBackendAttributeName_t, std::vector<int64_t>>;  // Integers and addresses

DevicelessCudnn state;
cudaStream_t current_stream = nullptr;
std::map<Descriptor, Attributes> attributes;
std::map<int64_t, Attributes> tensors;  // By id, from the latest graph that has it.
std::map<int64_t, int64_t> offsets_ids;

[[noreturn]] void give_up(const char* message) {
  std::fprintf(stderr, "%s\n", message);
  std::abort();
}

void* real_function(const char* name) {
  static void* library = dlopen(PREFTUNE_REAL_CUDNN, RTLD_NOW | RTLD_LOCAL);
  void* function = library == nullptr ? nullptr : dlsym(library, name);
  if (function == nullptr) give_up(dlerror());
  return function;
}

#define REAL(name) (reinterpret_cast<decltype(&(name))>(real_function(#name)))

// In the form of CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION.
std::string description(int architecture) {
  const std::string common = R"("maxGridSize": [2147483647, 65535, 65535], "maxBlockSize": [1024, 1024, 64],
      "regsPerBlock": 65536, "warpSize": 32, "maxSharedMemoryPerBlock": 49152, "maxSharedMemoryPerBlockOptin": 232448,
      "reservedSharedMemoryPerBlock": 1024, "maxRegistersPerSM": 65536, "maxCtasPerSM": 32, "maxThreadsPerBlock": 1024,
      "maxThreadsPerSM": 2048, "pciDeviceId": 0, "isTccDriver": 0, "supportCoopLaunch": 1, "cudaDeviceId": 0,
      "driverVer": 13000, "oversizedSharedMemoryPerBlock": 0)";
  const char* h100 = R"("deviceName": "NVIDIA H100 80GB HBM3", "deviceVer": 900, "multiProcessorCount": 132,
      "totalGlobalMem": 85000000000, "smClockRateKHz": 1980000, "memClockRateKHz": 2619000, "l2CacheSize": 52428800,
      "memoryBusWidth": 5120)";
  const char* b200 = R"("deviceName": "NVIDIA B200", "deviceVer": 1000, "multiProcessorCount": 148,
      "totalGlobalMem": 191000000000, "smClockRateKHz": 1965000, "memClockRateKHz": 3996000, "l2CacheSize": 132644864,
      "memoryBusWidth": 7680)";
  return "{" + common + ", " + (architecture == 90 ? h100 : b200) + "}";
}

cudnnStatus_t name_the_gpu(Descriptor descriptor, cudnnBackendAttributeName_t attribute) {
  static std::map<int, Descriptor> gpus;
  Descriptor& gpu = gpus[state.architecture];
  if (gpu == nullptr) {
    const std::string json = description(state.architecture);
    if (REAL(cudnnBackendCreateDescriptor)(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR, &gpu) != CUDNN_STATUS_SUCCESS ||
        REAL(cudnnBackendSetAttribute)(gpu, CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, CUDNN_TYPE_CHAR,
                                       std::ssize(json), json.c_str()) != CUDNN_STATUS_SUCCESS ||
        REAL(cudnnBackendFinalize)(gpu) != CUDNN_STATUS_SUCCESS) {
      give_up("cuDNN refuses the GPU's description. With CUDNN_LOGLEVEL_DBG=1 CUDNN_LOGDEST_DBG=stderr it says why.");
    }
  }
  return REAL(cudnnBackendSetAttribute)(descriptor, attribute, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1,
                                        static_cast<const void*>(&gpu));
}

template <class Pointer = const void*>
Pointer address(int64_t bits) {
  return std::bit_cast<Pointer>(bits);
}

void remember_tensor(const Attributes& tensor) {
  const int64_t id = tensor.at(CUDNN_ATTR_TENSOR_UNIQUE_ID).front();
  tensors[id] = tensor;
  offsets_ids.erase(id);
  if (const auto offsets = tensor.find(CUDNN_ATTR_TENSOR_RAGGED_OFFSET_DESC); offsets != tensor.end()) {
    offsets_ids[id] =
        attributes.at(address<Descriptor>(offsets->second.front())).at(CUDNN_ATTR_TENSOR_UNIQUE_ID).front();
  }
}

RecordedRun record(const Attributes& pack) {
  const std::vector<int64_t>& ids = pack.at(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
  std::map<int64_t, const void*> addresses;
  for (size_t i = 0; i < ids.size(); ++i)
    addresses[ids[i]] = address(pack.at(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS)[i]);

  RecordedRun run{.workspace = address(pack.at(CUDNN_ATTR_VARIANT_PACK_WORKSPACE).front()), .stream = current_stream};
  for (const auto& [id, data] : addresses) {
    run.tensors[data] = {.extents = tensors.at(id).at(CUDNN_ATTR_TENSOR_DIMENSIONS),
                         .strides = tensors.at(id).at(CUDNN_ATTR_TENSOR_STRIDES),
                         .offsets = offsets_ids.contains(id) ? addresses.at(offsets_ids[id]) : nullptr};
  }
  return run;
}

}  // namespace

DevicelessCudnn* deviceless_cudnn() { return &state; }

extern "C" {

size_t cudnnGetVersion() { return state.claimed_version != 0 ? state.claimed_version : REAL(cudnnGetVersion)(); }

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  if (!state.starts) return CUDNN_STATUS_NOT_INITIALIZED;
  *handle = reinterpret_cast<cudnnHandle_t>(&state);
  ++state.handles;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t /*handle*/) {
  --state.handles;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t /*handle*/, cudaStream_t stream) {
  current_stream = stream;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetStream(cudnnHandle_t /*handle*/, cudaStream_t* stream) {
  *stream = current_stream;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type, Descriptor* descriptor) {
  const cudnnStatus_t status = REAL(cudnnBackendCreateDescriptor)(type, descriptor);
  if (status == CUDNN_STATUS_SUCCESS) attributes[*descriptor].clear();
  return status;
}

cudnnStatus_t cudnnBackendSetAttribute(Descriptor descriptor, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count, const void* values) {
  if (type == CUDNN_TYPE_HANDLE) return CUDNN_STATUS_SUCCESS;
  if (type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_VOID_PTR || type == CUDNN_TYPE_BACKEND_DESCRIPTOR) {
    std::vector<int64_t>& kept = attributes[descriptor][name];
    kept.resize(count);
    if (count > 0) std::memcpy(kept.data(), values, count * sizeof(int64_t));
  }
  return REAL(cudnnBackendSetAttribute)(descriptor, name, type, count, values);
}

cudnnStatus_t cudnnBackendFinalize(Descriptor descriptor) {
  // These three kinds of descriptor ask the handle about its GPU, unless they are given a description.
  for (const auto& [mark, gpu] : {std::pair{CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, CUDNN_ATTR_ENGINEHEUR_DEVICEPROP},
                                  {CUDNN_ATTR_ENGINE_OPERATION_GRAPH, CUDNN_ATTR_ENGINE_DEVICEPROP},
                                  {CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP}}) {
    if (!attributes[descriptor].contains(mark)) continue;
    if (const cudnnStatus_t status = name_the_gpu(descriptor, gpu); status != CUDNN_STATUS_SUCCESS) return status;
  }
  if (attributes[descriptor].contains(CUDNN_ATTR_TENSOR_UNIQUE_ID)) remember_tensor(attributes[descriptor]);
  return REAL(cudnnBackendFinalize)(descriptor);
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t /*handle*/, Descriptor /*plan*/, Descriptor pack) {
  if (!state.runs) return CUDNN_STATUS_EXECUTION_FAILED;
  state.last_run = record(attributes.at(pack));
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendGetAttribute(Descriptor descriptor, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t room, int64_t* count, void* values) {
  return REAL(cudnnBackendGetAttribute)(descriptor, name, type, room, count, values);
}

cudnnStatus_t cudnnBackendDestroyDescriptor(Descriptor descriptor) {
  return REAL(cudnnBackendDestroyDescriptor)(descriptor);
}

const char* cudnnGetErrorString(cudnnStatus_t status) { return REAL(cudnnGetErrorString)(status); }

void cudnnGetLastErrorString(char* message, size_t room) { REAL(cudnnGetLastErrorString)(message, room); }

}  // extern "C"

}  // namespace preftune::cuda
