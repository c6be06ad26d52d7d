"""The callbacks, in the real trainers on two gloo ranks. Only the ranks import those."""

import os
from pathlib import Path

import pytest
import torch
from torch.nn.utils import parameters_to_vector

import trainmon
from tests.engines.test_deepspeed import on_the_cpu
from tests.support import ALL_OPS, OUTPUT, jobs
from tests.support.harness import scalar
from tests.support.ranks import Ranks
from trainmon.analysis.report import analyse

pytestmark = pytest.mark.slow


def as_under_a_launcher():
    os.environ.update(LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")


def with_deepspeed():
    as_under_a_launcher()
    on_the_cpu()


@pytest.fixture(scope="module")
def two():
    with Ranks(2, as_under_a_launcher) as ranks:
        yield ranks


def run_transformers(rank, is_monitored, steps=4, checkpoint=None, changes=None):
    import transformers

    from trainmon.integrations.transformers import TrainmonCallback

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes))
    # Labels of unequal lengths, so that the step's loss is no plain mean over its micro steps.
    data = [
        {"input_ids": tokens, "labels": tokens.masked_fill(torch.arange(8) > 2 + index % 6, -100)}
        for index, tokens in enumerate(torch.randint(32, (64, 8)))
    ]
    arguments = transformers.TrainingArguments(
        f"checkpoints_{is_monitored}",
        max_steps=steps,
        per_device_train_batch_size=2,
        max_grad_norm=0.1,
        logging_steps=1,
        save_steps=2,
        eval_strategy="steps",
        eval_steps=2,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
        **{"gradient_accumulation_steps": 2, "ddp_backend": "gloo", **(changes or {})},
    )
    callbacks = [TrainmonCallback()] if is_monitored else []
    trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data[:4], callbacks=callbacks)
    trainer.train(checkpoint)
    return parameters_to_vector(model.parameters()).detach(), [
        log for log in trainer.state.log_history if "loss" in log
    ]


def test_transformers_records_the_trainers_own_steps_and_numbers(two):
    (plain, _), _ = two(run_transformers, False)
    (weights, logs), _ = two(run_transformers, True)
    assert torch.equal(plain, weights)
    assert_trainers_numbers(logs)
    frame = trainmon.load(OUTPUT, ranks=0)
    assert scalar(frame, "epoch") == pytest.approx({log["step"] - 1: log["epoch"] for log in logs})
    assert list(scalar(frame, "eval_loss")) == [1, 3]


def test_transformers_under_deepspeed():
    automatic = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    config = {**dict.fromkeys(automatic, "auto"), "zero_optimization": {"stage": 3, "reduce_bucket_size": 1000}}
    with Ranks(2, with_deepspeed) as ranks:  # Accelerate keeps one state per process
        (_, logs), _ = ranks(run_transformers, True, 4, None, {"deepspeed": config})
    assert_trainers_numbers(logs)
    assert set(trainmon.load(OUTPUT, kinds="param_origin", names="lm_head.weight").numel) == {32 * 16 // 2}


def test_transformers_ends_the_steps_of_lomo_whose_own_step_is_never_called():
    changes = {"optim": "lomo", "gradient_accumulation_steps": 1, "ddp_backend": None}
    with Ranks(1) as rank:
        [(plain, _)], [(weights, logs)] = (rank(run_transformers, one, 4, None, changes) for one in (False, True))
    assert torch.equal(plain, weights)
    frame = trainmon.load(OUTPUT)
    assert scalar(frame, "loss") == pytest.approx({log["step"] - 1: log["loss"] for log in logs}, rel=1e-4)
    assert frame.query("kind == 'grad_unreduced' and step > 0").groupby("step").size().tolist() == [21] * 3
    assert analyse(OUTPUT).incidents == []


def assert_trainers_numbers(logs):
    frame = trainmon.load(OUTPUT, merge=True)
    for ours, theirs in (("loss", "loss"), ("grad_norm", "grad_norm"), ("lr_0", "learning_rate")):
        assert scalar(frame, ours) == pytest.approx({log["step"] - 1: log[theirs] for log in logs}, rel=1e-4)
    assert set(frame[frame.kind == "actv"].micro_step) == {0, 1}
    assert set(frame[frame.name == "lm_head.output"].call) == {0}
    assert analyse(OUTPUT).incidents == []


def assert_resumed_at_step_2():
    frame = trainmon.load(OUTPUT, kinds="scalars", names="loss", ranks=1, abandoned=True)
    assert frame.run.nunique() == 1
    assert list(zip(frame.attempt, frame.step, frame.abandoned, strict=True)) == [
        *((0, step, step >= 2) for step in range(4)),
        *((1, step, False) for step in range(2, 6)),
    ]


def test_transformers_continues_the_run_of_its_checkpoint(two):
    two(run_transformers, True)
    two(run_transformers, True, 6, "checkpoints_True/checkpoint-2")
    assert_resumed_at_step_2()


def run_lightning(rank, is_monitored, steps=4, checkpoint=None):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    from trainmon.integrations.lightning import TrainmonCallback

    losses = {}

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = jobs.Net()

        def training_step(self, batch, index):
            x, target = jobs.batches(self.global_step, rank, 2)[index % 2]
            loss = jobs.loss_of(self.net(x), target)
            losses.setdefault(self.global_step, []).append(float(loss.detach()))
            if self.global_step != 2:
                self.log("own", float(self.global_step))
            return loss

        def validation_step(self, batch):
            self.net(torch.ones(1, 4, 5))
            self.log("validated", float(self.global_step), batch_size=1)

        def configure_optimizers(self):
            return torch.optim.AdamW(jobs.groups_of(self), **jobs.ADAM)

    saving = ModelCheckpoint(Path(f"checkpoints_{is_monitored}"), "{step}", save_top_k=-1, every_n_train_steps=2)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_steps=steps,
        accumulate_grad_batches=2,
        gradient_clip_val=jobs.CLIP,
        callbacks=[saving, *([TrainmonCallback({"ops": ALL_OPS})] if is_monitored else [])],
        logger=False,
        enable_progress_bar=False,
    )
    module = Module()
    trainer.fit(module, list(range(4)), [0], ckpt_path=checkpoint)
    return parameters_to_vector(module.parameters()).detach(), losses


