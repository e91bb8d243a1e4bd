# The public names. `__init__.py` imports each from here on first use.
from . import nn as nn, testing as testing
from .config.calibration import Calibration as Calibration
from .config.json_schema import config_schema as config_schema
from .config.resolve import load_config as load_config
from .config.schema import Config as Config
from .data.examples import Example as Example
from .data.featurizers import ArrayFeaturizer as ArrayFeaturizer, TextFeaturizer as TextFeaturizer
from .data.language import lacks_spaces as lacks_spaces
from .data.readers.markup import read_xml as read_xml
from .data.readers.reading import read_records as read_records
from .data.readers.structured import read_json as read_json
from .datasets.corpora import PublicCorpus as PublicCorpus, get_corpus as get_corpus, list_corpora as list_corpora
from .datasets.draft import draft_config as draft_config
from .distillation import Distillation as Distillation, distill as distill
from .errors import CondgenError as CondgenError, TooLong as TooLong, Unwritable as Unwritable
from .evaluation.scores import Scores as Scores, compute_metrics as compute_metrics
from .experiments.comparison import Comparison as Comparison, compare as compare
from .experiments.sweeping import SweepResult as SweepResult, sweep as sweep
from .exporting.run import export as export
from .hookspecs import Kind as Kind, Offer as Offer, hookimpl as hookimpl
from .inference.calibration import calibrate as calibrate
from .inference.endpoint import Endpoint as Endpoint
from .inference.model import Model as Model, load as load
from .inference.results import (
    Evaluation as Evaluation,
    Generation as Generation,
    Part as Part,
    TokenDetail as TokenDetail,
)
from .interfaces.decoder import Decoder as Decoder, Loss as Loss, Targets as Targets
from .interfaces.encoder import Encoder as Encoder, Memory as Memory, Slots as Slots
from .interfaces.featurizer import Arrays as Arrays, Features as Features, Featurizer as Featurizer, Label as Label
from .interfaces.grammar import Grammar as Grammar
from .interfaces.javascript import JavaScript as JavaScript
from .interfaces.language_model import ConditionalLM as ConditionalLM, State as State, Step as Step
from .interfaces.metric import FieldScore as FieldScore, Metric as Metric, Sample as Sample
from .interfaces.module import ParameterGroup as ParameterGroup
from .interfaces.optimizer import Optimizer as Optimizer
from .interfaces.preset import Preset as Preset
from .interfaces.reader import Reader as Reader, Record as Record
from .interfaces.tokens import (
    UNSPACED as UNSPACED,
    TextOptions as TextOptions,
    Token as Token,
    Tokenizer as Tokenizer,
    TokenizerOptions as TokenizerOptions,
    Vocabulary as Vocabulary,
)
from .model.task import Batch as Batch, Task as Task
from .options import Options as Options, Width as Width
from .registry import register as register
from .report.html import write_report as write_report
from .report.plot import plot_attention as plot_attention
from .search.beam import Hypothesis as Hypothesis
from .search.methods import decode as decode
from .search.rules import Hypotheses as Hypotheses
from .serving.server import serve as serve
from .textfile import read_lines as read_lines
from .training.callbacks import (
    Callback as Callback,
    TensorBoard as TensorBoard,
    Update as Update,
    Validation as Validation,
)
from .training.objectives import Objective as Objective
from .training.run import Workbench as Workbench, check as check, prepare as prepare, train as train
from .updating import UpdateResult as UpdateResult, update as update
