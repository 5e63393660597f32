/* The log and the parcels. FOLDER is given when this is compiled. */
#include "device.h"

#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

struct gpu gpu;

int has_fault(const char *name) { return !strcmp(gpu.fault, name); }

void note(const char *format, ...) {
    char line[512];
    int length = sprintf(line, "%d ", getpid());
    va_list values;
    va_start(values, format);
    length += vsprintf(line + length, format, values);
    va_end(values);
    line[length++] = '\n';
    int log = open(FOLDER "/log", O_WRONLY | O_APPEND | O_CREAT, 0600);
    if (write(log, line, length) != length) abort();
    close(log);
}

#define PATH_OF(variable, suffix) \
    char variable[PATH_MAX];      \
    snprintf(variable, PATH_MAX, "%s/parcels/%s%s", FOLDER, name, suffix)

void parcel_post(const char *name, const void *head, size_t head_bytes, const void *body, size_t bytes) {
    PATH_OF(path, "");
    PATH_OF(draft, ".draft");
    FILE *file = fopen(draft, "w");
    if (!file) abort();
    if (head_bytes) fwrite(head, 1, head_bytes, file);
    if (bytes) fwrite(body, 1, bytes, file);
    if (fclose(file) || rename(draft, path)) abort();
}

void *parcel_read(const char *name) {
    PATH_OF(path, "");
    int file = open(path, O_RDONLY);
    if (file < 0) return NULL;
    struct stat status;
    fstat(file, &status);
    void *content = malloc(status.st_size + 1);
    if (read(file, content, status.st_size) != status.st_size) abort();
    close(file);
    return content;
}

int parcel_exists(const char *name) {
    PATH_OF(path, "");
    return !access(path, F_OK);
}

void parcel_remove(const char *name) {
    PATH_OF(path, "");
    unlink(path);
}
