"""Reads what the user typed as the thing to run: a script, a `python` command, or a launcher."""

import importlib.machinery
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace

from byways._client.command import OWN_PYTHON_NAMES
from byways._client.script import Script
from byways.cluster.errors import ConfigError

_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=.*", re.DOTALL)
_PYTHON = re.compile(r"python[\d.]*")
# Python's switches, and then perhaps an option with a value, as in -uXdev. Others, such as -i and
# -V, are left for Python itself to read.
_PYTHON_OPTION = re.compile(r"-(?=.)([bBdEIOPqRsSuv]*)(?:([cmWX])(.*))?", re.DOTALL)
_SHELL_ENDINGS = (".sh", ".bash")
_IMPORT_WALL_SECONDS = 60


def read_script(words: Sequence[str], *, is_module: bool = False) -> Script:
    """Raises `ConfigError` for what could never start."""
    if is_module:
        script = Script(program=words[0], kind="module", arguments=tuple(words[1:]))
    else:
        assignments, (program, *arguments) = _split_assignments(words)
        typed = Script(
            program=program, kind="command", arguments=tuple(arguments), assignments=assignments
        )
        script = _recognized(typed)
    _check(script)
    return script


def refuse_launcher(script: Script, by: str) -> None:
    if script.kind == "command":
        raise ConfigError(
            f"{by} follows one Python's files and errors, which it cannot do through "
            f"{shlex.join([script.program, *script.arguments[:1]])}; give it the launcher's Python "
            "command, as in: -- NAME=VALUE python train.py ARGS"
        )


def _split_assignments(words: Sequence[str]) -> tuple[tuple[str, ...], Sequence[str]]:
    """An `env` with options of its own is a command like any other."""
    assignments = []
    for index, word in enumerate(words):
        has_options = "".join(words[index + 1 : index + 2]).startswith("-")
        if _ASSIGNMENT.fullmatch(word) and not os.path.isfile(word):
            assignments.append(word)
        elif word not in ("env", "/usr/bin/env") or has_options:
            return tuple(assignments), words[index:]
    raise ConfigError(
        f"{shlex.join(words)}: nothing to run; add a command, such as python train.py"
    )


def _recognized(typed: Script) -> Script:
    """Whatever is plainly one Python program runs as a script, and the rest stay commands."""
    name = typed.program
    if name in OWN_PYTHON_NAMES:
        return _python_command(typed, sys.executable)
    found = shutil.which(name, path=typed.environment(os.environ).get("PATH"))
    if found and _PYTHON.fullmatch(os.path.basename(name)):
        return _python_command(typed, os.path.abspath(found))
    if os.path.isfile(name) and os.access(name, os.R_OK):
        return _local_file(typed)
    if found is None:
        raise ConfigError(
            f"{name}: no such file to read, nor a command; valid are a Python script, -m MODULE, "
            "a python command and a shell launcher"
        )
    interpreter = _interpreter_of(found)
    if len(interpreter) == 1 and _is_own_python(interpreter[0]):  # as for a console script
        return replace(typed, program=found, kind="file")
    if os.path.basename(name) in ("bash", "sh", "zsh") and typed.arguments:
        launcher = typed.arguments[0]
        is_found = os.path.exists(launcher) or shutil.which(launcher, os.R_OK)
        if launcher.endswith(_SHELL_ENDINGS) and not is_found:
            raise ConfigError(f"{launcher}: no such file for {name} to read")
    return typed


def _local_file(typed: Script) -> Script:
    """It need be neither executable nor on PATH."""
    path = typed.program
    interpreter = _interpreter_of(path)
    if path.endswith(".py") or any("python" in word for word in interpreter):
        return replace(typed, kind="file")
    if interpreter or path.endswith(_SHELL_ENDINGS):
        program, *options = interpreter or ["bash"]
        if shutil.which(program) is None:
            raise ConfigError(f"{path} needs {program}, which is not installed")
        return replace(typed, program=program, arguments=(*options, path, *typed.arguments))
    if os.access(path, os.X_OK) and b"\0" in _first_line(path):  # a compiled program
        return replace(typed, program=os.path.abspath(path))
    return replace(typed, kind="file")


def _python_command(typed: Script, python: str) -> Script:
    options: list[str] = []
    rest = list(typed.arguments)
    script = replace(typed, kind="file", python=python)
    while rest and (match := _PYTHON_OPTION.fullmatch(rest[0])):
        switches, option, value = match.groups()
        del rest[0]
        options += [f"-{switch}" for switch in switches]
        if option and not (value or rest):
            raise ConfigError(f"{typed.program} -{option} needs a value after it")
        if option in ("c", "m"):
            rest[:0] = [value] if value else []
            script = replace(script, kind="code" if option == "c" else "module")
            break
        if option:
            options += [f"-{option}", value or rest.pop(0)]
    if not rest or (script.kind == "file" and _is_left_to_python(rest[0])):
        return typed
    return replace(
        script, program=rest[0], arguments=tuple(rest[1:]), python_options=tuple(options)
    )


def _is_left_to_python(word: str) -> bool:
    return word.startswith("-") or word.endswith((".pyc", ".pyz", ".zip")) or os.path.isdir(word)


def _check(script: Script) -> None:
    is_own = _is_own_python(script.python or sys.executable)
    is_as_here = is_own and not {"-E", "-I", "-S"} & set(script.python_options)
    if not is_as_here:
        _check_imports_byways(script)
    if script.kind == "module" and is_as_here:
        _check_module(script)
    if script.kind == "file" and not (
        os.path.isfile(script.program) and os.access(script.program, os.R_OK)
    ):
        raise ConfigError(f"{script.program}: no such file to read; valid is a Python script")


def _check_module(script: Script) -> None:
    package = script.program.split(".")[0]
    folders = [os.getcwd(), *script.environment({}).get("PYTHONPATH", "").split(os.pathsep)]
    here = package and importlib.machinery.PathFinder.find_spec(package, folders)
    if not (here or (package and importlib.util.find_spec(package))):
        raise ConfigError(
            f"-m {script.program}: no such module; valid is one that Python can import"
        )


def _check_imports_byways(script: Script) -> None:
    python = shlex.join([script.python or sys.executable, *script.python_options])
    try:
        result = subprocess.run(
            script.python_command("import byways._client.script"),
            env=script.environment(os.environ),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_IMPORT_WALL_SECONDS,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ConfigError(f"{python} does not start: {error}") from None
    if result.returncode:
        errors = re.findall(r"^(?:\w+Error|Unknown option).*", result.stderr, re.MULTILINE)
        raise ConfigError(
            f"{python} cannot import Byways ({errors[-1] if errors else 'it fails'}), so its JAX "
            "would miss the fleet; install Byways there, or type plain `python` for Byways' own"
        )


def _is_own_python(path: str) -> bool:
    """By its folder too, since every virtual environment links to the same file."""
    is_beside = os.path.dirname(path) == os.path.dirname(sys.executable)
    return is_beside and os.path.realpath(path) == os.path.realpath(sys.executable)


def _interpreter_of(path: str) -> list[str]:
    """The program in its #! line, and that program's one argument."""
    line = _first_line(path)
    return os.fsdecode(line[2:]).strip().split(maxsplit=1) if line.startswith(b"#!") else []


def _first_line(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.readline(1024)
    except OSError:
        return b""
