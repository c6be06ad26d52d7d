"""A long monitored training with evaluation and checkpoints. Exits 1 if memory or file handles grow. Needs Linux.

python scripts/soak.py [--steps 20000]
"""

import argparse
import gc
import os
import sys
import tempfile
import weakref
from pathlib import Path

import torch
from torch import nn

import trainmon

SAMPLES = 10
ALLOWED_GROWTH_MIB = 8.0


def resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def soak(steps: int, folder: Path) -> bool:
    """Train for `steps` steps, and return whether all were recorded and no memory, handle or activation leaked."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 4))
    optimizer, truth = torch.optim.AdamW(model.parameters()), torch.randn(16, 4)
    activations: list[weakref.ref[torch.Tensor]] = []
    model[2].register_forward_hook(lambda module, args, output: activations.append(weakref.ref(output)))
    samples, survivors = [], 0

    def loss_of_a_batch() -> torch.Tensor:
        x = torch.randn(int(torch.randint(16, 64, ())), 16)
        return nn.functional.mse_loss(model(x), x @ truth + torch.randn(len(x), 4))

    with trainmon.TrainerMon({"output_dir": folder}).set_monitor(model, optimizer) as monitor:
        for step in range(1, steps + 1):
            optimizer.zero_grad()
            for _ in range(2):
                loss = loss_of_a_batch()
                loss.backward()
                monitor.log(loss=loss)
            optimizer.step()
            if step % 50 == 0:
                with torch.set_grad_enabled(step % 100 == 0):
                    monitor.log(validation=sum(loss_of_a_batch().item() for _ in range(10)))
            survivors += sum(activation() is not None for activation in activations)
            activations.clear()
            if step % max(1, steps // SAMPLES) == 0:
                checkpoint = {"model": model.state_dict(), "monitor": monitor.state_dict()}
                torch.save(checkpoint, folder / "checkpoint.pt")
                monitor.flush()
                gc.collect()
                samples.append((resident_mib(), len(list(Path("/proc/self/fd").iterdir()))))
                print(f"step {step:>7}: {samples[-1][0]:.1f} MiB, {samples[-1][1]} file handles", flush=True)

    # The first sample is taken after libraries have loaded and caches have filled.
    memory, handles = (max(column) - column[0] for column in zip(*samples, strict=True))
    recorded = len(trainmon.load(folder, kinds="scalars", names="loss"))
    print(f"{recorded} steps recorded; {survivors} activations outlived their step; {len(monitor.incidents)} incidents")
    print(f"growth after the first sample: {memory:.1f} MiB, {handles} file handles")
    return recorded == steps and not survivors and not handles and memory < ALLOWED_GROWTH_MIB


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000)
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(not soak(parser.parse_args().steps, Path(temporary)))
