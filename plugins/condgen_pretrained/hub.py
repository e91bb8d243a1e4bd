"""Finds a pretrained model and tells its family. Only safetensors and JSON are read, and no remote code runs."""

import importlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, PositiveInt

import condgen

Family = Literal["encoder-decoder", "speech", "causal", "text encoder", "picture encoder"]
WRITERS = {  # the families that can write, with their classes in transformers
    "encoder-decoder": "AutoModelForSeq2SeqLM",
    "speech": "AutoModelForSpeechSeq2Seq",
    "causal": "AutoModelForCausalLM",
}
_SIZES = ("vocab_size", "max_position_embeddings", "image_size", "patch_size", "num_mel_bins", "max_source_positions")
_SETTINGS = ["*.json", "*.txt", "*.model", "*.spm", "*.jinja"]
_WEIGHTS = ["model.safetensors", "model-*.safetensors"]
# Keys with which a configuration could name code to fetch, pickled weights, or a folder of the machine that wrote it.
_UNSAFE_KEYS = ("implementation", "auto_map", "kernel", "name_or_path", "transformers_weights")
FAMILIES = (
    "Supported are encoder-decoders such as T5, BART, Marian, NLLB and Whisper; causal models such as GPT-2 and "
    "SmolLM2; and, as encoders, BERT's family, ViT and DINOv2."
)


class HubOptions(condgen.Options):
    model: str = Field(min_length=1, json_schema_extra={"format": "name-or-path"})
    """A name on the Hugging Face Hub, such as google-t5/t5-small, or a folder."""
    revision: str | None = None
    """A branch, tag or commit on the Hub; by default main."""
    lora: PositiveInt | None = None
    """Train only LoRA adapters of this rank. Given for one half of a model, it holds for both."""
    dropout: float | None = Field(default=None, ge=0, lt=1)
    """By default the model's own."""
    language: str | None = None
    """mBART and NLLB: this half's language, as a code such as de_DE or deu_Latn. Whisper's decoder: the language
    that is spoken, such as de. By default Whisper detects it for each input."""
    grow_vocabulary: bool | None = None
    """Add the characters that the training data needs and the tokenizer lacks. By default true, except under
    `train.steps: 0`."""

    def refuse(self, *names: str, meant_for: str) -> None:
        """Raises if any of these options, which can have no effect here, is set."""
        for name in names:
            if (value := getattr(self, name)) and value != type(self).model_fields[name].default:
                raise condgen.CondgenError(f"{self.model}: '{name}' is for {meant_for}. Leave it out.")


