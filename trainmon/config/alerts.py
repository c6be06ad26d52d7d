"""The rules that exist, and the `alert` part of the config, which chooses among them."""

import difflib
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StrictBool, field_validator, model_validator

from trainmon.detect.cross_rank.outliers import RankOutlier
from trainmon.detect.cross_rank.replicas import ReplicaMismatch
from trainmon.detect.cross_rank.setups import SetupMismatch
from trainmon.detect.cross_rank.stops import RankStopped
from trainmon.detect.cross_rank.stragglers import Straggler
from trainmon.detect.cross_rank.transfers import CollectiveMismatch
from trainmon.detect.rule import SEVERITIES, Rule
from trainmon.detect.rules.dead_units import DeadUnits
from trainmon.detect.rules.growth import Growth
from trainmon.detect.rules.loop import NoGradient, NotInOptimizer, StaleGradient
from trainmon.detect.rules.loss_scale import LossScale
from trainmon.detect.rules.msprobe import AnomalyNan, AnomalyTurbulence
from trainmon.detect.rules.non_finite import NonFinite
from trainmon.detect.rules.overflow import OverflowRisk
from trainmon.detect.rules.signals import EntropyCollapse, LogitGrowth, RouterCollapse
from trainmon.detect.rules.spike import Spike
from trainmon.detect.rules.stuck_weights import StuckWeights
from trainmon.detect.rules.update_ratio import UpdateRatio
from trainmon.detect.rules.users import Check, UserRule
from trainmon.detect.rules.vanishing import Vanishing
from trainmon.schema.errors import ConfigError, suggest
from trainmon.schema.validation import Name, Positive, Settings, as_list, validated

_MSPROBES = (AnomalyNan, AnomalyTurbulence)
_BUILT_IN = (
    *(NonFinite, AnomalyNan, NotInOptimizer, StaleGradient, NoGradient, OverflowRisk, Spike, Growth, DeadUnits),
    *(Vanishing, UpdateRatio, StuckWeights, LossScale, LogitGrowth, EntropyCollapse, RouterCollapse, AnomalyTurbulence),
    *(CollectiveMismatch, ReplicaMismatch, RankOutlier, Straggler, RankStopped, SetupMismatch),
)
# Of findings at one place, that of the earlier rule is the origin. Users' rules are added.
RULES: dict[str, type[Rule]] = {rule.name: rule for rule in _BUILT_IN}


def rule(check: Check | None = None, /, *, severity: str = "warning", advice: str = "") -> Callable[..., Any]:
    """Makes a default rule of a function, under its name, for the monitors that are made from now on.

    It gets each observed step's rows as a DataFrame, on the worker thread, and returns a column of those that it flags.
    """
    if severity not in SEVERITIES:
        raise ConfigError(f"rule: unknown severity {severity!r}{suggest(str(severity), SEVERITIES)}")

    def add(check: Check) -> Check:
        name = getattr(check, "__name__", "")
        if not (callable(check) and name.isidentifier()) or RULES.get(name) in _BUILT_IN:
            raise ConfigError(f"rule: needs a function with a name that no built-in rule has, not {check!r}")
        fields = {"name": name, "severity": severity, "advice": {"": str(advice)} if advice else {}, "check": check}
        RULES[name] = type(name, (UserRule,), fields)
        return check

    return add if check is None else add(check)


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


def default_rules() -> tuple[RuleSetting, ...]:
    return tuple(RuleSetting(rule_name=name) for name, rule in RULES.items() if rule not in _MSPROBES)


class AlertConfig(Settings):
    rules: Annotated[tuple[RuleSetting, ...], BeforeValidator(as_list)] = Field(default_factory=default_rules)
    mute: Annotated[tuple[Mute, ...], BeforeValidator(as_list)] = ()
    action: Annotated[tuple[Literal["log", "stop", "capture", "breakpoint"], ...], BeforeValidator(as_list)] = ("log",)
    captures: Positive = 3
    capture_mb: Positive = 2048
    dump: StrictBool = False

    @field_validator("rules")
    @classmethod
    def _each_once(cls, rules: tuple[RuleSetting, ...]) -> tuple[RuleSetting, ...]:
        names = [rule.rule_name for rule in rules]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"the rule {name!r} is listed twice")
        return rules

    @model_validator(mode="after")
    def _can_act(self) -> "AlertConfig":
        if set(self.action) - {"log"} and Mute(rule=NonFinite.name) in self.mute:
            raise ValueError(f"the actions rest on the rule {NonFinite.name}, so it cannot be muted as a whole")
        return self
