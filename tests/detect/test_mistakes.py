"""Each mistake that makes no bad number is named first, and its healthy twin gets no incident."""

import itertools
import math
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset, get_worker_info

from tests.support import OUTPUT
from tests.support.depths import at_both_depths
from tests.support.loops import TEACHER, Apply, Loop, adam, at, batch, classifier, evaluate, rate
from trainmon.analysis.report import analyse
from trainmon.detect.diagnosis import DiagnosisRule
from trainmon.detect.registry import RULES
from trainmon.schema.findings import lead_of

# Each case maps to its loop, given whether to make the mistake, then to the verdict and to words of the advice.
CASES = {}


def case(rule, severity, step, advice):
    def register(make):
        CASES[make.__name__] = make, (rule, severity, step), advice
        return make

    return register


def ending_in(layer, bad, outputs=4):
    return partial(classifier, last=[layer] * bad, outputs=outputs)


def regression(loop=None):
    x = batch()[0]
    return x, x @ TEACHER[:, :1] / 4


def binary(loop=None):
    x, y = regression()
    return x, (y > 0).float()


def mapped(change):
    return lambda loop: change(*batch())


def from_loader(make_loader, each_epoch=lambda loader, epoch: None):
    def batches():
        loader = make_loader()
        for epoch in itertools.count():
            each_epoch(loader, epoch)
            yield from loader

    stream = batches()
    return lambda loop: next(stream)


@case("loss_misuse", "warning", 0, "Remove the softmax")
def softmax_twice(bad):
    if bad:
        return Loop(make_model=ending_in(nn.Softmax(1), True), loss=partial(F.cross_entropy, label_smoothing=0.1))
    return Loop(make_model=ending_in(nn.Softmax(1), True), loss=lambda out, y: F.nll_loss(out.log(), y))


@case("loss_misuse", "warning", 0, "Remove the sigmoid")
def sigmoid_twice(bad):
    return Loop(make_model=ending_in(nn.Sigmoid(), bad, 1), data=binary, loss=F.binary_cross_entropy_with_logits)


@case("loss_misuse", "warning", 0, "log_softmax")
def logits_into_nll(bad):
    return Loop(make_model=ending_in(nn.LogSoftmax(1), not bad), loss=F.nll_loss)


@case("loss_misuse", "warning", 0, "log_softmax")
def probabilities_into_kl_div(bad):
    def loss(out, y):
        return F.kl_div(
            out.softmax(1) if bad else out.log_softmax(1), F.one_hot(y, 4) * 0.6 + 0.1, reduction="batchmean"
        )

    return Loop(loss=loss)


@case("loss_misuse", "warning", 0, "dim=1")
def softmax_over_the_batch(bad):
    return Loop(make_model=ending_in(nn.LogSoftmax(0 if bad else 1), True), loss=F.nll_loss)


@case("loss_misuse", "warning", 0, "same shape")
def broadcast_beside_a_pairwise_loss(bad):
    def loss(out, y):
        return (out - y[:, 0]).square().mean() if bad else F.softplus(-(out - out.T) * (y - y.T).sign()).mean()

    return Loop(make_model=partial(classifier, outputs=1), data=regression, loss=loss)


@case("loss_misuse", "warning", 0, "prediction first")
def swapped_arguments(bad):
    def loss(out, y):
        return F.binary_cross_entropy_with_logits(*((y, out) if bad else (out, y)))

    return Loop(make_model=partial(classifier, outputs=1), data=binary, loss=loss)


@case("loss_misuse", "warning", 0, "scale the targets")
def targets_out_of_reach(bad):
    def loss(out, y):
        return F.mse_loss(out, y if bad else y.sigmoid())

    return Loop(make_model=ending_in(nn.Sigmoid(), True, 1), data=regression, loss=loss)


def language_model(labels, pad=False, **more):
    """Token 0 pads, and token 1 ends a row."""

    def data(loop):
        ids = torch.randint(1, 7, (16, 18)).cumsum(1) % 30 + 2
        ends, places = torch.randint(6, 14, (16, 1)), torch.arange(18)
        ids = ids.masked_fill((places == ends) & pad, 1).masked_fill((places > ends) & pad, 0)
        return ids[:, :-2], labels(ids)

    return Loop(
        make_model=lambda: nn.Sequential(nn.Embedding(32, 32), nn.Linear(32, 32)),
        data=data,
        loss=lambda out, y: F.cross_entropy(out.flatten(0, 1), y.flatten()),
        **more,
    )


