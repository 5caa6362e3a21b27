// As much of HIP's runtime as AITER's launchers of assembly use. Launches go to Python.
#include <cstring>
#include <hip/hip_runtime.h>
#include <map>
#include <string>

namespace {
struct Function {
    const void *binary;
    std::string name;
};
std::map<const void *, Function> functions;
}  // namespace

extern "C" {
char emulated_arch[16];
int emulated_units, emulated_lds_bytes;
void (*emulated_launch)(const void *binary, const char *name, const unsigned *sizes,
                        const void *arguments, size_t bytes);

void *__hipRegisterFatBinary(void **wrapper) { return wrapper[1]; }
void __hipUnregisterFatBinary(void *) {}
void __hipRegisterFunction(void *binary, const void *symbol, const char *name) {
    functions[symbol] = {binary, name};
}

hipError_t hipGetFuncBySymbol(hipFunction_t *function, const void *symbol) {
    *function = reinterpret_cast<hipFunction_t>(&functions.at(symbol));
    return hipSuccess;
}

hipError_t hipModuleLaunchKernel(hipFunction_t handle, unsigned x, unsigned y, unsigned z,
                                 unsigned width, unsigned height, unsigned depth, unsigned lds,
                                 hipStream_t, void **, void **extra) {
    const Function *function = reinterpret_cast<Function *>(handle);
    const unsigned sizes[] = {x, y, z, width, height, depth, lds};
    if (!x || !y || !z) return hipErrorInvalidValue;
    emulated_launch(function->binary, function->name.c_str(), sizes, extra[1],
                    *static_cast<size_t *>(extra[3]));
    return hipSuccess;
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t *properties, int) {
    *properties = {};
    std::strcpy(properties->gcnArchName, emulated_arch);
    properties->multiProcessorCount = emulated_units;
    properties->warpSize = 64;
    return hipSuccess;
}

hipError_t hipDeviceGetAttribute(int *value, hipDeviceAttribute_t attribute, int) {
    enum { MI300X = 0x74a1 };  // the MI308X has binaries of its own
    if (attribute == hipDeviceAttributeMaxSharedMemoryPerBlock) *value = emulated_lds_bytes;
    else if (attribute == hipDeviceAttributePciChipId) *value = MI300X;
    else return hipErrorInvalidValue;
    return hipSuccess;
}

hipError_t hipMemsetAsync(void *start, int value, size_t bytes, hipStream_t) {
    std::memset(start, value, bytes);
    return hipSuccess;
}

// Only a persistent schedule needs these, and we ask for none.
hipError_t hipMalloc(void **, size_t) { return hipErrorNotSupported; }
hipError_t hipMemcpy(void *, const void *, size_t, hipMemcpyKind) { return hipErrorNotSupported; }

hipError_t hipGetDeviceCount(int *count) { return *count = 1, hipSuccess; }
hipError_t hipGetDevice(int *device) { return *device = 0, hipSuccess; }
hipError_t hipSetDevice(int) { return hipSuccess; }
const char *hipGetErrorString(hipError_t) { return "refused by the emulator"; }
}
