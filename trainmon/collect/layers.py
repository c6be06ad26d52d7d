"""This module lists the layers whose settings are often mistakes."""

from collections.abc import Iterator

from torch import nn

from trainmon.collect.model_index import ModuleInfo
from trainmon.engines.members import all_parameters
from trainmon.schema.evidence import OddLayer

# Other frameworks count the share that is kept, where torch counts the share that is dropped or replaced.
HIGH_DROPOUT, HIGH_MOMENTUM = 0.75, 0.9
_DROPOUTS = nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d


def odd_layers(modules: list[ModuleInfo]) -> Iterator[OddLayer]:
    by_name = {(info.stage, info.name): info.module for info in modules}
    for info in modules:
        module, place = info.module, (info.name, info.stage)
        if isinstance(module, nn.RNNBase | nn.MultiheadAttention) and not module.batch_first:
            yield OddLayer("sequence first", *place)
        if isinstance(module, _DROPOUTS) and module.training and module.p >= HIGH_DROPOUT:
            yield OddLayer("dropout", *place, module.p)
        if module.training and vars(module).get("track_running_stats") is True:
            momentum = vars(module).get("momentum")
            if isinstance(momentum, int | float) and not 0 < momentum < HIGH_MOMENTUM:
                yield OddLayer("momentum", *place, momentum)
            elif _is_frozen(by_name.get((info.stage, info.name.rpartition(".")[0]), module)) or _is_frozen(module):
                yield OddLayer("thawed", *place)
            yield OddLayer("batch statistics", *place)


def _is_frozen(module: nn.Module) -> bool:
    return {weight.requires_grad for weight in all_parameters(module)} == {False}