def require(module: str = "transformers") -> Any:
    """Imports a library of the extra. That takes seconds, so it waits until a pretrained model is used."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise condgen.CondgenError(
            f"This needs the 'pretrained' extra ({error}). In a clone of condgen, run: pip install \".[pretrained]\""
        ) from None


@dataclass(frozen=True)
class Architecture:
    """A model's config.json and the commit that it came from, which rebuild it without the Hub.

    Attributes:
        version: That of the transformers which first built it, if that was recorded.
        checkpoint_names: For each weight that this version renames as it loads: its name in a checkpoint.
    """

    name: str
    settings: Mapping[str, Any]
    revision: str | None
    stored_facts: Mapping[str, Any] | None = None
    version: str | None = None
    checkpoint_names: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def fetch(cls, options: HubOptions) -> tuple["Architecture", Path]:
        """The architecture of the named model, and the folder that holds its tokenizer's files."""
        if is_folder := Path(options.model).is_dir():
            options.refuse("revision", meant_for="a model on the Hub, and not for a folder")
        folder = _snapshot(options.model, options.revision, _SETTINGS)
        if (folder / "adapter_config.json").exists():
            raise condgen.CondgenError(
                f"{options.model} holds adapter_config.json, which describes a PEFT adapter. Merge it into its "
                "model (merge_and_unload), and name the result; or, if the file is left over, delete it."
            )
        if not (settings := read_settings(folder / "config.json")):
            raise condgen.CondgenError(f"{options.model} has no config.json. Name a model that transformers saved.")
        found = cls(options.model, _safe(settings), None if is_folder else folder.name)
        with require("torch").device("meta"):
            names = _checkpoint_names(found.build(None, None))
        return replace(found, version=require().__version__, checkpoint_names=names), folder

    @property
    def identity(self) -> str:
        """A key that is the same for the two halves of one model, by whichever of its names on the Hub."""
        return self.revision or self.name

    def save(self) -> dict[str, bytes]:
        stored = {"revision": self.revision, "config": self.settings, "facts": self.facts}
        stored |= {"transformers": self.version, "checkpoint_names": self.checkpoint_names}
        return {"model.json": json.dumps(stored, indent=2).encode()}

    @classmethod
    def load(cls, options: HubOptions, files: Mapping[str, bytes]) -> "Architecture":
        stored = json.loads(files["model.json"])
        recorded = stored.get("facts"), stored.get("transformers"), stored.get("checkpoint_names", {})
        return cls(options.model, _safe(stored["config"]), stored["revision"], *recorded)

    def stored_names(self, whole: Any, part: Any) -> dict[str, str]:
        """For each weight of a part of the model: the name that it has in the recorded version of transformers.

        Its inner names change between versions, and those in checkpoints do not, so the way leads through the latter.
        """
        if self.version in (None, require().__version__):
            return {}
        prefix = next(f"{name}.".lstrip(".") for name, module in whole.named_modules() if module is part)
        today, recorded = _checkpoint_names(whole), {fixed: name for name, fixed in self.checkpoint_names.items()}
        in_checkpoints = {name: today.get(prefix + name, prefix + name) for name in part.state_dict()}
        return {name: recorded.get(fixed, fixed).removeprefix(prefix) for name, fixed in in_checkpoints.items()}

    def config(self, dropout: float | None = None) -> Any:
        """A new configuration object for transformers, with any `dropout` in place of all the model's own."""
        known, kind = require().CONFIG_MAPPING, self.settings.get("model_type")
        if kind not in known or known[kind].sub_configs or "quantization_config" in self.settings:
            raise self.unsupported(f"its type, '{kind}', is composite, quantized, or needs code of its own")
        config = known[kind].from_dict(dict(self.settings))
        for key, value in config.to_dict().items() if dropout is not None else ():
            if ("dropout" in key or "pdrop" in key) and isinstance(value, float):
                setattr(config, key, dropout)
        return config

    @cached_property
    def facts(self) -> Mapping[str, Any]:
        """All that featurizers need to know of the model. It is saved, so that they load without transformers."""
        if self.stored_facts:
            return self.stored_facts
        config = self.config()
        return {"family": self._find_family()} | {key: getattr(config, key) for key in _SIZES if hasattr(config, key)}

    @property
    def family(self) -> Family:
        return self.facts["family"]

    def _find_family(self) -> Family:
        config, auto = self.config(), require("transformers.models.auto.modeling_auto")
        if hasattr(config, "mask_ratio"):
            raise self.unsupported(f"a '{config.model_type}' model hides and shuffles a picture's patches at random")
        if config.model_type == "whisper":
            return "speech"
        if config.is_encoder_decoder and config.model_type in auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES:
            return "encoder-decoder"
        if config.model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not config.is_encoder_decoder:
            return "text encoder"
        if config.model_type in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not config.is_encoder_decoder:
            return "causal"
        if all(hasattr(config, key) for key in ("image_size", "patch_size", "num_channels", "intermediate_size")) or (
            config.model_type.startswith("dinov2")
        ):
            return "picture encoder"
        raise self.unsupported(f"it is a '{config.model_type}' model")

    @property
    def has_own_head(self) -> bool:
        """Whether the output layer is untied, as in Flan-T5. transformers builds every T5 tied, even such a one."""
        return any(self.settings.get(key) is False for key in ("tie_word_embeddings", "scale_decoder_outputs"))

    def build(self, dropout: float | None, attention: str | None) -> Any:
        """The whole model, with weights that are allocated but not yet initialized."""
        config = self.config(dropout)
        with self.checking(), require("transformers.initialization").no_init_weights():
            model = self._auto_class.from_config(config, attn_implementation=attention, dtype="float32")
        model.tie_weights()
        return model

    def download(self) -> Any:
        """The whole model as transformers itself loads it."""
        if any("softcap" in key and value for key, value in self.config().to_dict().items()):
            raise self.unsupported("it caps its logits, as Gemma 2 does")  # which shows on few inputs
        is_cached = _has_weights(_snapshot(self.name, self.revision, _SETTINGS))
        folder = _snapshot(self.name, self.revision, _WEIGHTS, show_progress=not is_cached)
        if not _has_weights(folder):
            raise condgen.CondgenError(
                f"{self.name} has no model.safetensors. Other formats can run code as they load, so they are refused. "
                "Convert it, or choose another model."
            )
        with self.checking():
            model, report = self._auto_class.from_pretrained(
                folder, config=self.config(), dtype="float32", use_safetensors=True, output_loading_info=True
            )
        if missing := [key for key in report["missing_keys"] if "pooler" not in key]:
            raise condgen.CondgenError(f"{self.name} lacks weights, such as {min(missing)}. Choose another model.")
        return model.eval()

    def expect_same(self, ours: Any, theirs: Any) -> None:
        """Refuses a model for which condgen does not compute the tensor that transformers does."""
        if ours.shape != theirs.shape or not ours.cpu().allclose(theirs, rtol=1e-2, atol=1e-2):
            raise self.unsupported("its outputs here differ from those of transformers")

    def unsupported(self, cause: str) -> condgen.CondgenError:
        return condgen.CondgenError(f"The architecture of {self.name} is not supported: {cause}. {FAMILIES}")

    @contextmanager
    def checking(self) -> Iterator[None]:
        """A context in which transformers is quiet, and its errors become CondgenErrors."""
        try:
            with _quiet():
                yield
        except (condgen.CondgenError, MemoryError):
            raise
        except Exception as error:  # its errors have no common base
            raise condgen.CondgenError(
                f"{self.name} could not be loaded ({type(error).__name__}: {error!s:.300}). Its files may be "
                f"damaged, or its architecture not supported. {FAMILIES}"
            ) from None

    @property
    def _auto_class(self) -> Any:
        return getattr(require(), WRITERS.get(self.family, "AutoModel"))


