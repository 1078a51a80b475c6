"""Fine-tunes a small pretrained BERT under DDP, to tell topics of Python's own help apart."""

from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import allsum.torch
from benchmarks.harness.timing import medians, torch_slowest
from benchmarks.sections.torch_backend import data_parallel

MODEL, LAYERS = "sentence-transformers/all-MiniLM-L6-v2", 3
BATCH, TOKENS, TOPICS, HELD_OUT = 4, 24, 10, 400


def fetch() -> str:
    """Return the model's folder, after downloading it if need be."""
    from huggingface_hub import snapshot_download

    return snapshot_download(MODEL, allow_patterns=["config.json", "model.safetensors", "tok*"])


class Classifier(nn.Module):
    def __init__(self, folder: str) -> None:
        from transformers import BertModel, logging

        super().__init__()
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        torch.manual_seed(0)
        self.bert = BertModel.from_pretrained(
            folder, num_hidden_layers=LAYERS, add_pooling_layer=False
        ).eval()  # No dropout.
        self.bert.embeddings.word_embeddings.requires_grad_(False)
        self.head = nn.Linear(self.bert.config.hidden_size, TOPICS)

    def forward(self, passages: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(self.head(self.bert(passages).last_hidden_state.mean(1)), labels)


def passages(folder: str) -> tuple[Tensor, Tensor]:
    """Return the passages of the longest topics, shuffled, and the number of each one's topic."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    tokenizer.no_truncation()
    texts = sorted(topics.values(), key=len)[-TOPICS:]
    cut = [torch.tensor(tokenizer.encode(text).ids).unfold(0, TOKENS, TOKENS) for text in texts]
    labels = torch.cat([torch.full((len(each),), topic) for topic, each in enumerate(cut)])
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return torch.cat(cut)[order], labels[order]


class Run:
    """One copy of the model. Copies draw the same batches."""

    def __init__(self, folder: str, group: Any, compress: str | None, steps: int = 200) -> None:
        self.model = data_parallel(Classifier(folder), group)
        if compress:
            self.model.register_comm_hook(group, allsum.torch.compression_hook(compress))
        self.passages, self.labels = passages(folder)
        self.random = torch.Generator().manual_seed(dist.get_rank())
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4, fused=True)
        self.schedule = torch.optim.lr_scheduler.LinearLR(self.optimizer, 1.0, 0.0, steps)

    def step(self) -> None:
        batch = torch.randint(HELD_OUT, len(self.labels), (BATCH,), generator=self.random)
        self.optimizer.zero_grad()
        self.model(self.passages[batch], self.labels[batch]).backward()
        self.optimizer.step()
        self.schedule.step()

    @torch.no_grad()
    def held_out_loss(self) -> float:
        own = slice(dist.get_rank(), HELD_OUT, dist.get_world_size())
        loss = self.model.module(self.passages[own], self.labels[own])
        dist.all_reduce(loss, dist.ReduceOp.AVG)
        return float(loss)


def time_steps(folder: str, rounds: int) -> dict[str, float]:
    dist.init_process_group("allsum")
    start = partial(Run, folder, dist.group.WORLD)
    runs = {
        "Gloo": Run(folder, dist.new_group(backend="gloo"), None),
        "allsum, exact": start(None),
        'with `compression_hook("bf16")`': start("bf16"),
        'with `compression_hook("int8")`': start("int8"),
    }
    for run in 2 * list(runs.values()):  # DDP lays its buckets out afresh for the second step.
        run.step()
    seconds = medians({way: run.step for way, run in runs.items()}, rounds, 0.0, torch_slowest)
    dist.destroy_process_group()
    return seconds


def train(folder: str, steps: int) -> dict[str, tuple[float, float]]:
    """Return the held-out loss before and after training."""
    dist.init_process_group("allsum")
    losses = {}
    for way, compress in {"exact": None, '`compression_hook("int8")`': "int8"}.items():
        run = Run(folder, dist.group.WORLD, compress, steps)
        first = run.held_out_loss()
        for _ in range(steps):
            run.step()
        losses[way] = first, run.held_out_loss()
    dist.destroy_process_group()
    return losses
