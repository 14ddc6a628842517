// The part of CUDA's runtime that JAX 0.11's cuDNN asks about the GPU. Later ones read XLA's description instead.
#include <string.h>

// Offsets in CUDA 12's cudaDeviceProp, and numbers of its cudaDeviceAttr.
enum { MAJOR_AT = 360, CORES_AT = 388, PROPERTIES_SIZE = 1000, MAJOR_ATTRIBUTE = 75, CORES_ATTRIBUTE = 16 };

static int major, cores;

void describe(int its_major, int its_cores) { major = its_major, cores = its_cores; }

int cudaGetDevice(int *device) { return *device = 0; }

int cudaGetDeviceProperties(char *properties, int device) {
  memset(properties, 0, PROPERTIES_SIZE);
  memcpy(properties + MAJOR_AT, &major, sizeof major);
  memcpy(properties + CORES_AT, &cores, sizeof cores);
  return 0;
}

int cudaGetDeviceProperties_v2(char *properties, int device) { return cudaGetDeviceProperties(properties, device); }

int cudaDeviceGetAttribute(int *value, int attribute, int device) {
  *value = attribute == MAJOR_ATTRIBUTE ? major : attribute == CORES_ATTRIBUTE ? cores : 0;
  return 0;
}
