"""This module detects which engines a model and its optimizers use. Several engines may be in use at once."""

import dataclasses
from collections.abc import Container, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from trainmon.engines import dtensor
from trainmon.engines.accessors import DTensorAccessor, ParamAccessor
from trainmon.engines.adapters import ADAPTERS, pipelining
from trainmon.engines.distributed import has_peers
from trainmon.engines.engine import AnyOptimizer, Engine, EngineListener, EngineOptimizer
from trainmon.engines.members import all_modules, own_parameters
from trainmon.engines.patches import Patches
from trainmon.engines.shard_spec import Ranks, marked_spec
from trainmon.engines.wrappers import unwrapped_optimizer
from trainmon.schema.errors import ConfigError
from trainmon.schema.metadata import Topology

# A root is a module that the user passed, as (virtual stage, name prefix, module).
Root = tuple[int, str, nn.Module]


class TrainingSetup:
    """A `TrainingSetup` holds the model and its optimizers, and answers for all detected engines together.

    `named_groups` holds the tensor- and data-parallel groups that the user named. `groups` adds the detected groups.
    """

    def __init__(self, model: Any, optimizer: Any, topology: Topology, may_have_main_grad: bool) -> None:
        self.roots = find_roots(model)
        self._may_have_main_grad = may_have_main_grad
        given = list(optimizer) if isinstance(optimizer, list | tuple) else [] if optimizer is None else [optimizer]
        given = [unwrapped_optimizer(one) for one in given]
        modules = [module for _, _, root in self.roots for module in all_modules(root)]
        self._engines: list[Engine] = []
        # An adapter that does not fit its engine's release is left out, and maps to the reason here.
        self.misfits: dict[str, str] = {}
        for adapter in ADAPTERS:
            try:
                self._engines += filter(None, [adapter.find(modules, given)])
            except AttributeError as error:
                self.misfits[adapter.__name__.removesuffix("Adapter")] = str(error)
        self._swapped = {module: own for engine in self._engines for module, own in engine.swapped.items()}
        given = given or [one for engine in self._engines for one in engine.own_optimizers()]
        self.optimizers = self._resolve_optimizers(given)
        self._patches = Patches()

        self.named_groups = frozenset(tuple(ranks) for ranks in (topology.tp_ranks, topology.dp_ranks) if ranks)
        self.topology = dataclasses.replace(topology, virtual_stages=self.roots[-1][0] + 1)
        for engine in self._engines:
            if engine.tp_ranks and self.topology.tp_ranks is None:
                self.topology = dataclasses.replace(self.topology, tp_ranks=list(engine.tp_ranks))
            self.join_pipeline(engine.pp_ranks or ())
        # If an accessor does not fit its engine's release, it fails here, before any hook is installed.
        parameters = (self.accessor(one).parameter for module in modules for _, one in self.parameters_in(module))
        meshes = {parameter.device_mesh for parameter in parameters if dtensor.is_dtensor(parameter)}  # type: ignore[attr-defined]
        lines = [line for mesh in meshes for line in dtensor.lines_of(mesh)]
        self.groups = self.named_groups.union(lines, *(engine.groups for engine in self._engines))
        # The width is the number of ranks that work on one batch within a pipeline stage.
        self._width = max([len(self.topology.tp_ranks or [0]), *(mesh.size() for mesh in meshes)])

    def _resolve_optimizers(self, optimizers: list[Any]) -> list[AnyOptimizer]:
        for engine in self._engines:
            optimizers = [engine.optimizer_for(optimizer) for optimizer in optimizers]
        for one in optimizers:
            takes_hooks = isinstance(one, Optimizer) and hasattr(one, "_optimizer_step_pre_hooks")
            if not (takes_hooks or isinstance(one, EngineOptimizer)):
                if self.misfits:  # The optimizer may well be that engine's, so the user has made no mistake.
                    raise AttributeError(*self.misfits.values())
                given_type = type(one).__name__
                raise ConfigError(f"optimizer must be a torch.optim.Optimizer or a list of them, not {given_type}")
        return list(dict.fromkeys(optimizers))

    def join_pipeline(self, ranks: Ranks) -> None:
        """Adopt `ranks` as this rank's pipeline, unless one is already known, for example because the user named it."""
        if len(ranks) > len(self.topology.pp_ranks) == 1:
            stage = ranks.index(self.topology.rank)
            self.topology = dataclasses.replace(self.topology, pp_stage=stage, pp_ranks=list(ranks))

    def has_steady_parameters(self, module: nn.Module) -> bool:
        """Return whether the module keeps its parameter objects, which FSDP swaps as it shards and unshards them."""
        return module not in self._swapped and not self.misfits

    def parameters_in(self, module: nn.Module) -> Iterator[tuple[str, torch.Tensor | ParamAccessor]]:
        """Yield the module's own parameters by name, each as an object of stable identity that `accessor` accepts."""
        swapped = self._swapped.get(module, {})
        yield from ((name, accessor) for name, accessor in swapped.items() if accessor is not None)
        yield from ((name, parameter) for name, parameter in own_parameters(module) if name not in swapped)

    def accessor(self, parameter: torch.Tensor | ParamAccessor) -> ParamAccessor:
        if isinstance(parameter, ParamAccessor):
            return parameter
        if dtensor.is_dtensor(parameter):
            return DTensorAccessor(parameter)
        spec = marked_spec(parameter, self.topology.tp_ranks, self.topology.rank)
        for engine in self._engines:
            if (found := engine.accessor(parameter, spec)) is not None:
                return found
        plain = ParamAccessor(parameter, spec)
        plain.may_have_main_grad = self._may_have_main_grad
        return plain

    @property
    def holds_whole_model(self) -> bool:
        """Return whether this rank surely has all the model's modules, and not just a pipeline stage."""
        may_be_a_stage = len(self.topology.pp_ranks) > 1 or pipelining.is_possible()
        return not has_peers() or (not may_be_a_stage and any(engine.holds_whole_model for engine in self._engines))

    @property
    def unreduced_covers(self) -> str:
        """Describe in words what a local gradient sums in a step that reduces more than once."""
        since = "the micro steps since the previous reduction"
        return f"{since}, added to its result" if any(one.keeps_reduced_gradients for one in self._engines) else since

    def begin_forward(self, outermost: nn.Module) -> None:
        for engine in self._engines:
            engine.begin_forward(outermost)
            self.groups = self.groups.union(engine.groups)

    def end_backward(self) -> None:
        for engine in self._engines:
            engine.end_backward()

    def replicated_parameters(self) -> Container[int] | None:
        found = (engine.replicated_parameters(self.groups) for engine in self._engines)
        return next((ids for ids in found if ids is not None), None)

    @property
    def needs_no_reduction(self) -> bool:
        """Return whether all ranks work on one batch, so that local gradients are final."""
        is_one_model = self._width * len(self.topology.pp_ranks) >= self.topology.world_size
        return is_one_model and not any(engine.has_reducer for engine in self._engines)

    @property
    def spares_local_gradients(self) -> bool:
        """Return whether no engine changes the local gradients before their stage's last backward ends."""
        reducers = [engine for engine in self._engines if engine.has_reducer]
        return all(engine.reduces_copies for engine in reducers) if reducers else self.needs_no_reduction

    @property
    def is_data_parallel(self) -> bool:
        one_model = len(self.topology.tp_ranks or [0]) * len(self.topology.pp_ranks)
        return one_model < self.topology.world_size and any(engine.has_reducer for engine in self._engines)

    @property
    def reduces_late(self) -> bool:
        return any(engine.reduces_late for engine in self._engines)

    @property
    def has_communication_hook(self) -> bool:
        return any(engine.has_communication_hook for engine in self._engines)

    def is_reducing(self) -> bool:
        return any(engine.is_reducing() for engine in self._engines)

    def backward_scale(self) -> torch.Tensor | None:
        return next((scale for engine in self._engines if (scale := engine.backward_scale()) is not None), None)

    def attach(self, listener: EngineListener) -> None:
        for engine in self._engines:
            engine.attach(self._patches, listener)

    def detach(self) -> None:
        self._patches.remove()


def find_roots(model: Any) -> list[Root]:
    """Return the roots of `model`, which is a module, a list of virtual pipeline stages or a dict of named modules."""
    roots: list[Root]
    if isinstance(model, Mapping):
        roots = [(0, str(key), module) for key, module in model.items()]
    else:
        stages = model if isinstance(model, list | tuple) else [model]
        roots = [(number, "", pipelining.module_of(stage)) for number, stage in enumerate(stages)]
    others = [type(module).__name__ for _, _, module in roots if not isinstance(module, nn.Module)]
    if others or not roots:
        found = others[0] if others else f"an empty {type(model).__name__}"
        raise ConfigError(f"model must be a torch.nn.Module, or a list or dict of them, not {found}")
    return roots
