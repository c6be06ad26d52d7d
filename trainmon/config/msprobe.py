"""This module translates msProbe's config keys into trainmon's."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, StrictBool

from trainmon.schema.errors import ConfigError
from trainmon.schema.names import stamp_key
from trainmon.schema.validation import Name, Settings, as_list
from trainmon.utils.patterns import Pattern

_Slot = Literal["input", "output", "input_grad", "output_grad"]
_Feature = Literal["attention_hook", "linear_hook", "moe_router_weight_hook", "moe_router_logit_hook"]
_Stamp = Annotated[str, AfterValidator(lambda stamp: stamp_key(stamp) and stamp)]
_FEATURE_SOURCES = {"attention_hook": "attention", "linear_hook": "spectrum"}
_ALWAYS_WRITTEN = ("shape", "dtype", "id")


def _regular_expression(text: str) -> str:
    Pattern(f"re:{text}")
    return text


_Regex = Annotated[str, AfterValidator(_regular_expression)]


class Collectives(Settings):
    """`Collectives` holds msProbe's `cc_distribution` section, which configures the observation of collectives."""

    enable: StrictBool = False
    cc_codeline: Annotated[tuple[_Regex, ...], BeforeValidator(as_list)] = ()
    cc_pre_hook: StrictBool = False
    cc_log_only: StrictBool = False


class Switches(Settings):
    """`Switches` holds msProbe's keys for what to collect. Giving any of them selects msProbe's output defaults."""

    xy_distribution: StrictBool = False
    forward_only: StrictBool = False
    backward_only: StrictBool = False
    wg_distribution: StrictBool = False
    monitor_mbs_grad: StrictBool = False
    mv_distribution: StrictBool = False
    param_distribution: StrictBool = False
    ur_distribution: StrictBool = False
    mg_direction: StrictBool = False
    recording_l2_features: StrictBool = False


class MsprobeSettings(Settings):
    """`MsprobeSettings` holds the keys of msProbe's config that have no equivalent in trainmon's."""

    all_xy: StrictBool = False
    slots: dict[Name, dict[_Slot, str]] = Field(default_factory=dict)
    cc_distribution: Collectives = Collectives()
    l2_targets: dict[_Feature, tuple[str, ...]] = Field(default_factory=dict)
    sa_order: Literal["s,b,h,d", "b,s,h,d"] = "s,b,h,d"
    append_output: Annotated[tuple[_Stamp, ...], Field(max_length=2)] = ()
    dynamic_on: StrictBool | None = None
    squash_name: StrictBool = False


def msprobe_keys() -> list[str]:
    """Return the top-level keys of msProbe's config that `translate` converts."""
    return [*Switches.model_fields, *(key for key in MsprobeSettings.model_fields if key != "slots")]


def translate(content: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `content` in which msProbe's keys are turned into `collect` or moved under `msprobe`."""
    native = dict(content)
    foreign = {key: native.pop(key) for key in msprobe_keys() if key in native}
    switches = {key: foreign.pop(key) for key in Switches.model_fields if key in foreign}
    if isinstance(native.get("targets"), Mapping):
        foreign["slots"] = {name: slots for name, slots in native["targets"].items() if slots}
        native["targets"] = list(native["targets"])
    if isinstance(native.get("ops"), list):
        native["ops"] = [op for op in native["ops"] if op not in _ALWAYS_WRITTEN] or ["norm"]
    settings = MsprobeSettings(**foreign)
    if foreign:
        native["msprobe"] = settings

    given = [*switches, *(key for key in ("all_xy", "cc_distribution") if key in foreign)]
    if not given:
        return native
    if "collect" in native:
        raise ConfigError(f"{given[0]!r} cannot stand beside 'collect'; use msProbe's switches or 'collect'")
    return {"format": "csv", "record_interval": 1, **native, "collect": _sources(Switches(**switches), settings)}


def _sources(on: Switches, settings: MsprobeSettings) -> list[str]:
    wanted = {
        "activations": on.xy_distribution and not on.backward_only,
        "activation_gradients": on.xy_distribution and not on.forward_only,
        "gradients": on.wg_distribution,
        "parameters": on.param_distribution,
        "optimizer": on.mv_distribution,
        "micro_gradients": on.wg_distribution and on.monitor_mbs_grad,
        "adam": on.ur_distribution or on.mg_direction,
        "collectives": settings.cc_distribution.enable,
    }
    features = sorted(settings.l2_targets) if on.recording_l2_features else ()
    return [source for source in wanted if wanted[source]] + [_FEATURE_SOURCES.get(name, "moe") for name in features]


def selects_slot(slots: Mapping[Any, str], slot: str, is_gradient: bool) -> bool:
    """Return whether a target's value, such as `{"input": "tuple[2]:0"}`, selects a slot such as `input_1`."""
    side, _, key = slot.partition("_")
    wanted = slots.get(f"{side}_grad" if is_gradient else side)
    if wanted is None:
        return False
    index = re.search(r":(\d+)$", wanted)
    return index is None or not key or key.partition("_")[0] == index[1]
