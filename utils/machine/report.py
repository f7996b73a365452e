"""What a probe is asked to do, and what it found. Plain data, shared by the child and its parent."""

from dataclasses import dataclass
from typing import Literal

# Sets the probe's own lines apart from whatever the libraries print.
REPORT_MARK = "step1-probe: "
GIB = 2**30


@dataclass(frozen=True)
class MatmulShape:
    """A linear layer applied to a batch: [rows, inputs] times [inputs, outputs]."""

    rows: int
    inputs: int
    outputs: int
    bias: bool

    def __str__(self) -> str:
        bias = " with bias" if self.bias else ""
        return f"[{self.rows} x {self.inputs}] by [{self.inputs} x {self.outputs}]{bias}"


@dataclass(frozen=True)
class Report:
    """The child sends each fact as soon as it knows it, so a crash leaves the later ones unset."""

    stage: Literal["import", "start", "matmuls", "passed"] = "import"
    error: str = ""
    torch_version: str = ""
    gpu_build: bool | None = None
    built_for_cuda: str | None = None
    driver_cuda: str | None = None  # The newest CUDA that the driver serves.
    libraries: tuple[str, ...] = ()
    gpu_count: int | None = None
    name: str = ""
    capability: tuple[int, ...] = ()
    architectures: tuple[str, ...] = ()
    native_bf16: bool = False
    free_bytes: int | None = None
    total_bytes: int | None = None
    dtype: str = ""
    matmul: str = ""

    @property
    def passed(self) -> bool:
        return self.stage == "passed"

    @property
    def taken_by_others(self) -> bool:
        """Whether most of the card was in use before the probe allocated anything."""
        if self.free_bytes is None or self.total_bytes is None:
            return False
        return self.free_bytes < self.total_bytes / 2

    @property
    def memory(self) -> str:
        if self.free_bytes is None or self.total_bytes is None:
            return "too little memory is free to start CUDA"
        return f"{self.free_bytes / GIB:.1f} of {self.total_bytes / GIB:.1f} GiB are free"
