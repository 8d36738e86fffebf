"""What each polyfill rule is for. The rules themselves need torch, and lie in `opmatrix/polyfills/`."""

from collections.abc import Iterable
from typing import NamedTuple

from opmatrix.model.records import minor_version
from opmatrix.system.errors import OpmatrixError, suggest_choices

MEASURED_RELEASES = ("2.13.0", "2.14.1", "2.15.0", "2.16.0")
"""Those on whose CPU every rule's case has been run."""


class RuleDescription(NamedTuple):
    name: str
    family: str
    failure: str
    """What goes wrong without the rule."""
    fixed_in: str = ""
    """The first measured release that does not need it."""
    opt_in: bool = False

    @property
    def source(self) -> str:
        return f"opmatrix/polyfills/{self.family}.py"

    def needed_on(self, version: str, device: str) -> bool | None:
        """None where only running the rule's case can tell."""
        if device != "cpu" or version.partition("+")[0] not in MEASURED_RELEASES:
            return None
        return not self.fixed_in or minor_version(version) < minor_version(self.fixed_in)


_FAILURES = {
    "transformers": {
        "attention": "The fused attention kernels have no forward mode and no second derivative, and can fall back.",
        "attention_fast_path": "The inference fast path of the attention layers has no derivatives or batching rule.",
        "causal_hint": "The transformer stacks read their mask's values to see whether it is causal.",
    },
    "recurrent": {
        "recurrent": "LSTM, GRU, RNN and their cells have no batching rule, and the fused LSTM has no forward mode.",
    },
    "libraries": {
        "checkpoint": "Activation checkpointing raises under torch.func's transforms.",
        "static_branches": "Libraries branch on tensors' values unless torch.compiler.is_compiling() is true.",
    },
}
_FIXED_IN: dict[str, str] = {}
_OPT_IN = ("static_branches",)

RULES = {
    name: RuleDescription(name, family, failure, _FIXED_IN.get(name, ""), name in _OPT_IN)
    for family, failures in _FAILURES.items()
    for name, failure in failures.items()
}
DEFAULT_RULES = tuple(name for name, rule in RULES.items() if not rule.opt_in)


def select_rules(names: Iterable[str]) -> tuple[str, ...]:
    """Takes names of rules and families, and "default". An opt-in rule is selected only by its own name."""
    chosen: set[str] = set()
    for name in tuple(names) or ("default",):
        if not isinstance(name, str):
            raise OpmatrixError(
                f"polyfill() takes names of rules, not a {type(name).__name__}. "
                'Write polyfill("attention", "recurrent"), or @polyfill() with its parentheses.'
            )
        found = {rule for rule in DEFAULT_RULES if name in ("default", RULES[rule].family)} | (RULES.keys() & {name})
        if not found:
            choices = dict.fromkeys(("default", *_FAILURES, *RULES))
            raise OpmatrixError(f"unknown polyfill rule {name!r}.{suggest_choices(name, choices)}")
        chosen |= found
    return tuple(name for name in RULES if name in chosen)
