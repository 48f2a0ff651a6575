// A stand-in for libcuda on a node whose cards get faster along the bus. $BUSES lists their addresses in bus order.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static char *buses[16];
static int count, visible[16], shown;

int cuInit(unsigned flags) {
    for (char *bus = strtok(strdup(getenv("BUSES")), " "); bus; bus = strtok(NULL, " ")) buses[count++] = bus;
    for (char *item = strtok(strdup(getenv("CUDA_VISIBLE_DEVICES")), ","); item; item = strtok(NULL, ","))
        visible[shown++] = count - 1 - atoi(item);
    return flags;
}

int cuDeviceGet(int *device, int ordinal) {
    *device = ordinal;
    return ordinal < shown ? 0 : 101;
}

int cuDeviceGetPCIBusId(char *text, int size, int device) {
    snprintf(text, size, "%s", buses[visible[device]]);
    return 0;
}
