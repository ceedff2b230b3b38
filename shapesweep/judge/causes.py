"""One cause for a failure, from the words of its messages. Error codes mislead, so they are not used."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shapesweep.store.statuses import Cause, How
from shapesweep.store.trials import Failure

# Lines that follow from an earlier error, or that come with builds that succeed.
_NOISE = re.compile(
    r"Assertion engine != nullptr|Not all shapes are specified|no optimization profile has been defined"
    r"|catchCudaError.*(driver version is insufficient|no CUDA-capable device)"
    r"|Skipping tactic|While parsing node number"
    r"|--- (Begin|End) node ---|outside the range of INT32 was clamped"
)

# The first that matches wins: an unsupported operator can arrive as an assertion, for one.
_CAUSES: dict[Cause, str] = {
    "out_of_memory": r"OutOfMemory|[Oo]ut.of.memory|insufficient (workspace|memory)|within workspace limit"
    r"|bad_alloc|MemoryError|Failed to allocate|[Uu]nable to allocate|bad allocation"
    r"|Cannot allocate memory|Available memory of",
    "unsupported_op": r"has no runners|Plugin not found|No importer registered|UNSUPPORTED_NODE|NOT_IMPLEMENTED"
    r"|not a registered function|getPluginCreator could not|operators are not supported|INTERNAL_ERROR.*Op type",
    "no_implementation": r"Could not find any implementation",
    "volume_limit": r"volume exceeds",
    "no_driver": r"driver version is insufficient|CUDA initialization failure",
    "gpu_refused": r"cannot run on this GPU",
    "cancelled": r"BuildCanceled",
    "unsupported_precision": r"getFlag\(BuilderFlag",
    "invalid_profile": r"MIN<=OPT<=MAX|missing values for shape input",
    "invalid_shape": r"violate shape constraints|not self-consistent|[Dd]imension mismatch|dimensions not compatible"
    r"|does not satisfy any optimization|must be conformable|reshape (would change|changes) volume|Shape Error"
    r"|analyzeShapes|shapeMachine|dimensions with this name|is smaller than K|must be equal for concat"
    r"|follow broadcast rules|must have (the )?same dimensions|out of bounds access|-1 has no solution",
    "cuda_error": r"Cuda Runtime|CUDA error|Cuda Driver",
    "internal_assert": r"Assertion .*failed|CHECK\w*\(.*failed|MyelinCheckException|Check failed",
    "compiler_error": r"Myelin|Internal ?Error",
}
_DEATHS: dict[How, Cause] = {"crashed": "crash", "timeout": "timeout", "memory": "out_of_memory"}
_NODE = re.compile(
    r"for node \{?(?:ForeignNode\[)?(.+?)(?:\]\}|\.\)| due to)|\bI\w+Layer (\S+?):|Name:'(.+?)'"
    r"|(?:constraints:|consistent\.|Error \() ?([^\s(]+): |(\S+) has no runners"
)
_WRAPPING = re.compile(
    r"^.*?Error Code \d+: (?:[A-Za-z ]+ \()?|\s*\bIn \S+ at /\S+?:\d+|\s*Instruction: .*|\[\w+\.(?:h|cpp):\d+: \S+\] ",
    re.DOTALL,
)
_ORT_WRAPPING = re.compile(
    r"^\[ONNXRuntimeError\] : \d+ : \w+ : (Non-zero status code returned while running )?"
    r"|Load model from .*? failed:|\S+\.(h|cc):\d+ (.* was false\.|[\w:]+\(.*?&\)|\w+)",
    re.DOTALL,
)
_ASIDE = re.compile(r"\n.*CUDA driver version is insufficient.*")
_LONGEST = 400


@dataclass(frozen=True)
class Diagnosis:
    cause: Cause
    node: str
    message: str


def classify(message: str) -> Cause | None:
    """None for noise."""
    if _NOISE.search(message):
        return None
    return next(
        (cause for cause, words in _CAUSES.items() if re.search(words, message, re.DOTALL)), "unknown"
    )


def diagnose(failure: Failure, nodes: Mapping[str, str] | None = None) -> Diagnosis:
    """`nodes` maps the model's node and tensor names to node names."""
    # The parser appends what was logged meanwhile, such as the want of a driver.
    messages = (_ASIDE.sub("", each) for each in failure.messages)
    telling = [(message, cause) for message in messages if (cause := classify(message))]
    message, cause = next(
        (pair for pair in telling if pair[1] != "unknown"),
        telling[0] if telling else ("".join(failure.messages[:1]), "unknown"),
    )
    if failure.how != "refused":
        message = failure.messages[0] if failure.messages else ""
        if failure.how != "crashed" or cause not in ("out_of_memory", "internal_assert"):
            cause = _DEATHS[failure.how]
    if failure.stage == "convert":
        cause = "conversion"
    return Diagnosis(cause, _node([message, *(text for text, _ in telling)], nodes or {}), tidy(message))


def _node(messages: Sequence[str], nodes: Mapping[str, str]) -> str:
    for message in messages:
        named = _NODE.search(message)
        guess = next(filter(None, named.groups()), "") if named else ""
        # Short names such as "x" or "12" also occur by chance, so they count only where a name is due.
        words = [
            guess,
            *(word for word in re.split(r"[\s,()\[\]{}'\"=]+|\.\.\.", message) if _distinctive(word)),
        ]
        for word in words:
            word = word.rstrip(":.;")
            # TensorRT numbers the layers that it makes of one node.
            for name in (word, re.sub(r"_\d+$", "", word)):
                if name in nodes:
                    return nodes[name]
        if guess:
            return guess
    return ""


def _distinctive(word: str) -> bool:
    return len(word) > 3 and bool(re.search(r"[_/]|[A-Za-z]\d", word))


def tidy(message: str) -> str:
    """On one line, without the library's prefixes and source locations."""
    text = " ".join(_WRAPPING.sub("", _ORT_WRAPPING.sub("", message)).split())
    text = re.sub(r"^(\w+) node\. Name:('.*?') Status Message:", r"\1 \2:", text)
    if text.count(")") > text.count("("):
        text = text.removesuffix(")").strip()
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST // 2]} ... {text[-_LONGEST // 2 :]}"
