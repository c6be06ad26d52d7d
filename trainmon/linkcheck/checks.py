"""This module makes the test data for a transfer, runs the transfer with a time limit, and classifies what arrived."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

MARKER = 0x5A5A5A5A
INTACT, UNTESTED = "intact", "not tested"
NEVER_WRITTEN, PARTLY_WRITTEN, WRITTEN_WRONG = "never written", "partly written", "written wrong"
NO_ANSWER = "no answer"


@dataclass
class Result:
    """A `Result` holds the verdict on one link or collective over all sizes and repeats.

    `bandwidth` is that of the fastest transfer, in bytes per second.
    """

    what: str
    verdict: str = UNTESTED
    detail: str = ""
    bandwidth: float = 0.0

    def add(self, verdict: str, detail: str = "", bandwidth: float = 0.0) -> None:
        """Record one transfer. The first failure is final, and a later success does not hide an untested transfer."""
        self.bandwidth = max(self.bandwidth, bandwidth)
        if not self.has_failed and (verdict != INTACT or not self.detail):
            self.verdict, self.detail = verdict, detail

    @property
    def has_failed(self) -> bool:
        return self.verdict not in (INTACT, UNTESTED)


def exit_status(results: Iterable[Result]) -> int:
    """Return 1 if any link failed, 0 if every link was tested and intact, and 2 if some or all went untested."""
    verdicts = {result.verdict for result in results}
    return 1 if verdicts - {INTACT, UNTESTED} else 0 if verdicts == {INTACT} else 2


def pattern(count: int, seed: int) -> torch.Tensor:
    """Return `count` random int32 words. Use a new `seed` for each transfer, so that stale data cannot pass."""
    return torch.randint(-(2**31), 2**31, (count,), generator=torch.Generator().manual_seed(seed)).int()


def marked(count: int) -> torch.Tensor:
    """Return a destination buffer filled with `MARKER`, in which unwritten words can be recognized."""
    return torch.full((count,), MARKER, dtype=torch.int32)


def judge(before: torch.Tensor, after: torch.Tensor, expected: torch.Tensor) -> tuple[str, str]:
    """Return the verdict and its detail, given a destination's contents before and after a transfer."""
    wrong = after != expected
    if not wrong.any():
        return INTACT, ""
    untouched = wrong & (after == before)
    if torch.equal(after, before):
        verdict = NEVER_WRITTEN
    else:
        verdict = PARTLY_WRITTEN if torch.equal(untouched, wrong) else WRITTEN_WRONG
    return verdict, f"{int(wrong.sum()):,} of {len(wrong):,} words, from word {int(wrong.int().argmax()):,}"


def within(seconds: float, action: Callable[[], object]) -> None:
    """Run `action` in a daemon thread. If it takes longer than `seconds`, leave it running and raise `TimeoutError`."""
    errors: list[Exception] = []

    def attempt() -> None:
        try:
            action()
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=attempt, name="trainmon-probe", daemon=True)
    thread.start()
    thread.join(seconds)
    if thread.is_alive():
        raise TimeoutError(f"none within {seconds:g} s")
    if errors:
        raise errors[0]


def finish(device: torch.device) -> None:
    """Wait for all work that is queued on `device`."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:200]