@case("loss_misuse", "warning", 0, "Shift the labels once")
def shifted_twice(bad):
    return language_model(lambda ids: ids[:, 2:] if bad else ids[:, 1:-1])


@case("loss_misuse", "info", 0, "shift the labels by one")
def unshifted(bad):
    return language_model(lambda ids: ids[:, :-2] if bad else ids[:, 1:-1])


@case("loss_misuse", "info", 0, "padding to -100")
def padding_in_the_loss(bad):
    return language_model(lambda ids: (ids if bad else ids.masked_fill(ids == 0, -100))[:, 1:-1], pad=True)


@case("loss_misuse", "info", 0, "end token")
def end_token_masked(bad):
    return language_model(lambda ids: ids.masked_fill(ids <= bad, -100)[:, 1:-1], pad=True)


@case("not_learning", "critical", 0, "labels of a batch")
def all_labels_ignored(bad):
    return Loop(data=mapped(lambda x, y: (x, y.masked_fill(torch.arange(64) >= (0 if bad else 8), -100))))


@case("not_learning", "critical", 0, "requires_grad=True")
def nothing_trainable(bad):
    def make_model():
        model = classifier().requires_grad_(False)
        model[-1].requires_grad_(not bad)
        return model

    return Loop(make_model=make_model, data=mapped(lambda x, y: (x.requires_grad_(), y)))


@case("not_learning", "warning", 0, "rewards that differ")
def constant_reward(bad):
    def policy_gradient(out, y):
        actions = torch.distributions.Categorical(logits=out).sample()
        reward = torch.ones(64) if bad else (actions == y).float()
        return (F.cross_entropy(out, actions, reduction="none") * (reward - reward.mean())).mean()

    return Loop(15 if bad else 130, loss=policy_gradient)


@case("not_learning", "warning", 0, "last layer linear")
def dead_output(bad):
    last = Apply(lambda self, x: (x - 5).relu())
    return Loop(15, ending_in(last, bad, 1), data=binary, loss=F.mse_loss)


@case("not_learning", "warning", 99, "its own label")
def labels_shuffled_apart(bad):
    return Loop(105, data=mapped(lambda x, y: (x, y.roll(int(bad)))))


@case("not_learning", "warning", 99, "Raise the learning rate")
def tiny_rate_beside_a_warm_up(bad):
    return Loop(105 if bad else 160, before=rate(lambda step: 1e-7 if bad else 1e-2 * min(1, step / 150) ** 8))


@case("not_learning", "warning", 99, "weight decay")
def crushing_decay(bad):
    return Loop(105, make_optimizer=partial(torch.optim.SGD, lr=0.1, weight_decay=0.9 if bad else 1e-4))


@case("repeated_batch", "warning", 0, "iterator once")
def first_batch_at_every_step(bad):
    make_loader = lambda: DataLoader(TensorDataset(*data), 64)  # noqa: E731
    torch.manual_seed(1)
    data = batch(192)
    return Loop(25, data=(lambda loop: next(iter(make_loader()))) if bad else from_loader(make_loader))


class Stream(IterableDataset):
    def __init__(self, is_split):
        self.is_split = is_split

    def __iter__(self):
        torch.manual_seed(self.is_split * get_worker_info().id)
        return (batch() for _ in range(20))


@case("repeated_batch", "warning", 0, "get_worker_info")
def workers_with_one_seed(bad):
    return Loop(14, data=from_loader(lambda: DataLoader(Stream(not bad), None, num_workers=2)))


@case("repeated_batch", "warning", 4, "set_epoch")
def no_set_epoch(bad):
    def make_loader():
        data = TensorDataset(*batch(256))
        return DataLoader(data, 64, sampler=DistributedSampler(data, 1, 0))

    return Loop(data=from_loader(make_loader, lambda loader, epoch: bad or loader.sampler.set_epoch(epoch)))


def with_norm_and_dropout():
    return classifier(nn.BatchNorm1d(32), nn.Dropout(0.2))


