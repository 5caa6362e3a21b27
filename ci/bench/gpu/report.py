"""The report, in Markdown. All text that is not ours goes in a code block, without its secrets."""

import os
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path

TAIL_LINES, _LONGEST_LINE = 80, 500
_HIDDEN = "[hidden]"
_SHORTEST_SECRET = 6  # Hiding every "1" would leave nothing to read.
_SECRET_NAME = re.compile(r"(^|[-_.])(key|token|secret|pass(word|wd)?|credentials?)($|[-_])", re.I)
_SECRET_SHAPES = (
    r"()\bhf_[A-Za-z0-9]{20,}",
    r"(?i)(bearer\s+)[\w.~+/=-]+",
    r"(://)[^/\s@]+(?=@)",
    r"(?i)([?&][\w-]*(?:signature|credential|token|key)[\w-]*=)[^&\s'\"]+",
    r"(?i)((?:(?:api|hf|access|auth|secret)[-_]?(?:key|token)|password|secret)"
    r"""['"]?\s*[=:]\s*\[?['"]?)(?!None\b|\[?hidden\])[^\s'",\])}]+""",
)
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f]")


@dataclass
class Part:
    name: str
    command: list = field(default_factory=list)
    status: str = "not finished"  # then "passed", "failed" or "skipped"
    result: str = ""
    fault: str = ""
    log: str = ""  # Its end is shown if the part has not passed.
    scores: dict[str, float] = field(default_factory=dict)  # a server's, by workload


class Report:
    def __init__(self, path, facts, parts, flags=()):
        self.path, self.facts, self.parts = path, facts, parts
        self._secrets = sorted(_secrets(flags), key=len, reverse=True)

    def write(self):
        """Whole or not at all, since a GPU's fault can take the machine with it."""
        lines = ["# atom-plugin on a GPU", "", "| part | status |", "|---|---|"]
        lines += [f"| {part.name} | {part.status} |" for part in self.parts]
        lines += ["", "## Machine", self._block(self.facts), *self._comparison()]
        for part in self.parts:
            if part.status != "skipped":
                lines += self._section(part)
        unfinished = self.path.with_name(f"{self.path.name}.part")
        unfinished.write_text("\n".join(lines), "utf-8", "replace")
        unfinished.replace(self.path)

    def _comparison(self):
        scores = {part.name: part.scores for part in self.parts}
        ours, stock = scores.get("plugin", {}), scores.get("stock", {})
        if not ours and not stock:
            return []
        lines = ["## Speed", "", "| tokens/s | plugin | stock | ratio |", "|---|---|---|---|"]
        for name in ours | stock:
            cells = [f"{each[name]:.1f}" if name in each else "" for each in (ours, stock)]
            ratio = f"{ours[name] / stock[name]:.2f}" if all(cells) else ""
            lines.append(f"| {name} | {' | '.join(cells)} | {ratio} |")
        return [*lines, ""]

    def _section(self, part):
        lines = [f"## {part.name}: {part.status}", ""]
        texts = {
            "Command": shlex.join(map(str, part.command)),
            "Fault": part.fault,
            "Result": part.result,
        }
        for title, text in texts.items():
            lines += [f"{title}:", self._block(text)] if text.strip() else []
        if part.status != "passed" and part.log.strip():
            lines += ["The end of its log:", self._block(part.log, last=TAIL_LINES)]
        return lines

    def _block(self, text, last=0):
        # A progress bar redraws its line.
        lines = (line.rstrip("\r").rpartition("\r")[2] for line in text.strip("\n").split("\n"))
        text = self._without_secrets(_TERMINAL_CODES.sub("", "\n".join(lines)))
        lines = text.split("\n")[-last:]
        text = "\n".join(line[:_LONGEST_LINE] if last else line for line in lines)
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
        return f"\n{fence}text\n{text}\n{fence}\n"

    def _without_secrets(self, text):
        for secret in self._secrets:
            text = text.replace(secret, _HIDDEN)
        for shape in _SECRET_SHAPES:
            text = re.sub(shape, rf"\1{_HIDDEN}", text)
        home = str(Path.home())
        return text if home == "/" else re.sub(rf"(?<![\w/.]){re.escape(home)}\b", "~", text)


def is_secret(name):
    return bool(_SECRET_NAME.search(name))


def _secrets(flags):
    """The values of variables and flags that are named like one. A host may log them anywhere."""
    named = list(os.environ.items())
    for word, following in zip(flags, [*flags[1:], ""], strict=False):
        name, equals, value = word.partition("=")
        if name.startswith("-") and (equals or not following.startswith("-")):
            named.append((name, value if equals else following))
    return {value for name, value in named if is_secret(name) and len(value) >= _SHORTEST_SECRET}
