// Two ranks share device memory: rank 0 exports it, and rank 1 writes to it. They talk through two FIFOs.
#include <cstdio>
#include <cstdlib>

#define CHECK(call) \
    if (int status = (call)) return std::fprintf(stderr, "%s gave %d\n", #call, status), 1

int main() {
    bool is_owner = std::atoi(std::getenv("LOCAL_RANK")) == 0;
    FILE *handles = std::fopen("handles", is_owner ? "w" : "r");
    FILE *done = std::fopen("done", is_owner ? "r" : "w");
    cudaIpcMemHandle_t handle;
    void *shared;
    int value = is_owner ? 0 : 42;
    if (is_owner) {
        CHECK(cudaMalloc(&shared, sizeof value));
        CHECK(cudaIpcGetMemHandle(&handle, shared));
        std::fwrite(&handle, sizeof handle, 1, handles);
        std::fclose(handles);
        std::fgetc(done);
        CHECK(cudaMemcpy(&value, shared, sizeof value, cudaMemcpyDeviceToHost));
        std::printf("the peer wrote %d\n", value);
    } else {
        CHECK(std::fread(&handle, sizeof handle, 1, handles) != 1);
        CHECK(cudaIpcOpenMemHandle(&shared, handle, cudaIpcMemLazyEnablePeerAccess));
        CHECK(cudaMemcpy(shared, &value, sizeof value, cudaMemcpyHostToDevice));
        CHECK(cudaDeviceSynchronize());
        CHECK(cudaIpcCloseMemHandle(shared));
    }
}
