"""Finds a pretrained model and tells its family. Only safetensors and JSON are read, and no remote code runs."""

import importlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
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
    "Supported are encoder-decoders such as T5, BART, Marian and Whisper; causal models such as GPT-2 and "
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
    """All that rebuilds a model without the Hub: its config.json, and the commit that it came from."""

    name: str
    settings: Mapping[str, Any]
    revision: str | None
    stored_facts: Mapping[str, Any] | None = None

    @classmethod
    def fetch(cls, options: HubOptions) -> tuple["Architecture", Path]:
        """With the folder that holds its tokenizer's files."""
        if is_folder := Path(options.model).is_dir():
            options.refuse("revision", meant_for="a model on the Hub, and not for a folder")
        folder = _snapshot(options.model, options.revision, _SETTINGS)
        try:
            settings = json.loads((folder / "config.json").read_bytes())
        except (OSError, ValueError) as error:
            raise condgen.CondgenError(
                f"{options.model} has no readable config.json ({error}). Name a model that transformers saved."
            ) from None
        return cls(options.model, _safe(settings), None if is_folder else folder.name), folder

    @property
    def identity(self) -> str:
        """The same for the two halves of one model, by whichever of its names on the Hub."""
        return self.revision or self.name

    def save(self) -> dict[str, bytes]:
        stored = {"revision": self.revision, "config": self.settings, "facts": self.facts}
        return {"model.json": json.dumps(stored, indent=2).encode()}

    @classmethod
    def load(cls, options: HubOptions, files: Mapping[str, bytes]) -> "Architecture":
        stored = json.loads(files["model.json"])
        return cls(options.model, _safe(stored["config"]), stored["revision"], stored.get("facts"))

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

    def unsupported(self, cause: str) -> condgen.CondgenError:
        return condgen.CondgenError(f"The architecture of {self.name} is not supported: {cause}. {FAMILIES}")

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Inside, transformers is quiet, and its errors become messages."""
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
