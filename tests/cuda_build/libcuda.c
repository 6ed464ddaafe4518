// A libcuda.so.1 with no device. It adds each call to $CUDA_CALLS, with the caller's title.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { SUCCESS = 0, NOT_INITIALIZED = 3, NO_DEVICE = 100 };

static void record(const char *call) {
    char title[256] = "";
    int fd = open("/proc/self/cmdline", O_RDONLY);
    if (read(fd, title, sizeof title - 1) < 0) abort();
    close(fd);
    fd = open(getenv("CUDA_CALLS"), O_WRONLY | O_APPEND | O_CREAT, 0644);
    dprintf(fd, "%s %s\n", call, title);
    close(fd);
}

__attribute__((constructor)) static void loaded(void) { record("dlopen"); }

int cuInit(unsigned flags) {
    record("cuInit");
    return NO_DEVICE;
}

int cuDriverGetVersion(int *version) {
    record("cuDriverGetVersion");
    *version = 13000;
    return SUCCESS;
}

static int any_other(void) {
    record("other");
    return NOT_INITIALIZED;
}

// The runtime looks up every other function through this one.
int cuGetProcAddress_v2(const char *name, void **function, int version, long flags, int *status) {
    void *ours = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name);
    *function = ours ? ours : (void *)any_other;
    if (status) *status = SUCCESS;
    return SUCCESS;
}

int cuGetProcAddress(const char *name, void **function, int version, long flags, int *status) {
    return cuGetProcAddress_v2(name, function, version, flags, status);
}

// JAX asks for this. The real CUPTI overflows its stack on a driver like ours.
int cuptiGetVersion(unsigned *version) {
    *version = 139900;
    return SUCCESS;
}
