"""Conditional text generation: any encoder, any decoder, one trainer and one search.

Names are imported on first use, so that `import condgen` does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

_HOMES = {
    "config.resolve": ["load_config"],
    "config.schema": ["Config"],
    "data.examples": ["Example"],
    "data.featurizers": ["ArrayFeaturizer", "TextFeaturizer"],
    "data.reading": ["read_records"],
    "data.structured": ["read_json"],
    "errors": ["CondgenError", "TooLong"],
    "evaluation.scores": ["Scores", "compute_metrics"],
    "hookspecs": ["Kind", "Offer", "hookimpl"],
    "interfaces.decoder": ["Decoder", "Loss", "Targets"],
    "interfaces.encoder": ["Encoder", "Memory", "Slots"],
    "interfaces.featurizer": ["Arrays", "Features", "Featurizer", "Label"],
    "interfaces.language_model": ["ConditionalLM", "State", "Step"],
    "interfaces.metric": ["Metric", "Sample"],
    "interfaces.preset": ["Preset"],
    "interfaces.reader": ["Reader", "Record"],
    "interfaces.tokens": ["TextOptions", "TokenizerOptions", "Vocabulary"],
    "data.codec": ["Batch"],
    "experiments.comparison": ["Comparison", "compare"],
    "experiments.sweeping": ["SweepResult", "sweep"],
    "model.export": ["export"],
    "model.task": ["Task"],
    "training.workbench": ["Workbench", "prepare"],
    "model.results": ["Evaluation", "Generation", "TokenDetail"],
    "serving.server": ["serve"],
    "starting.corpora": ["PublicCorpus", "get_corpus", "list_corpora"],
    "starting.draft": ["draft_config"],
    "starting.schema": ["config_schema"],
    "training.tensorboard": ["TensorBoard"],
    "viewing.plot": ["plot_attention"],
    "viewing.report": ["write_report"],
    "search.rules": ["Hypotheses"],
    "model.model": ["Model", "load"],
    "options": ["Options"],
    "registry": ["register"],
    "textfile": ["read_lines"],
    "training.events": ["Callback", "Update", "Validation"],
    "training.run": ["check", "train"],
}

if TYPE_CHECKING:
    from condgen.config.resolve import load_config
    from condgen.config.schema import Config
    from condgen.data.codec import Batch
    from condgen.data.examples import Example
    from condgen.data.featurizers import ArrayFeaturizer, TextFeaturizer
    from condgen.data.reading import read_records
    from condgen.data.structured import read_json
    from condgen.errors import CondgenError, TooLong
    from condgen.evaluation.scores import Scores, compute_metrics
    from condgen.experiments.comparison import Comparison, compare
    from condgen.experiments.sweeping import SweepResult, sweep
    from condgen.hookspecs import Kind, Offer, hookimpl
    from condgen.interfaces.decoder import Decoder, Loss, Targets
    from condgen.interfaces.encoder import Encoder, Memory, Slots
    from condgen.interfaces.featurizer import Arrays, Features, Featurizer, Label
    from condgen.interfaces.language_model import ConditionalLM, State, Step
    from condgen.interfaces.metric import Metric, Sample
    from condgen.interfaces.preset import Preset
    from condgen.interfaces.reader import Reader, Record
    from condgen.interfaces.tokens import TextOptions, TokenizerOptions, Vocabulary
    from condgen.model.export import export
    from condgen.model.model import Model, load
    from condgen.model.results import Evaluation, Generation, TokenDetail
    from condgen.model.task import Task
    from condgen.options import Options
    from condgen.registry import register
    from condgen.search.rules import Hypotheses
    from condgen.serving.server import serve
    from condgen.starting.corpora import PublicCorpus, get_corpus, list_corpora
    from condgen.starting.draft import draft_config
    from condgen.starting.schema import config_schema
    from condgen.textfile import read_lines
    from condgen.training.events import Callback, Update, Validation
    from condgen.training.run import check, train
    from condgen.training.tensorboard import TensorBoard
    from condgen.training.workbench import Workbench, prepare
    from condgen.viewing.plot import plot_attention
    from condgen.viewing.report import write_report

__all__ = [
    "ArrayFeaturizer",
    "Arrays",
    "Batch",
    "Callback",
    "Comparison",
    "CondgenError",
    "ConditionalLM",
    "Config",
    "Decoder",
    "Encoder",
    "Evaluation",
    "Example",
    "Features",
    "Featurizer",
    "Generation",
    "Hypotheses",
    "Kind",
    "Label",
    "Loss",
    "Memory",
    "Metric",
    "Model",
    "Offer",
    "Options",
    "Preset",
    "PublicCorpus",
    "Reader",
    "Record",
    "Sample",
    "Scores",
    "Slots",
    "State",
    "Step",
    "SweepResult",
    "Targets",
    "Task",
    "TensorBoard",
    "TextFeaturizer",
    "TextOptions",
    "TokenDetail",
    "TokenizerOptions",
    "TooLong",
    "Update",
    "Validation",
    "Vocabulary",
    "Workbench",
    "check",
    "compare",
    "compute_metrics",
    "config_schema",
    "draft_config",
    "export",
    "get_corpus",
    "hookimpl",
    "list_corpora",
    "load",
    "load_config",
    "plot_attention",
    "prepare",
    "read_json",
    "read_lines",
    "read_records",
    "register",
    "serve",
    "sweep",
    "train",
    "write_report",
]


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"condgen.{module}"), name)
    if name in ("nn", "testing"):
        return importlib.import_module(f"condgen.{name}")
    raise AttributeError(f"module 'condgen' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
