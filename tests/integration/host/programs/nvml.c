/* A stand-in for NVML. FAKE_GPUS has a letter for each GPU: idle, busy, full memory, exclusive or prohibited. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, DRIVER_NOT_LOADED = 9 };

static char state(void *device) { return getenv("FAKE_GPUS")[(uintptr_t)device - 1]; }

const char *who(void) { return "host"; }

int nvmlInit_v2(void) {
    fclose(fopen("nvml-was-used", "w"));
    puts("noise from NVML");
    fflush(stdout);
    return getenv("FAKE_GPUS") ? SUCCESS : DRIVER_NOT_LOADED;
}

int nvmlShutdown(void) { return SUCCESS; }

int nvmlDeviceGetCount_v2(unsigned *count) { return *count = strlen(getenv("FAKE_GPUS")), SUCCESS; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **device) { return *device = (void *)(index + 1UL), SUCCESS; }

int nvmlDeviceGetMinorNumber(void *device, unsigned *minor) { return *minor = (uintptr_t)device - 1, SUCCESS; }

int nvmlDeviceGetComputeMode(void *device, int *mode) {
    return *mode = state(device) == 'e' ? 3 : state(device) == 'p' ? 2 : 0, SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(void *device, unsigned *count, void *processes) {
    enum { INSUFFICIENT_SIZE = 7 };
    *count = state(device) == 'b';
    return *count && !processes ? INSUFFICIENT_SIZE : SUCCESS;
}

int nvmlDeviceGetMemoryInfo_v2(void *device, uint64_t memory[5]) {
    memory[1] = 80ULL << 30;
    memory[4] = state(device) == 'f' ? 70ULL << 30 : 1 << 20;
    return SUCCESS;
}