def read_settings(path: Path) -> dict[str, Any]:
    """One of a model's JSON files; empty if it has none."""
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (OSError, ValueError, TypeError) as error:
        raise condgen.CondgenError(f"{path} cannot be read ({error}). Fetch or save the model again.") from None


def _checkpoint_names(model: Any) -> dict[str, str]:
    """The names under which transformers would save weights, where they differ from its inner ones."""
    weights = model.state_dict()
    saved = require("transformers.core_model_loading").revert_weight_conversion(model, weights)
    names = {id(tensor): name for name, tensor in saved.items()}
    return {name: names[id(tensor)] for name, tensor in weights.items() if names.get(id(tensor), name) != name}


def _safe(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if not any(word in key for word in _UNSAFE_KEYS)}


def _has_weights(folder: Path) -> bool:
    return any(file for pattern in _WEIGHTS for file in folder.glob(pattern))


@contextmanager
def _quiet() -> Iterator[None]:
    """Silences the warnings of transformers, and its progress bars together with those of the Hub."""
    logging = require("transformers.utils.logging")
    verbosity, had_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bar:
            logging.enable_progress_bar()


def _snapshot(name: str, revision: str | None, patterns: list[str], *, show_progress: bool = False) -> Path:
    """The model's own folder, or the Hub's cache of its files that match."""
    require()
    if Path(name).is_dir():
        return Path(name)
    hub, errors = require("huggingface_hub"), require("huggingface_hub.errors")
    try:
        with nullcontext() if show_progress else _quiet():
            folder = hub.snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"])
    except Exception as error:  # its network errors have no common base
        status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
        if isinstance(error, errors.GatedRepoError):
            cause = f"is gated. Accept its terms at https://huggingface.co/{name}, and run 'hf auth login'"
        elif isinstance(error, errors.RevisionNotFoundError):
            cause = f"has no revision '{revision}'. Check it"
        elif isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) or status in (401, 403, 404):
            cause = (
                "is no folder, and no model that the Hugging Face Hub offers you. Check the name, which reads like "
                "google-t5/t5-small; for a private model, run 'hf auth login'"
            )
        else:
            cause = (
                f"could not be fetched from the Hugging Face Hub ({type(error).__name__}). Check the network, or "
                "name a folder that holds the model"
            )
        raise condgen.CondgenError(f"The model '{name}' {cause}.") from None
    return Path(folder)
