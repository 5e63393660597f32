/* A stand-in for NVIDIA's driver library. */
#include <string.h>

#include "device.h"

int cuDeviceGetUuid_v2(char *uuid, int device) {
    memcpy(uuid, gpu.bus_id, 14);
    uuid[14] = device, uuid[15] = gpu.slice;
    return 0;
}
