// The least that shows a working GPU: prints what one kernel wrote, or CUDA's error.
#include <cstdio>

__global__ void answer(int *value) { *value = 42; }

int main() {
    int *value, seen = 0;
    cudaError_t status = cudaMalloc(&value, sizeof seen);
    if (!status) answer<<<1, 1>>>(value), status = cudaGetLastError();
    if (!status) status = cudaMemcpy(&seen, value, sizeof seen, cudaMemcpyDeviceToHost);
    if (status) return std::printf("error %d\n", status), 1;
    std::printf("kernel wrote %d\n", seen);
}
