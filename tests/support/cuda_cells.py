"""A model and small workloads for a kernel with CUDA, and the peaks that nbmem and torch give for them."""

PRELUDE = """
%config NbMem.display = 'text'
import random, threading, time
from torch import nn
def ones(mib, device="cuda"):
    return torch.ones(int(mib * 2**18), device=device)
def build():
    global net, adam
    first, second = (nn.Linear(2048, 2048, bias=False, device="cuda") for _ in range(2))
    net = nn.Sequential(first, nn.ReLU(), second)
    adam = torch.optim.Adam(net.parameters())
def step(mib):
    adam.zero_grad()
    net(ones(mib).view(-1, 2048)).sum().backward()
    adam.step()
def on_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
def churn(seed):
    dice, pool = random.Random(seed), []
    for _ in range(600):
        if dice.random() < len(pool) / 40:
            pool.pop(dice.randrange(len(pool)))
        else:
            pool.append(torch.empty(int(2 ** dice.uniform(4, 25)), dtype=torch.uint8, device="cuda"))
        if dice.random() < 0.01:
            torch.cuda.empty_cache()
"""


def use_of(k, cell, device="cuda:0"):
    k.run(cell)
    use = k.report()["devices"][device]
    assert sum(use["peak_parts"].values()) == use["peak"]
    return use


def true_peak(k, body):
    """By torch. The lifetime peak is then left far higher, so that it cannot give the answer away."""
    k.run(f"torch.cuda.empty_cache()\ntorch.cuda.reset_peak_memory_stats()\n{body}")
    peak = k.value("torch.cuda.max_memory_allocated()")
    k.run(f"torch.empty({2 * peak}, dtype=torch.uint8, device='cuda')\ntorch.cuda.empty_cache()")
    return peak
