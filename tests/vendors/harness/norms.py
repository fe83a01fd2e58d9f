"""The float32 arithmetic of both vendors' norms, on matrices.

No beta, or no mean, makes it RMSNorm.
"""


def forward(x, gamma, beta, eps):
    x, mean = x.float(), None
    if beta is not None:
        mean = x.mean(1)
        x = x - mean[:, None]
    rstd = (x.square().mean(1) + eps).rsqrt()
    y = x * rstd[:, None] * gamma.float()
    return y if beta is None else y + beta, mean, rstd


def backward(grad, x, gamma, mean, rstd):
    grad, x, rstd = grad.float(), x.float(), rstd[:, None]
    normed = (x if mean is None else x - mean[:, None]) * rstd
    weighted = grad * gamma.float()
    grad_x = weighted - normed * (weighted * normed).mean(1, True)
    if mean is None:
        return grad_x * rstd, (grad * normed).sum(0)
    return (grad_x - weighted.mean(1, True)) * rstd, (grad * normed).sum(0), grad.sum(0)
