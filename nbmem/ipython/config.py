"""`%config NbMem`: one trait for each field of the settings."""

from __future__ import annotations

import dataclasses
import sys
import typing
from typing import Any

import traitlets
from traitlets.config import Config, Configurable

from nbmem.records.settings import Settings
from nbmem.units import parse_size


class _Size(traitlets.TraitType):  # type: ignore[type-arg]
    info_text = "a number of bytes, or a size such as '64MiB'"

    def validate(self, owner: Any, value: Any) -> int:
        try:
            count = parse_size(value) if isinstance(value, str) else int(value)
        except (ValueError, TypeError, OverflowError):
            count = -1
        if count < 0:
            self.error(owner, value)
        return count


class _Rules(traitlets.TraitType):  # type: ignore[type-arg]
    info_text = "a list of rule names"

    def validate(self, owner: Any, value: Any) -> tuple[str, ...]:
        if isinstance(value, str):
            value = value.replace(",", " ").split()
        if not isinstance(value, list | tuple | set):
            self.error(owner, value)
        for name in value:
            from nbmem.rules.catalogue import catalogue
            from nbmem.tracker.options import nearest

            if name not in catalogue():
                raise traitlets.TraitError(f"There is no rule {name!r}.{nearest(str(name), catalogue())}")
        return tuple(value)


def _trait(field: dataclasses.Field[Any], kind: Any) -> Any:
    text = field.metadata["help"]
    if typing.get_origin(kind) is typing.Literal:
        return traitlets.Enum(typing.get_args(kind), field.default, help=text).tag(config=True)
    makers: dict[Any, Any] = {
        bool: traitlets.Bool,
        float: traitlets.Float,
        int: _Size,
        tuple[str, ...]: _Rules,
    }
    return makers[kind](field.default, help=text).tag(config=True)


_KINDS = typing.get_type_hints(Settings)
NbMem: type[Configurable] = type(
    "NbMem",
    (Configurable,),
    {
        "__doc__": "nbmem's settings.",
        **{f.name: _trait(f, _KINDS[f.name]) for f in dataclasses.fields(Settings)},
    },
)


def configured(config: Config) -> Configurable:
    """A wrong value in a configuration file costs that setting, not the extension."""
    result = NbMem()
    for name, value in config.get("NbMem", {}).items():
        try:
            result.update_config(Config(NbMem=Config({name: value})))
        except traitlets.TraitError as error:
            print(f"nbmem: NbMem.{name} keeps its default. {error}", file=sys.stderr)
    return result


def settings_of(config: Configurable) -> Settings:
    return Settings(**{name: getattr(config, name) for name in _KINDS})
