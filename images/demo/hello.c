/* Lists the GPUs that CUDA sees. It loads the driver at run time, so it builds and runs with no CUDA installed. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

int main(void) {
    const char *greeting = getenv("GREETING");
    puts(greeting ? greeting : "Hello");

    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    if (!driver) {
        printf("No GPU driver here (%s)\n", dlerror());
        return 0;
    }
    int (*initialise)(unsigned) = dlsym(driver, "cuInit");
    int (*get_version)(int *) = dlsym(driver, "cuDriverGetVersion");
    int (*get_count)(int *) = dlsym(driver, "cuDeviceGetCount");
    int (*get_device)(int *, int) = dlsym(driver, "cuDeviceGet");
    int (*get_name)(char *, int, int) = dlsym(driver, "cuDeviceGetName");
    if (!initialise || !get_version || !get_count || !get_device || !get_name) {
        puts("libcuda.so.1 is not a whole driver");
        return 0;
    }

    int version = 0, count = 0, error = initialise(0);
    if (error || (error = get_version(&version)) || (error = get_count(&count))) {
        printf("The driver offers this job no GPU (CUDA error %d)\n", error);
        return 0;
    }
    printf("The driver supports CUDA %d.%d\n", version / 1000, version % 1000 / 10);
    for (int index = 0; index < count; index++) {
        char name[256];
        int device;
        if (!get_device(&device, index) && !get_name(name, sizeof name, device))
            printf("GPU %d: %s\n", index, name);
    }
    return 0;
}
