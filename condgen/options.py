"""Strict option models, and validation whose errors name the place of each key."""

from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, TypeVar, get_args

import pydantic

from condgen.errors import CondgenError, suggest

KeyPath = tuple[str | int, ...]
WIDTH_FORMAT: dict[str, Any] = {"format": "width"}
Width = Annotated[int, pydantic.Field(gt=0, json_schema_extra=WIDTH_FORMAT)]
"""The type of a module's width, for training to choose it from the data and the budget unless it is given."""


class Options(pydantic.BaseModel):
    """The options of a component. Unknown keys are errors, and a field's docstring is its help text."""

    model_config = pydantic.ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _booleans_are_not_numbers(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        if isinstance(value, bool):
            accepted = _types_in(cls.model_fields[info.field_name or ""].annotation)
            if bool not in accepted and (int in accepted or float in accepted):
                raise ValueError(f"expected a number, not {str(value).lower()}")
        return value


OptionsT = TypeVar("OptionsT", bound=pydantic.BaseModel)


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def validate(
    model: type[OptionsT],
    raw: object,
    *,
    owner: str = "",
    describe: Callable[[KeyPath], str] = dotted,
    siblings: Iterable[str] = (),
) -> OptionsT:
    """Builds `model` from `raw`, or raises a CondgenError with a line for each fault.

    `describe` words the path to a key, `owner` names whose options these are, and `siblings` are
    further keys to suggest for a misspelt one.
    """
    try:
        return model.model_validate(raw)
    except pydantic.ValidationError as failure:
        messages: dict[KeyPath, str] = {}
        for error in failure.errors():
            path = _written_path(error["loc"], raw)
            if error["type"] == "extra_forbidden":
                fields = _model_at(model, path[:-1]).model_fields
                known = [*(field.alias or name for name, field in fields.items()), *siblings]
                whose = f"an option of '{owner}'" if owner and len(path) == 1 else "a known key"
                problem = f" is not {whose}. {suggest(str(path[-1]), known)}"
            elif error["type"] == "missing":
                path, problem = error["loc"], " is missing."
            elif error["type"] == "value_error":
                problem = f": {error['ctx']['error']}."
            elif error["type"] in ("model_type", "dict_type"):
                problem = f": expected keys and values, as in {{key: value}}, not {error['input']!r:.60}."
            else:
                problem = f": {error['msg'][0].lower()}{error['msg'][1:]}, not {error['input']!r:.60}."
            messages.setdefault(path, (describe(path) + problem).removeprefix(": "))
        raise CondgenError("\n".join(messages.values())) from None


def _written_path(location: KeyPath, raw: object) -> KeyPath:
    """The part of pydantic's location that the user wrote: pydantic adds the branches of unions."""
    path = []
    for key in location:
        if (isinstance(raw, Mapping) and key in raw) or (isinstance(raw, list) and isinstance(key, int)):
            path.append(key)
            raw = raw[key]  # type: ignore[index]
    return tuple(path)


def _model_at(model: type[pydantic.BaseModel], path: KeyPath) -> type[pydantic.BaseModel]:
    for key in path:
        if field := model.model_fields.get(str(key)):
            types = _types_in(field.annotation)
            nested = (inner for inner in types if isinstance(inner, type) and issubclass(inner, Options))
            model = next(nested, model)
    return model


def _types_in(annotation: Any) -> list[Any]:
    return [annotation, *(inner for argument in get_args(annotation) for inner in _types_in(argument))]
