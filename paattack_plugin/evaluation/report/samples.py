"""Sorting the runs' figures into samples. Only figures on the same questions and images share a table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ...files import name_hash
from ..store import AttackFolder, Goals, Run, Store, TaskEntry, VictimEntry


@dataclass(frozen=True)
class Figure:
    """A scoring, with what its run says of it."""

    run: Run
    name: str  # the victim's
    task: str
    folder: AttackFolder
    goals: Goals | None

    @property
    def victim(self) -> VictimEntry:
        return self.run.victims[self.name]

    @property
    def entry(self) -> TaskEntry:
        return self.run.tasks[self.task]

    @property
    def basis(self) -> dict[str, str]:
        """What it rests on that a later command may change: the questions, and the victim behind a name."""
        basis = {
            f"task {self.task}": self.entry.questions,
            f"victim {name_hash(self.name, self.victim.defence, self.folder.encoder)}": self.victim.key,
        }
        if self.goals and self.goals.questions:
            basis[f"task {self.goals.task}"] = self.goals.questions
        return basis


@dataclass
class Sample:
    run: Run  # the latest that belongs to it
    basis: dict[str, str] = field(default_factory=dict)
    figures: list[Figure] = field(default_factory=list)  # the latest first

    def admits(self, run: Run, basis: dict[str, str]) -> bool:
        return run.protocol == self.run.protocol and all(self.basis.get(k, v) == v for k, v in basis.items())

    def differences(self, latest: "Sample") -> list[str]:
        protocol = [name for name, value in self.run.protocol.items() if latest.run.protocol[name] != value]
        changed = [key.partition(" ") for key, value in self.basis.items() if latest.basis.get(key, value) != value]
        named = (
            f"the photos or questions of {name}" if kind == "task" else "the state of a victim"
            for kind, _, name in changed
        )
        return protocol or list(dict.fromkeys(named))

    def holds(self, run: Run, basis: dict[str, str]) -> bool:
        return run.protocol == self.run.protocol and basis.items() <= self.basis.items()


def sort_into_samples(store: Store) -> list[Sample]:
    """The first has the latest questions of each task and the latest state of each victim.

    Whatever one command gave for one victim stays together in some sample, so that its averages stay too.
    """
    groups = list(_figures_by_run_and_victim(store))
    bases = [{key: value for figure in group for key, value in figure.basis.items()} for group in groups]
    samples = [Sample(group[0].run) for group in groups[:1]]
    for group, basis in zip(groups, bases, strict=True):
        if samples[0].admits(group[0].run, {}):
            samples[0].basis = basis | samples[0].basis
    for group, basis in zip(groups, bases, strict=True):
        if not any(each.holds(group[0].run, basis) for each in samples):
            if not (fitting := [each for each in samples[1:] if each.admits(group[0].run, basis)]):
                samples.append(Sample(group[0].run))
            (fitting or samples[-1:])[0].basis |= basis
    for sample in samples:
        held = [figure for group in groups for figure in group if sample.holds(figure.run, figure.basis)]
        latest = {(each.victim.key, each.task, each.folder.id): each for each in reversed(held)}
        sample.figures = [each for each in held if latest[each.victim.key, each.task, each.folder.id] is each]
    return samples


def _figures_by_run_and_victim(store: Store) -> Iterator[Sequence[Figure]]:
    """Less those of an attack whose folder was deleted, which is how a user drops one."""
    for run in store.runs():
        for name in run.victims:
            own = [each for each in run.scorings if each.victim == name and each.folder in store.folders]
            if own:
                yield [Figure(run, name, each.task, store.folders[each.folder], run.goals_of(each)) for each in own]
