"""Builds a `Config` from a file and options, and explains mistakes in the user's terms."""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from byways.cluster.config.schema import Config
from byways.cluster.config.section import Section, reason_for
from byways.cluster.config.tables import read_text
from byways.cluster.errors import ConfigError

DEFAULT_FILE = Path("ray_config.yaml")


@dataclass(frozen=True)
class Setting:
    """One key's value, and where the user wrote it. A value of None leaves the key alone."""

    key: str
    value: Any
    origin: str


def load_config(
    file: Path | None = None,
    overrides: Iterable[Setting] = (),
    defaults: Iterable[Setting] = (),
) -> Config:
    """Applies `defaults`, then `file` (or ./ray_config.yaml if there is one), then `overrides`."""
    if file is None and DEFAULT_FILE.exists():
        file = DEFAULT_FILE
    from_file = [] if file is None else _file_settings(file)
    chosen: dict[str, Setting] = {}
    for written in (*defaults, *from_file, *overrides):
        for setting in _leaves(written):
            _check_key(setting)
            if setting.value is not None:
                chosen[setting.key] = setting
    try:
        return Config.model_validate(_nested(chosen))
    except ValidationError as error:
        problems = (_explain(problem, chosen) for problem in error.errors())
        raise ConfigError("\n".join(problems)) from None


def _nested(settings: Mapping[str, Setting]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, setting in settings.items():
        section, _, name = key.rpartition(".")
        if section:
            tree.setdefault(section, {})[name] = setting.value
        else:
            tree[name] = setting.value
    return tree


def parse_assignment(text: str) -> Setting:
    """Reads the argument of `--set`."""
    key, equals, value = text.partition("=")
    if not equals or not key.strip() or not value.strip():
        raise ConfigError(f"--set {text}: expected KEY=VALUE, as in --set fleet.slices=2")
    return Setting(key.strip(), _parse_yaml(value, f"--set {text}"), "--set")


def read_yaml(file: Path) -> dict[Any, Any]:
    """Reads a file that holds a YAML mapping."""
    content = _parse_yaml(read_text(file), str(file))
    if not isinstance(content, dict | None):
        raise ConfigError(f"{file}: expected 'key: value' lines, found {content!r:.60}")
    return {str(key).lower(): value for key, value in (content or {}).items()}


class _Loader(yaml.SafeLoader):
    """Refuses what PyYAML would silently misread, or could be made to spend for ever on."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        event: Any = self.peek_event()  # type: ignore[no-untyped-call]
        if isinstance(event, yaml.AliasEvent):
            problem = f"*{event.anchor} is an alias; write its value out"
        elif (
            isinstance(event, yaml.ScalarEvent)
            and not event.style
            and re.fullmatch(r"0\d+|\d+(:\d+)+", event.value)
        ):
            problem = f"{event.value} would be read in base 8 or 60; drop its leading zero or colon"
        else:
            return super().compose_node(parent, index)
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value).lower() in seen:
                problem = f"the key {key.value} appears twice; keep one"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value).lower())
        return super().construct_mapping(node, deep)


def _parse_yaml(text: str, origin: str) -> Any:
    text = text.replace("\N{NO-BREAK SPACE}", " ")  # as pasted from a web page
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        fix = "; indent with spaces, not tabs" if r"'\t'" in str(error.problem) else ""
        raise ConfigError(f"{origin}{line}: not valid YAML: {error.problem}{fix}") from None
    except yaml.YAMLError:
        raise ConfigError(f"{origin}: not readable as text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{origin}: not valid YAML: {error}") from None


def _file_settings(file: Path) -> list[Setting]:
    return [Setting(str(key), value, str(file)) for key, value in read_yaml(file).items()]


def _leaves(setting: Setting) -> Iterator[Setting]:
    """Splits the setting of a whole section into one for each of its keys."""
    key = setting.key.lower()
    if isinstance(setting.value, Mapping) and key not in _keys() and "." not in key:
        for name, value in setting.value.items():
            yield Setting(f"{key}.{name}".lower(), value, setting.origin)
    else:
        yield Setting(key, setting.value, setting.origin)


def _keys() -> list[str]:
    keys = []
    for name, field in Config.model_fields.items():
        if isinstance(field.default, Section):
            keys += [f"{name}.{inner}" for inner in type(field.default).model_fields]
        else:
            keys.append(name)
    return keys


def _check_key(setting: Setting) -> None:
    keys = _keys()
    section = setting.key.partition(".")[0]
    siblings = [key for key in keys if key.startswith(f"{section}.")]
    if setting.key in keys or (siblings and setting.key == section and setting.value is None):
        return
    valid = ", ".join(siblings or Config.model_fields)
    if setting.key == section and siblings:
        raise ConfigError(f"{_quote(setting)}: {section} is a section; its keys are {valid}")
    close = [key for key in keys if key.endswith(f".{setting.key}")]
    close += difflib.get_close_matches(setting.key, keys, n=1)
    hint = f" (did you mean {close[0]}?)" if close else ""
    raise ConfigError(f"{_quote(setting)}: unknown key{hint}; valid keys are {valid}")


def _explain(error: ErrorDetails, chosen: Mapping[str, Setting]) -> str:
    path = ".".join(map(str, error["loc"])) + "."
    culprits = [
        setting
        for key, setting in chosen.items()
        if path.startswith(f"{key}.") or key.startswith(path)
    ]
    return f"{' and '.join(map(_quote, culprits))}: {reason_for(error)}"


def _quote(setting: Setting) -> str:
    return f"{setting.key} = {setting.value!r:.80} (from {setting.origin})"
