"""An encoder for graphs, with an auxiliary loss. A source is {"nodes": ["a", "b"], "edges": [[0, 1]]}."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import nn

import condgen
from condgen.nn import Embedding


class GraphFeaturizer(condgen.TextFeaturizer):
    """Gives `tokens`, one for each node and an end, and `edges` [E, 2]. It saves and loads as text does."""

    def fit(self, values: Iterable[Any]) -> None:
        super().fit(map(_labels, values))

    def featurize(self, value: Any) -> condgen.Arrays:
        arrays = super().featurize(_labels(value))
        edges, nodes = value.get("edges") or [], range(len(value["nodes"]))
        if not all(isinstance(edge, list) and len(edge) == 2 and all(end in nodes for end in edge) for edge in edges):
            raise condgen.CondgenError(f"each edge must be a pair of node numbers, from 0 to {len(nodes) - 1}.")
        return arrays | {"edges": np.array(edges, np.int32).reshape(-1, 2)}

    def texts(self, value: Any) -> list[str]:
        return [f"{node} " for node in value["nodes"]] + [""]


def _labels(graph: Any) -> str:
    nodes = graph.get("nodes") if isinstance(graph, dict) else None
    if not isinstance(nodes, list) or not all(str(node).strip() for node in nodes):
        raise condgen.CondgenError("a graph needs 'nodes': a list of labels, none of them blank.")
    return "\n".join(" ".join(str(node).split()) for node in nodes)


@condgen.register("graph")
class GraphEncoder(condgen.Encoder):
    """Passes messages along and against the edges. The loss `links` asks the states to tell which edges exist."""

    class Options(condgen.Options):
        tokenizer: condgen.TokenizerOptions = condgen.TokenizerOptions(type="words", separator="\n")
        hidden: int = 128
        """The memory's width."""
        rounds: int = 2
        """Of passing messages."""

    featurizer = GraphFeaturizer

    def __init__(self, options: Options, inputs: GraphFeaturizer) -> None:
        super().__init__(width=options.hidden)
        self.embedding = Embedding(inputs.vocabulary_size, options.hidden)
        self.rounds = nn.ModuleList(nn.Linear(3 * options.hidden, options.hidden) for _ in range(options.rounds))
        self.link = nn.Linear(options.hidden, options.hidden)

    def forward(self, batch: condgen.Features) -> condgen.Memory:
        states = self.embedding(batch["tokens"])  # [B, S, D]
        ends = nn.functional.one_hot(batch["edges"], states.size(1)) * batch.masks["edges"][..., None, None]
        tails, heads = ends.to(states.dtype).unbind(2)  # [B, E, S]
        adjacent = (tails.mT @ heads).clamp(max=1)  # [B, S, S]
        for layer in self.rounds:
            states = states + layer(torch.cat([states, adjacent @ states, adjacent.mT @ states], -1)).tanh()
        logits = self.link(states) @ states.mT / self.width**0.5
        losses = nn.functional.binary_cross_entropy_with_logits(logits, adjacent, reduction="none")
        links = (losses * batch.mask[:, None] * batch.mask[:, :, None]).sum()
        return condgen.Memory(states, batch.mask, losses={"links": links})
