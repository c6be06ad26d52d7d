"""The rules that exist, and the `alert` part of the config, which chooses among them."""

import difflib
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StrictBool, field_validator, model_validator

from trainmon.compat.rules import AnomalyNan, AnomalyTurbulence
from trainmon.detect.across.outliers import RankOutlier
from trainmon.detect.across.replicas import ReplicaMismatch
from trainmon.detect.across.stops import RankStopped
from trainmon.detect.across.stragglers import Straggler
from trainmon.detect.across.transfers import CollectiveMismatch
from trainmon.detect.non_finite import NonFinite
from trainmon.detect.rule import Rule
from trainmon.detect.spike import Spike
from trainmon.errors import suggest
from trainmon.validation import Name, Settings, as_list, validated

_ACROSS_RANKS = (CollectiveMismatch, ReplicaMismatch, RankOutlier, Straggler, RankStopped)
# Of findings at one place, that of the earlier rule is the origin.
RULES: dict[str, type[Rule]] = {
    rule.name: rule for rule in (NonFinite, AnomalyNan, Spike, AnomalyTurbulence, *_ACROSS_RANKS)
}


def _known_rule(name: str | None) -> str | None:
    if name is not None and name not in RULES:
        raise ValueError(f"unknown rule {name!r}{suggest(name, RULES)}")
    return name


class RuleSetting(Settings):
    rule_name: str
    args: dict[str, Any] = Field(default_factory=dict)

    _check_name = field_validator("rule_name")(_known_rule)

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, content: Any) -> Any:
        return {"rule_name": content} if isinstance(content, str) else content

    @field_validator("args")
    @classmethod
    def _check_args(cls, args: dict[str, Any], info: Any) -> dict[str, Any]:
        if "rule_name" not in info.data:
            return args
        return validated(lambda: RULES[info.data["rule_name"]].Args(**args)).model_dump(exclude_unset=True)

    def build(self) -> Rule:
        return RULES[self.rule_name](self.args)


class Mute(Settings):
    """Silences a rule, the tensors of some names, or a rule on those tensors."""

    rule: str | None = None
    name: Name | None = None

    _check_rule = field_validator("rule")(_known_rule)

    @model_validator(mode="before")
    @classmethod
    def _one_word(cls, content: Any) -> Any:
        if content == {}:
            raise ValueError("needs a 'rule', a 'name' or both")
        if not isinstance(content, str):
            return content
        if content not in RULES and (near := difflib.get_close_matches(content, RULES, 1, 0.75)):
            raise ValueError(f"did you mean the rule {near[0]!r}? For a module, write {{'name': {content!r}}}")
        return {"rule" if content in RULES else "name": content}


DEFAULT_RULES = tuple(RuleSetting(rule_name=rule.name) for rule in (NonFinite, Spike, *_ACROSS_RANKS))


class AlertConfig(Settings):
    rules: Annotated[tuple[RuleSetting, ...], BeforeValidator(as_list)] = DEFAULT_RULES
    mute: Annotated[tuple[Mute, ...], BeforeValidator(as_list)] = ()
    action: Literal["log"] = "log"
    dump: StrictBool = False

    @field_validator("rules")
    @classmethod
    def _each_once(cls, rules: tuple[RuleSetting, ...]) -> tuple[RuleSetting, ...]:
        names = [rule.rule_name for rule in rules]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"the rule {name!r} is listed twice")
        return rules
