"""Our Triton kernels, as a back end on top of another. Importing this package imports Triton."""

from .backend import TritonBackend
from .kernels import IS_INTERPRETED
from .trials import check_kernels
