// A CUDA driver with no GPU behind it. cuDNN loads each kernel that it builds, and only asks that this succeeds.
#include <dlfcn.h>

enum { SUCCESS = 0, NO_DEVICE = 100, NOT_SUPPORTED = 801 };

static int succeed(void) { return SUCCESS; }

static int hand_out(void **handle) {
  *handle = (void *)succeed;  // Anything but null.
  return SUCCESS;
}

int cuInit(void) { return NO_DEVICE; }
int cuGetExportTable(void) { return NOT_SUPPORTED; }
int cuLibraryLoadData(void **library) { return hand_out(library); }
int cuLibraryGetKernel(void **kernel) { return hand_out(kernel); }
int cuKernelGetFunction(void **function) { return hand_out(function); }

int cuDriverGetVersion(int *version) {
  *version = 12090;
  return SUCCESS;
}

int cuGetErrorString(int error, const char **text) {
  *text = "there is no GPU";
  return SUCCESS;
}

int cuGetProcAddress(const char *name, void **function) {
  *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  return *function ? SUCCESS : hand_out(function);
}

int cuGetProcAddress_v2(const char *name, void **function, int version, long flags, int *status) {
  if (status) *status = SUCCESS;
  return cuGetProcAddress(name, function);
}

// cuDNN refuses a driver that lacks any of these.
#define SUCCEEDS(name) int name(void) { return SUCCESS; }
SUCCEEDS(cuArray3DCreate) SUCCEEDS(cuArray3DCreate_v2) SUCCEEDS(cuGetErrorName)
SUCCEEDS(cuCtxGetCurrent) SUCCEEDS(cuCtxGetLimit) SUCCEEDS(cuCtxPopCurrent) SUCCEEDS(cuCtxPushCurrent)
SUCCEEDS(cuDeviceGet) SUCCEEDS(cuDeviceGetCount) SUCCEEDS(cuStreamGetCtx)
SUCCEEDS(cuKernelGetAttribute) SUCCEEDS(cuKernelSetAttribute) SUCCEEDS(cuOccupancyMaxPotentialClusterSize)
SUCCEEDS(cuLaunchCooperativeKernel) SUCCEEDS(cuLaunchKernel) SUCCEEDS(cuLaunchKernelEx)
SUCCEEDS(cuLibraryLoadFromFile) SUCCEEDS(cuLibraryUnload)
SUCCEEDS(cuLinkAddData) SUCCEEDS(cuLinkComplete) SUCCEEDS(cuLinkCreate) SUCCEEDS(cuLinkDestroy)
