/* As much of libcuda.so.1 as Triton's launcher links to. A launch goes to `on_launch`, and nothing runs. */

#include <cuda.h>

void (*on_launch)(unsigned x, unsigned y, unsigned z, unsigned threads, CUstream stream, void **parameters);

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
    on_launch(config->gridDimX, config->gridDimY, config->gridDimZ, config->blockDimX, config->hStream, parameters);
    return CUDA_SUCCESS;
}

#define ANSWER(place, value) { *place = value; return CUDA_SUCCESS; }

CUresult cuCtxGetCurrent(CUcontext *context) ANSWER(context, (CUcontext)1)
CUresult cuDeviceGet(CUdevice *device, int ordinal) ANSWER(device, ordinal)
CUresult cuModuleLoadData(CUmodule *module, const void *image) ANSWER(module, (CUmodule)1)
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) ANSWER(function, (CUfunction)1)
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) ANSWER(value, 1024)
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) ANSWER(value, 48 * 1024)
CUresult cuPointerGetAttribute(void *data, CUpointer_attribute attribute, CUdeviceptr pointer)
    ANSWER((CUdeviceptr *)data, pointer)
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) ANSWER(status, CU_STREAM_CAPTURE_STATUS_NONE)

CUresult cuModuleUnload(CUmodule module) { return CUDA_SUCCESS; }

/* Linked to, but not called for these kernels. The labels keep the names apart from their prototypes. */
#define UNUSED(name) CUresult unused_##name(void) __asm__(#name); \
    CUresult unused_##name(void) { return CUDA_ERROR_NOT_SUPPORTED; }

UNUSED(cuCtxGetDevice)
UNUSED(cuCtxGetLimit)
UNUSED(cuCtxSetCurrent)
UNUSED(cuCtxSetLimit)
UNUSED(cuDevicePrimaryCtxRetain)
UNUSED(cuDriverGetVersion)
UNUSED(cuFuncSetAttribute)
UNUSED(cuFuncSetCacheConfig)
UNUSED(cuGetErrorString)
