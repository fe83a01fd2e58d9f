"""The Triton kernels, unchecked. Each is called like its `Backend` method, on nothing empty."""

from .activations import activation, activation_backward
from .casts import column_major, quantize
from .cross_entropy import cross_entropy_gradient, softmax_sums
from .dropout import dropout_add
from .experts import sum_slots, sum_slots_backward
from .launching import IS_INTERPRETED
from .norms import norm, norm_backward
from .rotary import rotate
