"""How a configuration names a component."""

from pathlib import Path
from typing import Any

from pydantic import ConfigDict, Field, PositiveFloat, model_validator

from condgen.errors import CondgenError
from condgen.hookspecs import Kind
from condgen.options import WIDTH_FORMAT, Options, validate
from condgen.registry import registry


class Choice(Options):
    """A component's name, with its options beside it."""

    model_config = ConfigDict(extra="allow")
    type: str

    @model_validator(mode="before")
    @classmethod
    def _bare_name(cls, value: Any) -> Any:
        return {"type": value} if isinstance(value, str) else value

    def load(self, kind: Kind) -> tuple[Any, Any]:
        """The component's class and its checked options."""
        component = registry.find(kind, self.type).load()
        return component, validate(component.Options, self.model_extra, owner=self.type)


class Module(Choice):
    """An encoder or a decoder. These keys stand beside its component's own options."""

    model_config = ConfigDict(serialize_by_alias=True)

    origin: Path | None = Field(default=None, alias="from")
    """A saved model to start from. The type, options, vocabulary and weights are then its module's."""
    from_module: str | None = None
    """That module's name. By default this one's, or else the only one of its kind."""
    freeze: bool = False
    """Leave the weights as they start."""
    learning_rate: PositiveFloat | None = None
    """The peak learning rate for this module, in place of `train.learning_rate`."""
    vectors: Path | None = None
    """A word2vec or GloVe text file to start the word embeddings from."""


MODULE_KEYS = [field.alias or name for name, field in Module.model_fields.items()]


def width_option(kind: Kind, choice: Choice) -> str | None:
    """The name of the component's option of the type `Width`, if it has one."""
    fields = registry.find(kind, choice.type).load().Options.model_fields
    return next((name for name, field in fields.items() if field.json_schema_extra == WIDTH_FORMAT), None)


def options_of(component: Any) -> type[Options]:
    """A component's `Options` class. Raises if a configuration could not set them."""
    options = component.Options
    if not (isinstance(options, type) and issubclass(options, Options)):
        raise CondgenError(f"{component.__name__}.Options must derive from condgen.Options.")
    by_kind = {"encoder": MODULE_KEYS, "decoder": MODULE_KEYS, "tokenizer": []}
    reserved = by_kind.get(getattr(component, "kind", ""), ["type"])
    if taken := {field.alias or name for name, field in options.model_fields.items()} & set(reserved):
        raise CondgenError(
            f"{component.__name__} has an option '{min(taken)}', a key that condgen reads itself. Rename it."
        )
    return options
