// Stands in for NVIDIA's driver. TEST_NVML describes its GPUs, with a line for each:
// compute capability, total and free MiB, and the name. TEST_CUDA is the driver's CUDA version.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { NOT_SUPPORTED = 3, DRIVER_NOT_LOADED = 9 };

typedef struct {
    int major, minor;
    unsigned long long total, free;
    char name[64];
} Card;

static Card card_at(size_t number) {
    Card card = {0};
    const char *line = getenv("TEST_NVML");
    while (line && --number) line = strchr(line + 1, '\n');
    if (line)
        sscanf(line, "%d.%d %llu %llu %63[^\n]", &card.major, &card.minor, &card.total, &card.free,
               card.name);
    return card;
}

static int cuda_version(void) { return atoi(getenv("TEST_CUDA") ?: "13020"); }

int nvmlInitWithFlags(unsigned flags) { return getenv("TEST_NVML") ? 0 : DRIVER_NOT_LOADED; }
int nvmlShutdown(void) { return 0; }
int nvmlSystemGetCudaDriverVersion(int *version) { return *version = cuda_version(), 0; }

int nvmlSystemGetDriverVersion(char *text, unsigned size) {
    return snprintf(text, size, "%d.1", cuda_version() / 22), 0;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    for (*count = 0; card_at(*count + 1).major;) ++*count;
    return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, size_t *handle) { return *handle = index + 1, 0; }

int nvmlDeviceGetName(size_t handle, char *text, unsigned size) {
    return snprintf(text, size, "%s", card_at(handle).name), 0;
}

int nvmlDeviceGetCudaComputeCapability(size_t handle, int *major, int *minor) {
    return *major = card_at(handle).major, *minor = card_at(handle).minor, 0;
}

int nvmlDeviceGetMemoryInfo(size_t handle, unsigned long long sizes[3]) {
    sizes[0] = card_at(handle).total << 20, sizes[1] = card_at(handle).free << 20;
    return sizes[0] ? 0 : NOT_SUPPORTED;
}

int nvmlDeviceGetPciInfo_v3(size_t handle, struct { char text[16]; unsigned domain, bus; } *pci) {
    return pci->bus = handle, 0;
}
