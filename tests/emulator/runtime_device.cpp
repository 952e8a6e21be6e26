// The CUDA runtime's device queries and errors. Each process sees one GPU of its own.
#include <fmt/format.h>
#include <mpi.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <string>
#include <utility>

#include "base/error.h"
#include "emulator/memory.h"
#include "emulator/runtime.h"

namespace preftune::emulator {
namespace {

// So few, that grids sized by the device stay small and their blocks go round their loops several times.
constexpr int kMultiprocessors = 2;
constexpr int kClockKilohertz = 1'000'000;

thread_local cudaError_t last_error = cudaSuccess;
thread_local bool device_chosen = gettid() == getpid();

cudaError_t check_ordinal(int device) {
  return device == 0 ? cudaSuccess : refuse("the only device is 0", cudaErrorInvalidDevice);
}

int read_capability(const char* variable, int otherwise) {
  const char* setting = std::getenv(variable);
  if (setting == nullptr) return otherwise;
  for (const int known : {70, 75, 80, 86, 89, 90, 100, 120}) {
    if (setting == std::to_string(known)) return known;
  }
  throw InputError("{} is \"{}\". Use 70, 75, 80, 86, 89, 90, 100 or 120.", variable, setting);
}

// As on a host with several GPUs, a rank meets the same one in every job. One with a planted fault is another GPU.
std::array<int, 2> gpu_identity() {
  if (const char* shared = std::getenv("PREFTUNE_EMULATOR_GPU")) return {-1 - std::stoi(shared), 0};
  int started = 0;
  int rank = 0;
  require(
      MPI_Initialized(&started) == MPI_SUCCESS && (started == 0 || MPI_Comm_rank(MPI_COMM_WORLD, &rank) == MPI_SUCCESS),
      "MPI tells this process's rank");
  return {rank, static_cast<int>(planted_fault())};
}

}  // namespace

void expect_device_chosen() { require(device_chosen, "a thread chooses its GPU before it uses one"); }

int compute_capability() {
  static const int capability = read_capability("PREFTUNE_EMULATOR_SM", 80);
  return capability;
}

int code_capability() {
  static const int capability = read_capability("PREFTUNE_EMULATOR_CODE", compute_capability());
  return capability;
}

Fault planted_fault() {
  static const Fault fault = [] {
    const char* setting = std::getenv("PREFTUNE_EMULATOR_FAULT");
    if (setting == nullptr) return Fault::kNone;
    if (std::strcmp(setting, "product") == 0) return Fault::kProduct;
    if (std::strcmp(setting, "unsteady") == 0) return Fault::kUnsteadyProduct;
    if (std::strcmp(setting, "no_algorithm") == 0) return Fault::kNoAlgorithm;
    if (std::strcmp(setting, "attention") == 0) return Fault::kAttention;
    if (std::strcmp(setting, "hang") == 0) return Fault::kHang;
    if (std::strcmp(setting, "no_cudnn") == 0) return Fault::kNoCudnn;
    if (std::strcmp(setting, "cudnn") == 0) return Fault::kCudnn;
    if (std::strcmp(setting, "unsteady_cudnn") == 0) return Fault::kUnsteadyCudnn;
    if (std::strcmp(setting, "stray_cudnn") == 0) return Fault::kStrayCudnn;
    throw InputError("PREFTUNE_EMULATOR_FAULT is \"{}\". Use one of those in docs/cuda.md.", setting);
  }();
  return fault;
}

int shared_bytes_limit() {
  switch (compute_capability()) {
    case 70:
      return 96 << 10;
    case 75:
      return 64 << 10;
    case 80:
      return 163 << 10;
    case 90:
    case 100:
      return 227 << 10;
    default:
      return 99 << 10;
  }
}

void report_refusal(std::string_view rule) { fmt::print(stderr, "emulator: {}\n", rule); }

cudaError_t refuse(std::string_view rule, cudaError_t status) {
  report_refusal(rule);
  return last_error = status;
}

}  // namespace preftune::emulator

using namespace preftune::emulator;

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaSuccess) return "no error";
  return error == cudaErrorMemoryAllocation ? "out of memory" : "the emulator refused the call";
}

cudaError_t cudaDriverGetVersion(int* driverVersion) {
  *driverVersion = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (visible != nullptr && *visible == '\0') return last_error = cudaErrorNoDevice;
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  device_chosen |= device == 0;
  return check_ordinal(device);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attr, const void* /*func*/) {
  if (code_capability() > compute_capability()) {
    return refuse("code for a later GPU cannot run", cudaErrorNoKernelImageForDevice);
  }
  *attr = {};
  attr->ptxVersion = code_capability();
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* prop, int device) {
  *prop = {};
  fmt::format_to(prop->name, "Emulated GPU");
  const std::array identity = gpu_identity();
  std::memcpy(prop->uuid.bytes, identity.data(), sizeof identity);
  prop->major = compute_capability() / 10;
  prop->minor = compute_capability() % 10;
  prop->multiProcessorCount = kMultiprocessors;
  prop->totalGlobalMem = kDeviceBytes;
  prop->sharedMemPerBlockOptin = shared_bytes_limit();
  return check_ordinal(device);
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attr, int device) {
  if (attr != cudaDevAttrClockRate) return refuse("this device attribute is not emulated");
  *value = kClockKilohertz;
  return check_ordinal(device);
}

// The runtime does not count a GPU as its own peer.
cudaError_t cudaDeviceCanAccessPeer(int* canAccessPeer, int device, int peerDevice) {
  *canAccessPeer = 0;
  return check_ordinal(device == 0 ? peerDevice : device);
}