@case("wrong_mode", "warning", 25, "model.train()")
def left_in_eval_beside_frozen_norms(bad):
    change = partial(evaluate, back="eval") if bad else lambda loop: loop.model[1].eval()
    return Loop(40, with_norm_and_dropout, before=at(25, change))


@case("wrong_mode", "warning", 11, "model.eval()")
def last_evaluation_in_train_mode(bad):
    return Loop(make_model=with_norm_and_dropout, after=partial(evaluate, mode="train" if bad else "eval"))


class AlwaysDropping(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.2)


@case("wrong_mode", "warning", 8, "training=self.training")
def functional_dropout(bad):
    return Loop(make_model=lambda: classifier(AlwaysDropping() if bad else nn.Dropout(0.2)), before=at(8, evaluate))


def restoring(weights=lambda saved: saved, state=lambda saved: saved, steps=(30,)):
    def restore(loop, model, optimizer):
        loop.model.load_state_dict(weights(model), strict=False)
        loop.optimizer.load_state_dict(state(optimizer))

    return lambda loop: loop.resume(restore) if loop.step in steps else None


@case("state_reset", "warning", 30, "strict=False")
def resume_without_a_layer(bad):
    return Loop(35, before=restoring(lambda saved: {key: saved[key] for key in list(saved)[2 * bad :]}))


@case("state_reset", "warning", 30, "optimizer.state_dict()")
def resume_without_moments(bad):
    return Loop(35, before=restoring(state=lambda saved: {**saved, "state": {}} if bad else saved))


@case("state_reset", "warning", 30, "scheduler.state_dict()")
def resume_without_the_schedule(bad):
    resume, schedule = restoring(), rate(lambda step: 1e-2 * 0.97 ** (step % 30 if bad else step))
    return Loop(35, before=lambda loop: (resume(loop), schedule(loop)))


@case("state_reset", "warning", 30, "numbering of the labels")
def resume_with_other_labels(bad):
    def data(loop):
        x, y = batch()
        return x, (y + (bad and loop.step >= 30)) % 4

    return Loop(35, data=data, before=restoring())


@case("input_shift", "info", 15, "same scaling")
def evaluation_without_normalisation(bad):
    return Loop(20, before=at(15, partial(evaluate, data=lambda: [batch()[0] * (3 if bad else 1.1)])))


@case("input_scale", "info", 0, "Normalise the inputs")
def raw_pixels(bad):
    return Loop(data=mapped(lambda x, y: (x * (60 if bad else 1), y)))


@case("uniform_labels", "info", 0, "Shuffle")
def sorted_by_label(bad):
    def make_loader():
        x, y = batch(512)
        return DataLoader(TensorDataset(x[y.argsort()], y.sort().values), 32, shuffle=not bad)

    return Loop(18, data=from_loader(make_loader))


@case("memorising", "info", None, "its own label")
def labels_of_other_rows_learnt_by_heart(bad):
    def make_loader():
        x, y = batch(640)
        return DataLoader(TensorDataset(x, y.roll(int(bad))), 32, shuffle=True)

    def make_model():
        return nn.Sequential(nn.Linear(16, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 4))

    return Loop(65, make_model, partial(adam, rate=3e-3), from_loader(make_loader))


@case("layer_setup", "info", 0, "GroupNorm")
def batch_norm_on_pairs(bad):
    def make_loader():
        return DataLoader(TensorDataset(*batch(256)), 2 if bad else 16, shuffle=True)

    return Loop(make_model=lambda: classifier(nn.BatchNorm1d(32)), data=from_loader(make_loader))


