"""Has Triton build and run a kernel. It finds libcuda with `ldconfig -p`, and links against it with gcc."""

import torch


def formula(values):
    return (values.sin() * 2 + values.cos()).sum(1)


values = torch.randn(256, 256, device="cuda")
print("agrees", torch.allclose(torch.compile(formula, fullgraph=True)(values), formula(values), atol=1e-3))
