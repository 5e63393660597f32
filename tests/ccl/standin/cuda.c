/* A stand-in for NVIDIA's driver library. */
#include <stdio.h>

#include "device.h"

int cuDeviceGetUuid_v2(char *uuid, int device) {
    snprintf(uuid, 16, "%d%.12s%d", device % 10, gpu.bus_id, gpu.slice % 10);
    return 0;
}
