"""This package holds one adapter for each engine. Several may be in use at once."""

from trainmon.engines.adapters.ddp import DDPAdapter
from trainmon.engines.adapters.deepspeed import DeepSpeedAdapter
from trainmon.engines.adapters.fsdp1 import FSDP1Adapter
from trainmon.engines.adapters.fsdp2 import FSDP2Adapter
from trainmon.engines.adapters.megatron import MegatronAdapter
from trainmon.engines.adapters.pipelining import PipeliningAdapter

ADAPTERS = (DDPAdapter, FSDP1Adapter, FSDP2Adapter, DeepSpeedAdapter, MegatronAdapter, PipeliningAdapter)