def test_lightning_records_the_trainers_own_steps_and_numbers(two):
    (plain, _), _ = two(run_lightning, False)
    (weights, losses), _ = two(run_lightning, True)
    assert torch.equal(plain, weights)
    jobs.assert_merges(jobs.single_process(), rename=lambda name, stage: name.removeprefix("net."))
    assert scalar(trainmon.load(OUTPUT, ranks=0), "loss") == pytest.approx(
        {step: sum(two) / 2 for step, two in losses.items()}
    )
    frame = trainmon.load(OUTPUT, ranks=0)
    assert (scalar(frame, "own"), scalar(frame, "validated")) == ({0: 0, 1: 1, 3: 3}, {1: 2, 3: 4})
    assert analyse(OUTPUT).incidents == []


def stop_and_replay_under_lightning(rank):
    import lightning

    from trainmon.integrations.lightning import TrainmonCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Linear(2, 1)

        def training_step(self, batch, index):
            self.log("index", float(index))
            return {"loss": (self.net(batch["x"]) / batch["size"]).mean()}

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    callback = TrainmonCallback({"alert": {"action": ["capture", "stop"]}})
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", precision="bf16-mixed", callbacks=[callback], **quiet
    )
    with pytest.raises(trainmon.TrainingAnomaly) as raised:
        trainer.fit(Module(), ({"x": torch.ones(3, 2), "size": torch.tensor(size - rank)} for size in (2, 1)))
    with pytest.raises(trainmon.InputError, match="needs the LightningModule"):
        trainmon.replay(raised.value.bundle, torch.nn.ModuleDict({"net": torch.nn.Linear(2, 1)}))
    result = trainmon.replay(raised.value.bundle, Module())
    return result.step, result.operator, [one["dtype"] for one in result.inputs[:1]]


def test_lightnings_training_step_is_captured_and_replayed(two):
    assert two(stop_and_replay_under_lightning) == [(1, None, []), (1, "aten.div.Tensor", ["torch.bfloat16"])]


def test_lightning_continues_the_run_of_its_checkpoint(two):
    two(run_lightning, True)
    two(run_lightning, True, 6, "checkpoints_True/step=2.ckpt")
    assert_resumed_at_step_2()


def state_after(rank, run, steps, checkpoint=None):
    """Gives what the rules of this rank have learnt by the end of the training."""
    states = []
    with pytest.MonkeyPatch.context() as patch:
        close = trainmon.TrainerMon.close
        patch.setattr(trainmon.TrainerMon, "close", lambda own: (states.append(own.state_dict()), close(own)))
        run(rank, True, steps, checkpoint)
    # These rules remember the resume itself, and where the new loader stands.
    for name in ("state_reset", "repeated_batch", "leaked_labels", "memorising"):
        del states[-1]["rules"][name]["memory"]
    # Times and memory differ from run to run.
    return {name: state for name, state in states[-1]["rules"].items() if name not in ("memory_growth", "slowdown")}


@pytest.mark.parametrize(
    ("run", "checkpoint"),
    [(run_transformers, "checkpoints_True/checkpoint-2"), (run_lightning, "checkpoints_True/step=2.ckpt")],
)
def test_each_ranks_rules_learn_the_same_over_a_resume(two, run, checkpoint):
    straight = two(state_after, run, 4)
    assert straight[0]["spike"]["table"] != straight[1]["spike"]["table"]
    assert two(state_after, run, 4, checkpoint) == straight
