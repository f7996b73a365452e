"""Reports as a probe would send them, from healthy machines and from those that users described."""

from dataclasses import replace

from utils.machine.report import GIB, MatmulShape, Report

FOUNDING_ERROR = (
    "CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling cublasLtMatmul with transpose_mat1 1 "
    "transpose_mat2 0 m 2048 n 8192 k 2048 mat1_ld 2048 mat2_ld 2048 result_ld 2048 abcType 2 computeType 68"
)
NOT_SUPPORTED = "CUDA driver error: operation not supported"
FOUNDING_MATMUL = MatmulShape(8192, 2048, 2048, bias=True)
OWN = ("/venv/nvidia/cu13/lib/libcublas.so.13", "/venv/nvidia/cu13/lib/libcublasLt.so.13")
MIXED = (OWN[0], "/usr/local/cuda/lib64/libcublasLt.so.13.0.2.14")

HEALTHY = Report(
    stage="passed",
    torch_version="2.13.0+cu130",
    gpu_build=True,
    built_for_cuda="13.0",
    driver_cuda="13.0",
    libraries=OWN,
    gpu_count=1,
    name="NVIDIA A100",
    capability=(8, 0),
    architectures=("sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"),
    native_bf16=True,
    free_bytes=39 * GIB,
    total_bytes=40 * GIB,
    dtype="bf16",
    matmul=str(FOUNDING_MATMUL),
)


def failing(error=FOUNDING_ERROR, stage="matmuls", **facts):
    return replace(HEALTHY, error=error, stage=stage, **facts)
