/* The CUDA driver's virtual memory calls, on the host's. It is compiled against cuda.h, and checks its arguments. */
#include <cuda.h>
#include <stdlib.h>
#include <sys/mman.h>

#define STEP (2 << 20)
#define REQUIRE(condition) if (!(condition)) return CUDA_ERROR_INVALID_VALUE
#define HANDLE 0x123456789000ull
#define DEVICE 3

long long reserved, created, mapped;

static int is_ours(CUmemLocation location) { return location.type == CU_MEM_LOCATION_TYPE_DEVICE && location.id == DEVICE; }

static int is_plain(const CUmemAllocationProp *prop) {
    return prop->type == CU_MEM_ALLOCATION_TYPE_PINNED && is_ours(prop->location) && !prop->requestedHandleTypes &&
           !prop->win32HandleMetaData && !prop->allocFlags.compressionType && !prop->allocFlags.usage;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    *value = attribute == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED && device == DEVICE;
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t *step, const CUmemAllocationProp *prop, CUmemAllocationGranularity_flags option) {
    REQUIRE(is_plain(prop) && option == CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    *step = STEP;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t size, size_t alignment, CUdeviceptr wish, unsigned long long flags) {
    REQUIRE(size % STEP == 0 && !alignment && !wish && !flags);
    *address = (CUdeviceptr)mmap(0, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    reserved += size;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
    reserved -= size;
    return munmap((void *)address, size) ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *prop, unsigned long long flags) {
    REQUIRE(is_plain(prop) && size % STEP == 0 && !flags);
    if (size > 1ull << 32) return CUDA_ERROR_OUT_OF_MEMORY;
    *handle = HANDLE + size;
    created += size;
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    created -= handle - HANDLE;
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle handle, unsigned long long flags) {
    REQUIRE(handle == HANDLE + size && !offset && !flags);
    mapped += size;
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc *access, size_t count) {
    REQUIRE(count == 1 && is_ours(access->location) && access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    return mprotect((void *)address, size, PROT_READ | PROT_WRITE) ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
    mapped -= size;
    return mprotect((void *)address, size, PROT_NONE) ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}
