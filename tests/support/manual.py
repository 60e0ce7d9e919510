"""Runs the commands in a page's `console` blocks, and checks the output that the page shows.

- A page's commands share one shell, and a folder that has `examples/` in it. A `python` block whose
  first line is `# NAME.py` is written there too.
- A command must succeed, unless the next is `echo $?`.
- `...` stands for any text within a line. On a line of its own, it stands for any lines.
- Lines of progress, blank lines and the width of spaces and rules do not count. Nor do the figures
  that depend on the machine: wall time, the cache's contents, and losses and rewards.
"""

import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from loopback_guard import guarded_environment

ROOT = Path(__file__).parents[2]
COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n", re.MULTILINE)
SCRIPT = re.compile(r"^```python\n(# (\w+\.py)\n.*?)^```", re.MULTILINE | re.DOTALL)
CONSOLE = re.compile(r"^```console\n(.*?)^```", re.MULTILINE | re.DOTALL)
PROGRESS = re.compile(r"byways: .* wall_seconds=")
MACHINE_FIGURES = re.compile(
    r"[\d.]+ \w+(?= of wall time)"
    r"|(?<=compiled: )\d+|(?<=in the cache: )\d+"
    r"|(?:(?<=loss )|(?<=reward )|(?<=loss ends at )|(?<=with no faults at ))\d+\.\d+"
)
END_OF_COMMAND = "end of the page's command, with status"


@dataclass(frozen=True)
class Example:
    command: str
    output: str


def examples_in(page):
    examples = []
    for block in CONSOLE.findall(page):
        _, *parts = COMMAND.split(block)
        examples += map(Example, parts[::2], parts[1::2])
    return examples


def shows(shown, printed):
    """Whether a page's output is a true excerpt of what its command printed."""
    pattern = ""
    for line in _lines(shown):
        if line == "...":
            pattern += r"(?:.*\n)*?"
        else:
            pattern += ".*".join(map(re.escape, line.split("..."))) + "\n"
    return re.fullmatch(pattern, "".join(f"{line}\n" for line in _lines(printed))) is not None


def check_page(path, folder):
    page = (ROOT / path).read_text()
    examples = examples_in(page)
    assert examples, f"{path} shows no command"
    shutil.copytree(ROOT / "examples", folder / "examples")
    for source, name in SCRIPT.findall(page):
        (folder / name).write_text(source)

    results = _run([example.command for example in examples], folder)
    next_commands = [*(example.command for example in examples[1:]), None]
    stale = []
    for example, (printed, status), following in zip(examples, results, next_commands, strict=True):
        has_failed = status != "0" and following != "echo $?"
        if has_failed or not shows(example.output, printed):
            stale.append(f"$ {example.command}\n{printed[-6000:]}(exit status {status})")
    assert not stale, f"{path} does not show what these print:\n\n" + "\n\n".join(stale)


def _lines(output):
    lines = (" ".join(line.split()) for line in re.sub("─+", "─", output).splitlines())
    return [MACHINE_FIGURES.sub("#", line) for line in lines if line and not PROGRESS.match(line)]


def _run(commands, folder):
    """Returns each command's output and exit status."""
    ending = f'status=$?; echo "{END_OF_COMMAND} $status"; (exit $status)'
    off_loopback = folder.with_name(f"{folder.name}-off-loopback")
    shell = subprocess.run(
        ["bash", "-c", "".join(f"{command}\n{ending}\n" for command in commands)],
        cwd=folder,
        env=guarded_environment(off_loopback) | {"PYTHONUNBUFFERED": "1"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert not off_loopback.exists(), off_loopback.read_text()
    return re.findall(rf"(.*?){END_OF_COMMAND} (\d+)\n", shell.stdout, re.DOTALL)
