"""Trains a small convolutional network, and shows that cuDNN did the work."""

import torch

torch.manual_seed(0)
layers = [torch.nn.Conv2d(3, 32, 3), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(32 * 30 * 30, 10)]
model = torch.nn.Sequential(*layers).cuda()
optimiser = torch.optim.SGD(model.parameters(), 0.001)
images, labels = torch.randn(64, 3, 32, 32, device="cuda"), torch.randint(10, (64,), device="cuda")
losses = []
with torch.autograd.profiler.profile() as profile:
    for _ in range(5):
        optimiser.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
print("cudnn", any("cudnn_convolution" in event.name for event in profile.function_events))
print("learnt", losses[-1] < losses[0])
