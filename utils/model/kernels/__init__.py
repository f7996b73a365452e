import os

# The kernels are tuned with fused multiply-adds. Triton 3.9 warns that it will stop making them by default.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
