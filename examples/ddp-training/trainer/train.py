"""Data-parallel training that can be stopped at any step, and goes on as if it never had been."""

import argparse
import hashlib
import json
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from outrider import current

SAVE_EVERY = 10


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--pause", type=float, default=0, help="seconds per step, to pass for a larger model")
    options = parser.parse_args()

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(2, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
    optimizer = torch.optim.Adam(network.parameters(), lr=0.02)
    checkpoint = (current.checkpoint_dir or Path()) / "latest.pt"
    done = restore(checkpoint, network, optimizer)
    model = DistributedDataParallel(network)
    rows = torch.tensor(json.loads(Path("data.json").read_text()))

    steps = range(done + 1, options.steps + 1)
    for step, batch in zip(steps, batches(rows, steps), strict=True):
        optimizer.zero_grad()
        loss_on(model, batch).backward()
        optimizer.step()
        time.sleep(options.pause)
        say(f"step {step}")

        # Ranks hear of a notice at different moments. One that left alone would hang the others.
        stopping = current.should_stop_together()
        if stopping or step % SAVE_EVERY == 0 or step == options.steps:
            save(checkpoint, network, optimizer, step)
        if stopping:
            break
    else:
        current.metric("loss", loss_on(network, rows).item())
        weights = json.dumps([parameter.tolist() for parameter in network.parameters()])
        say(f"weights {hashlib.sha256(weights.encode()).hexdigest()[:16]}")
    dist.barrier()
    dist.destroy_process_group()


def batches(rows, steps):
    """A batch depends only on the step and the rank, so the checkpoint needs no state of the loader's."""
    seeds = (torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank()) for step in steps)
    picks = (torch.randint(len(rows), (64,), generator=seed).tolist() for seed in seeds)
    # Forked workers inherit the way that `current` survives a scheduler's SIGTERM.
    return DataLoader(rows, batch_sampler=picks, num_workers=1, multiprocessing_context="fork")


def loss_on(model, rows):
    return torch.nn.functional.mse_loss(model(rows[:, :2]), rows[:, 2:])


def restore(checkpoint, network, optimizer):
    if not checkpoint.exists():
        return 0
    state = torch.load(checkpoint)
    network.load_state_dict(state["network"])
    optimizer.load_state_dict(state["optimizer"])
    return state["step"]


def save(checkpoint, network, optimizer, step):
    """By a rename, so that a node which dies halfway leaves the last checkpoint whole."""
    if dist.get_rank() == 0:
        draft = checkpoint.with_suffix(".draft")
        torch.save({"network": network.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, draft)
        os.replace(draft, checkpoint)
        say(f"saved {step}")


def say(text):
    if dist.get_rank() == 0:
        print(text)


if __name__ == "__main__":
    main()