@case("schedule", "info", 60, "mode='max'")
def rate_cut_too_soon(bad):
    return Loop(115, before=rate(lambda step: 1e-2 * (0.2 if bad else 0.5) ** min(3, step // 20)))


@case("loss_misuse", "info", 0, "end token")
def end_token_masked_after_a_full_stop(bad):
    def make_model():
        return Apply(
            lambda model, ids: model.net(ids), net=nn.Embedding(50, 50), config=SimpleNamespace(eos_token_id=1)
        )

    def data(loop):
        ids = torch.cat([torch.randint(3, 50, (8, 12)), torch.tensor([2, 1, 0, 0]).expand(8, 4)], 1)
        return ids[:, :-1], ids.masked_fill(ids <= bad, -100)[:, 1:]

    return Loop(3, make_model, data=data, loss=lambda logits, y: F.cross_entropy(logits.flatten(0, 1), y.flatten()))


@case("leaked_labels", "info", None, "do not hold the answer")
def label_among_the_features(bad):
    return Loop(80, data=mapped(lambda x, y: (torch.cat([x[:, :12], 3 * F.one_hot(y, 4)], 1) if bad else x, y)))


@case("layer_setup", "warning", 0, "batch_first=True")
def sequence_first(bad):
    def forward(self, x):
        rows = x.view(-1, 4, 4)
        return self.head(self.rnn(rows)[0][:, -1] if bad else self.rnn(rows.transpose(0, 1))[0][-1])

    return Loop(make_model=lambda: Apply(forward, rnn=nn.GRU(4, 16), head=nn.Linear(16, 4)))


@case("layer_setup", "info", 0, "newest batch")
def momentum_of_another_framework(bad):
    return Loop(make_model=lambda: classifier(nn.BatchNorm1d(32, momentum=0.99 if bad else 0.01)))


@case("layer_setup", "info", 0, "eval() on its norm layers")
def frozen_norm_in_train_mode(bad):
    return Loop(make_model=lambda: classifier(nn.BatchNorm1d(32).requires_grad_(False).train(bad)))


@case("unregistered_weights", "warning", 0, "nn.ModuleList")
def layers_in_a_list(bad):
    holder = list if bad else nn.ModuleList
    return Loop(
        make_model=lambda: classifier(Apply(lambda self, x: self.layers[0](x), layers=holder([nn.Linear(32, 32)])))
    )


@case("bad_init", "warning", 0, "at random")
def constant_weights_beside_a_zero_head(bad):
    def make_model():
        model = classifier()
        for layer in model[::2] if bad else model[2:]:
            nn.init.constant_(layer.weight, 0.1 * bad)
        return model

    return Loop(make_model=make_model)


@case("schedule", "info", 0, "shorten the warm-up")
def endless_warm_up(bad):
    return Loop(60, before=rate(lambda step: 1e-2 * min(1, step / (600 if bad else 6))))


@case("schedule", "info", 21, "T_max")
def cosine_too_short_beside_warm_restarts(bad):
    return Loop(50, before=rate(lambda step: 5e-3 * (1 + math.cos(math.pi * (step if bad else step % 20) / 20))))


@case("clipping", "info", 0, "between the backward and optimizer.step()")
def clip_after_the_step(bad):
    def update(loop, loss):
        loop.optimizer.zero_grad()
        loss.backward()
        actions = [partial(nn.utils.clip_grad_norm_, list(loop.model.parameters()), 0.1), loop.optimizer.step]
        for action in actions[:: -1 if bad else 1]:
            action()

    return Loop(update=update)


@case("clipping", "warning", 0, "unscale_")
def clip_before_unscaling(bad):
    scaler = torch.amp.GradScaler("cpu")

    def update(loop, loss):
        loop.optimizer.zero_grad()
        scaler.scale(loss).backward()
        if not bad:
            scaler.unscale_(loop.optimizer)
        nn.utils.clip_grad_norm_(loop.model.parameters(), 1)
        scaler.step(loop.optimizer)
        scaler.update()

    return Loop(update=update)


@case("no_gradient", "warning", 5, "detach()")
def detach_with_zeroed_gradients(bad):
    def update(loop, loss):
        loop.optimizer.zero_grad(set_to_none=False)
        loss.backward()
        loop.optimizer.step()

    def cut(loop):
        loop.model[1].function = lambda self, x: x.detach() if bad else x

    return Loop(40, lambda: classifier(Apply(lambda self, x: x)), update=update, before=at(5, cut))


@case("stale_gradient", "warning", 0, "inside the closure")
def zero_grad_outside_the_closure(bad):
    def update(loop, _):
        x, y = batch(512)

        def closure():
            if not bad:
                loop.optimizer.zero_grad()
            (loss := F.cross_entropy(loop.model(x), y)).backward()
            return loss

        loop.optimizer.zero_grad()
        loop.optimizer.step(closure)

    return Loop(4, make_optimizer=partial(torch.optim.LBFGS, lr=0.1, max_iter=3), update=update)


class Skipping(torch.optim.Optimizer):
    def __init__(self, weights, skipped):
        super().__init__(weights, {"lr": 0.1})
        self.skipped = skipped

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"][self.skipped :]:
            weight.sub_(weight.grad, alpha=0.1)


@case("stuck_weights", "warning", 0, "step does not change")
def one_weight_is_skipped(bad):
    return Loop(55, make_optimizer=partial(Skipping, skipped=int(bad)))


@case("stuck_weights", "warning", 0, "step does not change")
def the_step_does_nothing(bad):
    return Loop(55, make_optimizer=partial(Skipping, skipped=4 * bad))


@case("non_finite", "critical", 5, "Restore it")
def spoilt_buffer_beside_a_mask(bad):
    def make_model():
        model = with_norm_and_dropout()
        model.register_buffer("mask", torch.full((4, 4), -math.inf).triu())
        model.register_buffer("best", torch.tensor([math.nan, math.inf]))
        return model

    return Loop(make_model=make_model, before=at(5, lambda loop: bad and loop.model[1].running_var.fill_(math.inf)))


@case("non_finite", "critical", 5, "that call's data")
def nan_in_evaluation_beside_masked_logits(bad):
    last = Apply(lambda self, x: x if self.training else x.sqrt() if bad else x.masked_fill(x < 0, -math.inf))
    return Loop(make_model=ending_in(last, True), before=at(5, evaluate))


def verdict(output=OUTPUT, **arguments):
    return [(one.rule, one.severity, one.step) for one in analyse(output, **arguments).incidents]


def test_every_diagnosis_rule_has_a_case():
    named = {rule for _, (rule, *_), _ in CASES.values()}
    assert named >= {name for name, rule in RULES.items() if issubclass(rule, DiagnosisRule)}


@pytest.mark.parametrize("name", CASES)
def test_the_mistake_leads_the_verdict(name):
    make, (rule, severity, step), advice = CASES[name]
    make(True).run()
    lead = lead_of(analyse(OUTPUT).incidents)
    assert (
        verdict()[0] == (lead.rule, lead.severity, lead.step) == (rule, severity, lead.step if step is None else step)
    )
    assert advice in lead.advice
    assert verdict(rescan=True)[0] == verdict()[0]


@pytest.mark.parametrize("name", CASES)
def test_the_twin_is_quiet_and_trains_as_without_the_monitor(name):
    make = CASES[name][0]
    monitored = make(False).run()
    assert verdict() == []
    if not name.startswith("resume"):
        torch.testing.assert_close(monitored, make(False).run(is_monitored=False), rtol=0, atol=0, equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("softmax_twice", "constant_reward", "labels_shuffled_apart", "first_batch_at_every_step", "sorted_by_label"),
        *("left_in_eval_beside_frozen_norms", "endless_warm_up", "cosine_too_short_beside_warm_restarts"),
        *("clip_before_unscaling", "label_among_the_features"),
    ],
)
def test_a_restart_of_the_monitor_at_every_step_names_the_same_mistake(name):
    make, (rule, severity, _), _ = CASES[name]
    make(True).run(restarts_monitor=True)
    assert [found[:2] for found in verdict() if found[:2] != ("state_reset", "info")] == [(rule, severity)]


def with_a_rare_class():
    def data(loop):
        x, y = torch.randn(32, 16), torch.zeros(32).long()
        if loop.step == 400:
            x[0], y[0] = x[0] + 1, 1
        return x, y

    return Loop(data=data, make_optimizer=partial(adam, rate=1e-3)), "uniform_labels"


def with_a_hinge_that_is_met():
    def data(loop):
        y = torch.randint(4, (8,))
        x = 2 * F.one_hot(y, 16) + 0.1 * torch.randn(8, 16)
        return x, y.roll(int(loop.step % 30 == 20))

    return Loop(data=data, loss=F.multi_margin_loss), "not_learning"


def with_bounded_logits():
    return Loop(loss=lambda logits, y: F.cross_entropy(logits.tanh(), y)), "loss_misuse"


def with_tight_clipping():
    def update(loop, loss):
        loop.optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(loop.model.parameters(), 1e-5)
        loop.optimizer.step()

    return Loop(update=update), "clipping"


@pytest.mark.slow
@at_both_depths
@pytest.mark.parametrize(
    "make", [with_a_rare_class, with_a_hinge_that_is_met, with_bounded_logits, with_tight_clipping]
)
def test_a_remark_that_keeps_coming_in_a_sound_run_does_not_take_in_a_later_spike(make, config):
    loop, rule = make()
    scale = Apply(lambda self, x: x * (1000 if loop.step == 900 else 1))
    loop.make_model, loop.steps, loop.config = partial(classifier, scale), 901, config
    loop.run()
    assert (rule, "info") in [found[:2] for found in verdict()]
    assert [found for found in verdict() if found[1] != "info"] == [("spike", "warning", 900)]


def test_a_remark_that_has_passed_says_so_in_the_stored_verdict_too():
    loop = replace(with_a_rare_class()[0], steps=410)
    loop.run()
    for incidents in (loop.monitor.incidents, analyse(OUTPUT).incidents):
        assert incidents[0].message.endswith("Other labels came by step 404, so they may only be rare.")


def test_a_new_phase_with_a_new_optimizer_is_no_warning():
    def new_phase(loop):
        loop.optimizer = adam(loop.model.parameters(), 1e-3)

    Loop(40, before=at(30, new_phase)).run()
    assert verdict() == [("state_reset", "info", 30)]


def test_the_noise_of_small_batches_is_no_jump_at_a_resume():
    Loop(60, data=lambda loop: batch(4), before=restoring(steps=range(30, 60))).run()
    assert [found for found in verdict() if found[0] == "state_reset"] == []


@at_both_depths
@pytest.mark.parametrize(("share", "expected"), [(0.93, []), (1, ["leaked_labels"])])
def test_small_batches_that_are_often_all_right_have_not_leaked_their_labels(share, expected, config):
    def data(loop):
        x, y = batch(4)
        return torch.cat([x[:, :12] / 10, 3 * F.one_hot(y, 4) * (torch.rand(4, 1) < share)], 1), y

    Loop(400, data=data, config=config, before=lambda loop: loop.monitor.incidents).run()
    assert [rule for rule, *_ in verdict()] == expected


@pytest.mark.parametrize("op", ["norm", "min", "absmax", "nans"])
@pytest.mark.parametrize("name", ["spoilt_buffer_beside_a_mask", "nan_in_evaluation_beside_masked_logits"])
@pytest.mark.parametrize("bad", [True, False])
def test_a_rescan_tells_a_fault_from_a_mask_without_the_maximum(op, name, bad):
    make, expected, _ = CASES[name]
    replace(make(bad), config={"ops": op}).run()
    assert verdict(rescan=True) == [expected] * bad


def test_full_batch_training_is_no_warning():
    data = batch(256)
    Loop(30, data=lambda loop: data).run()
    assert verdict() == [("repeated_batch", "info", 0)]


@pytest.mark.parametrize("size", [64, 512])
def test_a_plateau_that_ends_becomes_a_remark(size):
    """With large batches the logits then grow fivefold within 50 steps, which is no divergence."""

    def data(loop):
        x, y = batch(size)
        return x, y.roll(int(loop.step < 110))

    Loop(200, data=data).run()
    assert verdict() == [("not_learning", "info", 99)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("has_skill", [False, True])
def test_a_regression_on_batches_of_two_is_judged_on_all_of_them(has_skill, seed):
    """The model has converged. Its input explains none or half of the targets' variance, which is 2."""
    generator = torch.Generator().manual_seed(seed)

    def data(loop):
        x, other, noise = torch.randn(3, 2, 1, generator=generator)
        return x, (x if has_skill else other) + noise

    def make_model():
        return Apply(lambda self, x: has_skill * x + 0.01 * self.layer(x), layer=nn.Linear(1, 1))

    Loop(300, make_model, data=data, loss=F.mse_loss).run()
    found = [one for one in analyse(OUTPUT).incidents if one.rule == "not_learning"]
    assert bool(found) != has_skill
    assert all(1 < one.expected < 4 for one in found)


def test_one_jump_of_the_rate_is_no_warm_up():
    Loop(60, before=rate(lambda step: 2e-3 if step < 55 else 3e-3)).run()
    assert verdict() == []
