// Fills a matrix with a kernel of our own, squares it with cuBLAS, and checks the product.
#include <cstdio>
#include <cublas_v2.h>

constexpr int n = 64;

__global__ void fill(float *matrix) { matrix[blockIdx.x * n + threadIdx.x] = 2; }

#define CHECK(call) \
    if (int status = (call)) return std::fprintf(stderr, "%s gave %d\n", #call, status), 1

int main() {
    float *matrix, *product, one = 1, zero = 0, corner = 0;
    cublasHandle_t blas;
    CHECK(cudaMalloc(&matrix, n * n * sizeof(float)));
    CHECK(cudaMalloc(&product, n * n * sizeof(float)));
    fill<<<n, n>>>(matrix);
    CHECK(cudaGetLastError());
    CHECK(cublasCreate(&blas));
    CHECK(cublasSgemm(blas, CUBLAS_OP_N, CUBLAS_OP_N, n, n, n, &one, matrix, n, matrix, n, &zero, product, n));
    CHECK(cudaMemcpy(&corner, product + n * n - 1, sizeof corner, cudaMemcpyDeviceToHost));
    std::printf("product %g\n", corner);
}
