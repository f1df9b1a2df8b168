"""The influence experiment, with Kronfluence's scores for the same weights beside the others."""

import functools
import pathlib
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from kronfluence import Analyzer, ScoreArguments, Task, prepare_model
from torch import nn

from experiments import _harness as lab
from experiments import influence
from experiments._digits import Batch, PyTree


class Classification(Task):
    def compute_train_loss(self, batch: Any, model: nn.Module, sample: bool = False) -> torch.Tensor:
        logits = model(batch[0])
        labels = torch.multinomial(logits.detach().softmax(-1), 1)[:, 0] if sample else batch[1]
        return nn.functional.cross_entropy(logits, labels, reduction="sum")

    def compute_measurement(self, batch: Any, model: nn.Module) -> torch.Tensor:
        """Minus the margin. It ranks examples as the loss does, and a confident query keeps its digits."""
        logits, labels = model(batch[0]), batch[1][:, None]
        return logits.scatter(1, labels, -torch.inf).logsumexp(1).sum() - logits.gather(1, labels).sum()


def twin(params: PyTree) -> nn.Module:
    modules: list[nn.Module] = []
    for layer in params:
        linear = nn.Linear(*layer["kernel"].shape)
        weights = {"weight": np.array(layer["kernel"].T), "bias": np.array(layer["bias"])}
        linear.load_state_dict({name: torch.tensor(values) for name, values in weights.items()})
        modules += [linear, nn.ReLU()]
    return nn.Sequential(*modules[:-1])


def kronfluence(folder: pathlib.Path, params: PyTree, *batches: Batch) -> Callable[[float], np.ndarray]:
    queries, data = (torch.utils.data.TensorDataset(*map(torch.tensor, batch)) for batch in batches)
    task = Classification()
    model = prepare_model(twin(params), task)
    analyzer = Analyzer(
        "digits", model, task, cpu=True, output_dir=str(folder), disable_model_save=True, disable_tqdm=True
    )
    analyzer.fit_all_factors("ekfac", data, per_device_batch_size=len(data), overwrite_output_dir=True)

    def scores(damping: float) -> np.ndarray:
        analyzer.compute_pairwise_scores(
            "scores",
            "ekfac",
            queries,
            data,
            per_device_query_batch_size=len(queries),
            per_device_train_batch_size=len(data),
            score_args=ScoreArguments(damping_factor=damping),
            overwrite_output_dir=True,
        )
        return analyzer.load_pairwise_scores("scores")["all_modules"].numpy()

    return scores


def main(options: lab.Options) -> dict[str, lab.Comparison]:
    torch.manual_seed(options.seed)
    with tempfile.TemporaryDirectory() as folder:
        return influence.main(options, {"Kronfluence": functools.partial(kronfluence, pathlib.Path(folder))})


if __name__ == "__main__":
    main(lab.command_line(__doc__))
